"""Padding with a constant, or with the map's own elements."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import needs_delta, shape_of
from tapes.kernels.resampling import Taps
from tapes.kernels.windows import Pair
from tapes.nn.module import Module
from tapes.nn.windows import Sizes, require_rank
from tapes.ops.indexing import getitem
from tapes.ops.padding import constant_pad, inside
from tapes.ops.shapes import integers
from tapes.ops.windows import resample

MODES = "reflect", "replicate", "circular"


def _pad_with(value: float, input: Any, widths: tuple[Pair, ...]) -> Any:
    crops = [(max(-before, 0), max(-after, 0)) for before, after in widths]
    if any(map(any, crops)):
        input = getitem(input, inside(shape_of(input), crops))
        widths = tuple((max(before, 0), max(after, 0)) for before, after in widths)
    return constant_pad(input, widths=widths, fill=value, order="K")


@functools.lru_cache(256)
def _taps(mode: str, length: int, before: int, after: int) -> Taps:
    places = np.arange(-before, length + after)
    if mode == "reflect":
        most, sources = length - 1, length - 1 - abs(length - 1 - abs(places))
    elif mode == "circular":  # what is cropped does not come round
        first, most = max(-before, 0), length + min(before, 0) + min(after, 0)
        sources = first + (places - first) % max(most, 1)
    else:
        most, sources = max(before, after) if length else 0, places.clip(0, length - 1)
    if max(before, after) > most:
        raise ValueError(
            f"pad: mode {mode!r} can add at most {most} to each end of an axis of {length}, not "
            f"{(before, after)}."
        )
    return Taps.by_output(length, sources)


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Any:
    """Add `pad[0]` before the last axis and `pad[1]` after it, and so on towards the first axis.

    A negative width crops. Modes other than "constant" pad the spatial axes of a map, of which
    there may be up to three: "reflect", "replicate" and "circular".
    """
    if isinstance(pad, tuple | list) and any(isinstance(each, tuple | list) for each in pad):
        raise TypeError(f"pad takes flat widths, last axis first, not {pad}. np.pad takes pairs.")
    shape, given = shape_of(input), integers(pad)
    rank = len(given) // 2
    if len(given) % 2 or rank > len(shape):
        raise ValueError(f"pad needs two widths for some last axes of {shape}, not {given}.")
    pairs = tuple(zip(given[::2], given[1::2], strict=True))
    widths = ((0, 0),) * (len(shape) - rank) + pairs[::-1]
    if any(n + min(a, 0) + min(b, 0) < 0 for n, (a, b) in zip(shape, widths, strict=True)):
        raise ValueError(f"pad: {given} crops more than there is of an input of shape {shape}.")
    if needs_delta(value):
        raise TypeError("pad has no gradient rule for value; use np.concatenate.")
    if mode == "constant":
        if shape_of(value):
            raise TypeError(f"pad takes one value for all sides, not {value}. np.pad takes pairs.")
        return _pad_with(0 if value is None else value, input, widths)
    if mode not in MODES:
        raise ValueError(f"pad: mode must be in {('constant', *MODES)}, not {mode!r}.")
    if value:
        raise ValueError(f"pad: a value needs mode 'constant', not {mode!r}.")
    if not 1 <= rank <= 3:
        raise ValueError(f"pad: mode {mode!r} needs 2, 4 or 6 widths, not {given}.")
    require_rank(f"pad with {len(given)} widths and mode {mode!r}", shape, rank)
    axes = tuple(_taps(mode, shape[axis], *widths[axis]) for axis in range(-rank, 0))
    return resample(input, axes=axes)


class _Pad(Module):
    """`pad` as a layer. One number is the width of every side."""

    _rank: int
    _mode = "constant"
    value: float | None = None

    def __init__(self, padding: Sizes) -> None:
        given, sides = integers(padding), 2 * self._rank
        self.padding = given if np.ndim(padding) else given * sides
        if len(self.padding) != sides:
            raise ValueError(
                f"{type(self).__name__}: padding must be an integer or a tuple of {sides}, not "
                f"{padding!r}."
            )

    def forward(self, x: Any) -> Any:
        return pad(x, self.padding, self._mode, self.value)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads `(N, C, L)` with zeros."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Pads `(N, C, H, W)` with zeros."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Pads `(N, C, D, H, W)` with zeros."""

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pads `(N, C, L)` with its mirror image."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads `(N, C, H, W)` with its mirror image."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads `(N, C, D, H, W)` with its mirror image."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads `(N, C, L)` with copies of its edge."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads `(N, C, H, W)` with copies of its edge."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads `(N, C, D, H, W)` with copies of its edge."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads `(N, C, L)` with what is at the opposite end."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads `(N, C, H, W)` with what is at the opposite end."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads `(N, C, D, H, W)` with what is at the opposite end."""

    _rank, _mode = 3, "circular"


class ConstantPad1d(_ConstantPad):
    """Pads `(N, C, L)` with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads `(N, C, H, W)` with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads `(N, C, D, H, W)` with `value`."""

    _rank = 3
