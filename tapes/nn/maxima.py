"""A whole max pool as one op on the host, since reshaping by ops costs as much as the kernels."""

import functools
from typing import Any, NamedTuple

from tapes.core.dispatch import array_of, arrays_of
from tapes.core.primitive import defines
from tapes.devices import Array
from tapes.devices.recording import recorder
from tapes.kernels.cpu.late import LateModule, suits_kernels
from tapes.kernels.layout import dense
from tapes.kernels.windows import Bins, Window, max_pool
from tapes.nn.windows import channels_last, floating, with_height
from tapes.ops.pooling import maxima, passes

_kernels = LateModule("maps.pooling")
_LONGEST = 1 << 16  # the kernel numbers a bin's pixels in two bytes

Step = tuple[tuple[int, ...], Window | Bins]  # the shape of some images, and their pool


def pooled_maxima(input: Any, window: Window | Bins, rank: int) -> Any:
    """Of a channels-first input."""
    x = array_of(input)
    # `tapes.compiler.fusion` moves a ReLU past the steps of the decomposition.
    may_move = rank == 2 and isinstance(window, Window) and recorder.get() is not None
    fuses = not may_move and suits_kernels(max_pool.least_size, x) and _plan(x.shape, window, rank)
    return (_maxima if fuses else _maxima_decomposed)(input, window=window, rank=rank)


class _Plan(NamedTuple):
    there: tuple[int, ...]  # the axes that put the channels last
    back: tuple[int, ...]
    before: tuple[int, ...]  # the channels-last shapes of the input and the result
    after: tuple[int, ...]
    steps: list[Step]


@functools.lru_cache(256)
def _plan(shape: tuple[int, ...], window: Window | Bins, rank: int) -> Any:
    """None for bins that are too long, or outnumber the pixels.

    A pixel may then be in three, and the kernel would add its deltas in another order.
    """
    *batch, channels = shape[:-rank]
    size, axis, last = shape[-rank:], len(batch), len(shape) - 1
    steps: list[Step] = []
    for images, part, _ in passes((*(batch or [1]), *with_height(size), channels), window):
        count, height, width, depth = images
        rows, columns = part.output
        if isinstance(part, Window):
            steps.append((images, part))
        elif not (rows <= height < _LONGEST and columns <= width < _LONGEST):
            return None
        elif rows == height or columns == width:
            steps.append((images, part))
        else:  # the width goes first, so that ties break as in a window
            steps += (images, Bins((height, columns))), ((count, height, columns, depth), part)
    there = *range(axis), *range(axis + 1, last + 1), axis
    back = *range(axis), last, *range(axis, last)
    before, after = ((*batch, *each[-rank:], channels) for each in (size, window.output))
    return _Plan(there, back, before, after, steps)


@defines(arrays_of, residuals=["places"])
def _maxima(x: Array, *, window: Window | Bins, rank: int) -> tuple[Array, list[Array]]:
    plan, places = _plan(x.shape, window, rank), []
    maps = dense(x.transpose(plan.there))
    for shape, part in plan.steps:
        maps, argmax = _kernels.max_pool(maps.reshape(shape), part)
        places.append(argmax)
    return maps.reshape(plan.after).transpose(plan.back), places


@_maxima.backward
def _maxima_rule(
    delta: Array, places: list[Array], window: Window | Bins, rank: int, x_shape: Any
) -> Array:
    plan = _plan(x_shape, window, rank)
    maps = dense(delta.transpose(plan.there))
    for (shape, part), argmax in zip(plan.steps[::-1], places[::-1], strict=True):
        maps = _kernels.max_pool_delta(maps.reshape(argmax.shape), argmax, part, shape[1:3])
    return maps.reshape(plan.before).transpose(plan.back)


@_maxima.decomposed
def _maxima_decomposed(x: Any, *, window: Window | Bins, rank: int) -> Any:
    return channels_last(lambda maps: maxima(floating(maps), window), x, rank)
