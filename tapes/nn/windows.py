"""What convolution and pooling share: their settings, and one layout for 1-D and 2-D inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import shape_of
from tapes.devices import from_tensor
from tapes.kernels.windows import Pair, Window
from tapes.ops.shapes import transpose

Sizes = int | Sequence[int]


def sizes(layer: str, name: str, setting: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """A setting as one integer for each of `rank` spatial axes."""
    if type(setting) is tuple and len(setting) == rank:  # as a layer passes them at every call
        first, last = setting[0], setting[-1]
        if type(first) is type(last) is int and first >= least and last >= least:
            return setting
    given = tuple(setting) if isinstance(setting, tuple | list) else (setting,) * rank
    if len(given) != rank or not all(isinstance(n, int | np.integer) and n >= least for n in given):
        raise ValueError(
            f"{layer}: {name} must be an integer from {least} up, or a tuple of {rank} of them, "
            f"not {setting!r}."
        )
    return tuple(map(int, given))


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
    if padding != "same":
        padding = sizes(layer, "padding", 0 if padding == "valid" else padding, rank, least=0)
    elif max(strides) > 1:
        raise ValueError(f"{layer}: padding='same' needs stride 1, not {stride}.")
    return _place(layer, shape, size, strides, padding, gaps, ceil_mode)


@functools.lru_cache(1024)
def _place(
    layer: str,
    shape: tuple[int, ...],
    size: tuple[int, ...],
    strides: tuple[int, ...],
    padding: Any,
    gaps: tuple[int, ...],
    ceil_mode: bool,
) -> Window:
    rank = len(size)
    reaches = [gap * (n - 1) + 1 for gap, n in zip(gaps, size, strict=True)]
    margins = [n - 1 for n in reaches] if padding == "same" else [2 * n for n in padding]
    output = []
    for length, reach, step, margin in zip(shape[-rank:], reaches, strides, margins, strict=True):
        count = (length + margin - reach + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (count - 1) * step >= length + margin // 2:
            count -= 1  # that last window would start in the padding
        output.append(count)
    if min(output) < 1:
        raise ValueError(
            f"{layer}: an input of shape {shape} is too small for a window that spans "
            f"{tuple(reaches)}. Pad it, or use a smaller kernel."
        )
    before = [margin // 2 for margin in margins]
    return Window(_pair(size), _pair(strides), _pair(before, 0), _pair(gaps), _pair(output))


def _pair(settings: Sequence[int], height: int = 1) -> Pair:
    return (settings[0] if len(settings) == 2 else height), settings[-1]


def require_rank(layer: str, shape: tuple[int, ...], rank: int) -> None:
    """Refuse an input that is not channels and `rank` spatial axes, with or without a batch."""
    if len(shape) - rank not in (1, 2):
        axes = "C, L" if rank == 1 else "C, H, W"
        raise ValueError(f"{layer} needs an input of shape (N, {axes}) or ({axes}), not {shape}.")


def channels_last(operation: Callable[[Any], Any], input: Any, rank: int) -> Any:
    """Apply an operation on `(N, H, W, C)` to a channels-first input of any accepted rank.

    The transposes are views. A result stays channels-last in memory, so the next layer copies
    nothing.
    """
    input = from_tensor(input)
    is_batched = len(shape_of(input)) == rank + 2
    images = input if is_batched else np.expand_dims(input, 0)
    images = images if rank == 2 else np.expand_dims(images, 2)
    result = transpose(operation(transpose(images, (0, 2, 3, 1))), (0, 3, 1, 2))
    result = result if rank == 2 else np.squeeze(result, 2)
    return result if is_batched else np.squeeze(result, 0)
