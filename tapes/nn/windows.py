"""What the layers on maps share: their settings, and one layout for all inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import shape_of
from tapes.devices import from_tensor
from tapes.kernels.windows import Window
from tapes.nn.parameters import require_real
from tapes.ops.shapes import reshape, transpose

Sizes = int | Sequence[int]

_AXES = {1: "C, L", 2: "C, H, W", 3: "C, D, H, W"}


def sizes(layer: str, name: str, setting: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """A setting as one integer for each of `rank` spatial axes."""
    if type(setting) is tuple and len(setting) == rank:  # as a layer passes them at every call
        for n in setting:
            if type(n) is not int or n < least:
                break
        else:
            return setting
    given = tuple(setting) if isinstance(setting, tuple | list) else (setting,) * rank
    if len(given) != rank or not all(isinstance(n, int | np.integer) and n >= least for n in given):
        raise ValueError(
            f"{layer}: {name} must be an integer from {least} up, or a tuple of {rank} of them, "
            f"not {setting!r}."
        )
    return tuple(map(int, given))


def margins(
    layer: str,
    size: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Sizes | str,
    gaps: tuple[int, ...],
) -> list[int]:
    """The padding of each axis, at both ends together. An odd element goes after the map."""
    if padding != "same":
        given = 0 if padding == "valid" else padding
        return [2 * n for n in sizes(layer, "padding", given, len(size), least=0)]
    if max(strides) > 1:
        raise ValueError(f"{layer}: padding='same' needs stride 1, not {strides}.")
    return [gap * (n - 1) for gap, n in zip(gaps, size, strict=True)]


def place_window(
    layer: str,
    shape: tuple[int, ...],
    size: tuple[int, ...],
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    ceil_mode: bool = False,
) -> Window:
    """Where a window of `size` goes over the last axes of `shape`. A 1-D one gets height 1."""
    rank = len(size)
    strides, gaps = sizes(layer, "stride", stride, rank), sizes(layer, "dilation", dilation, rank)
    totals = tuple(margins(layer, size, strides, padding, gaps))
    return _place(layer, shape, size, strides, totals, gaps, ceil_mode)


@functools.lru_cache(1024)
def _place(
    layer: str,
    shape: tuple[int, ...],
    size: tuple[int, ...],
    strides: tuple[int, ...],
    totals: tuple[int, ...],
    gaps: tuple[int, ...],
    ceil_mode: bool,
) -> Window:
    lengths, output = shape[-len(size) :], []
    reaches = [gap * (n - 1) + 1 for gap, n in zip(gaps, size, strict=True)]
    for length, reach, step, margin in zip(lengths, reaches, strides, totals, strict=True):
        count = (length + margin - reach + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (count - 1) * step >= length + margin // 2:
            count -= 1  # that last window would start in the padding
        output.append(count)
    if min(output) < 1:
        raise ValueError(
            f"{layer}: an input of shape {shape} is too small for a window that spans "
            f"{tuple(reaches)}. Pad it, or use a smaller kernel."
        )
    return window_of(size, strides, [margin // 2 for margin in totals], gaps, output)


def window_of(*fields: Sequence[int]) -> Window:
    """From `Window`'s fields for one to three axes."""
    return Window._make(map(with_height, fields, (1, 1, 0, 1, 1)))


def with_height(settings: Sequence[int], height: int = 1) -> Any:
    """A tuple in which a sequence's one setting follows that for its height."""
    return (height, *settings) if len(settings) == 1 else tuple(settings)


def require_rank(layer: str, shape: tuple[int, ...], rank: int) -> None:
    """Refuse an input that is not channels and `rank` spatial axes, with or without a batch."""
    if len(shape) - rank not in (1, 2):
        axes = _AXES[rank]
        raise ValueError(f"{layer} needs an input of shape (N, {axes}) or ({axes}), not {shape}.")


def floating(x: Any) -> Any:
    require_real("Pooling", x)
    return x if x.dtype.kind == "f" else x.astype(np.float32)


def channels_last(operation: Callable[[Any], Any], input: Any, rank: int) -> Any:
    """Apply an operation on `(N, H, W, C)` or `(N, D, H, W, C)` to a channels-first input.

    The transposes are views. A result stays channels-last in memory, so the next layer copies
    nothing.
    """
    maps = from_tensor(input)
    shape = shape_of(maps)
    is_batched = len(shape) == rank + 2
    if is_reshaped := rank == 1 or not is_batched:
        count = shape[0] if is_batched else 1
        maps = reshape(maps, (count, shape[-rank - 1], *with_height(shape[-rank:])))
    there, back = ((0, 2, 3, 4, 1), (0, 4, 1, 2, 3)) if rank == 3 else ((0, 2, 3, 1), (0, 3, 1, 2))
    result = transpose(operation(transpose(maps, there)), back)
    if not is_reshaped:
        return result
    return reshape(result, (*shape[: -rank - 1], result.shape[1], *result.shape[-rank:]))
