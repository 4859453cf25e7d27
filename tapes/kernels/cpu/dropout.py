"""The loops of dropout. This module imports Numba, so import it late."""

from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.devices.formulas import LANE, vectorized
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, load, store
from tapes.kernels import masks
from tapes.kernels.cpu.masks import Dropout
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, LINE, address_of, load_up_to, store_up_to

_GRAIN = 1 << 15  # elements

DROPOUT = "Tuple((int64, int64, int64, float32))"

_counters = vectorized(lambda first, step: (first + step * LANE).view(np.float32))
_gains = vectorized(
    lambda counters, low, high, threshold, gain: np.where(
        masks.hashed(counters.view(np.uint32), low, high) >= threshold, gain, 0
    )
)


@inlined
def dropout_gains(first: int, step: int, dropout: Dropout) -> Any:
    """0 or `gain`, for 16 elements whose positions go up by `step`."""
    return _gains(_counters(first, step), *dropout)


@inlined
def _drop_range(first: int, last: int, x: Array, dropout: Dropout, out: Array) -> None:
    _, places, channels = x.shape
    vectors = -(-channels // WIDTH)
    for row in range(first // vectors, -(-last // vectors)):
        position = row // places * places * channels + row % places
        start, stop = max(first - row * vectors, 0), min(last - row * vectors, vectors)
        for j in range(start * WIDTH, stop * WIDTH, WIDTH):
            at, gains = (
                (row * channels + j) * FLOAT,
                dropout_gains(position + j * places, places, dropout),
            )
            given = load_up_to(address_of(x) + at, channels - j)
            store_up_to(address_of(out) + at, given * gains, channels - j)


@kernel(signature=f"void({any_c_array(3)}, {DROPOUT}, float32[::1])")
def drop(x: Array, dropout: Dropout, out: Array) -> None:
    """Positions are counted with the last two axes of `x` swapped, as in channels-last maps."""
    vectors = x.shape[0] * x.shape[1] * -(-x.shape[2] // WIDTH)
    parallel_for(_drop_range, vectors, _GRAIN // WIDTH, (x, dropout, out))


@inlined
def _drop_pixels(first: int, last: int, x: Array, dropout: Dropout, out: Array) -> None:
    """Vectors run on from one pixel to the next, so the gains wrap around."""
    _, pixels, channels = x.shape
    gains, pixel = np.empty(channels + WIDTH, np.float32), channels * FLOAT
    step = LINE % pixel
    source, target, table = address_of(x), address_of(out), address_of(gains)
    for n in range(first // pixels, -(-last // pixels)):
        for j in range(0, channels, WIDTH):
            store(table + j * FLOAT, dropout_gains(n * channels + j, 1, dropout))
        for j in range(WIDTH):
            gains[channels + j] = gains[j]
        at, end = max(first, n * pixels) * pixel, min(last, (n + 1) * pixels) * pixel
        phase = 0
        while at + LINE <= end:
            store(target + at, load(source + at) * load(table + phase))
            at, phase = at + LINE, phase + (step if phase + step < pixel else step - pixel)
        rest = (end - at) // FLOAT
        store_up_to(target + at, load_up_to(source + at, rest) * load(table + phase), rest)
    gains[0] = 0  # Numba would free it after its last use


@kernel(signature=f"void({any_c_array(3)}, {DROPOUT}, float32[:, :, ::1])")
def drop_channels(x: Array, dropout: Dropout, out: Array) -> None:
    parallel_for(_drop_pixels, len(x) * x.shape[1], _GRAIN // x.shape[2] + 1, (x, dropout, out))
