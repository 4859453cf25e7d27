"""Resizing maps. Each mode is a sparse matrix for each spatial axis."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import shape_of
from tapes.devices import Array, from_tensor
from tapes.kernels.resampling import Taps
from tapes.nn.module import Module
from tapes.nn.parameters import require_real
from tapes.nn.pooling_functions import adaptive_avg_pool
from tapes.nn.windows import Sizes, floating, sizes
from tapes.ops.windows import resample

Factors = float | Sequence[float]

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # of the modes that blend
_MODES = "nearest", "nearest-exact", "area", *_RANKS


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - abs(distance), 0)


def _cubic(distance: Array, slope: float) -> Array:
    """The kernel of Keys, "Cubic Convolution Interpolation" (1981), with this slope at 1."""
    x = abs(distance)
    near, far = (x - 1) * ((slope + 2) * x * x - x - 1), slope * (x - 1) * (x - 2) * (x - 2)
    return np.where(x < 1, near, np.where(x < 2, far, 0))


@functools.lru_cache(256)
def _nearest(length: int, count: int, step: float, is_exact: bool) -> Taps:
    """`step` is the distance between outputs. PyTorch's float32 decides the close cases."""
    if not is_exact and count in (length, 2 * length):
        step = length / count
    places = (np.arange(count, dtype=np.float32) + 0.5 * is_exact) * np.float32(step)
    return Taps.by_output(length, np.minimum(places.astype(np.int64), length - 1))


@functools.lru_cache(256)
def _blend(
    length: int, count: int, step: float, is_cubic: bool, align_corners: bool, antialias: bool
) -> Taps:
    """Each output weighs the inputs by their distance from its center."""
    if align_corners:
        step = (length - 1) / (count - 1) if count > 1 else 0
    elif count == length and not (is_cubic or antialias):
        step = 1
    outputs = np.arange(count)[:, None]
    centers = outputs * step if align_corners and not antialias else (outputs + 0.5) * step - 0.5
    stretch = max(step, 1) if antialias else 1
    reach = math.ceil((1 + is_cubic) * stretch)
    sources = np.floor(centers).astype(np.int64) + np.arange(1 - reach, 1 + reach)
    distances = (sources - centers) / stretch
    weights = _cubic(distances, -0.5 if antialias else -0.75) if is_cubic else _triangle(distances)
    if antialias:  # it leaves out what is past an edge, where the other modes repeat the edge
        weights = weights * ((sources >= 0) & (sources < length))
        weights /= weights.sum(axis=1, keepdims=True)
    return Taps.by_output(length, sources.clip(0, length - 1), weights)


def _require_mode(mode: str, rank: int, align_corners: bool | None, antialias: bool) -> None:
    if mode not in _MODES:
        raise ValueError(f"interpolate: mode must be in {_MODES}, not {mode!r}.")
    if _RANKS.get(mode, rank) != rank:
        raise ValueError(
            f"interpolate: mode {mode!r} needs an input of {_RANKS[mode] + 2} axes, not {rank + 2}."
        )
    if align_corners is not None and mode not in _RANKS:
        raise ValueError(f"interpolate: align_corners needs a mode in {(*_RANKS,)}, not {mode!r}.")
    if antialias and _RANKS.get(mode) != 2:
        raise ValueError(f"interpolate: antialias needs 'bilinear' or 'bicubic', not {mode!r}.")


def _scaled(lengths: tuple[int, ...], scale_factor: Any) -> tuple[list[int], list[float]]:
    """The result's size, and a factor for each axis."""
    given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(lengths)
    are_numbers = all(isinstance(x, numbers.Real) and math.isfinite(x) for x in given)
    if are_numbers and len(given) == len(lengths):
        factors = list(map(float, given))
        counts = [math.floor(n * factor) for n, factor in zip(lengths, factors, strict=True)]
        if min(counts) > 0:
            return counts, factors
    raise ValueError(
        f"interpolate: scale_factor must be a number, or one for each axis of {lengths}, that "
        f"leaves at least one element, not {scale_factor!r}."
    )


def interpolate(
    input: Any,
    size: Sizes | None = None,
    scale_factor: Factors | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    """Resize the one to three spatial axes of `(N, C, ...)` to `size`, or by `scale_factor`.

    The modes are "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic" and
    "area". With `align_corners`, the first and last outputs lie on the first and last inputs.
    """
    shape = shape_of(input)
    lengths, rank = shape[2:], len(shape) - 2
    if not 1 <= rank <= 3 or 0 in lengths:
        raise ValueError(f"interpolate needs (N, C) and 1 to 3 axes with elements, not {shape}.")
    _require_mode(mode, rank, align_corners, antialias)
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate needs either size or scale_factor, and not both.")
    if size is not None and recompute_scale_factor:
        raise ValueError("interpolate: recompute_scale_factor needs scale_factor, not size.")

    counts: Sequence[int]
    if size is None:
        counts, factors = _scaled(lengths, scale_factor)
    else:
        counts = sizes("interpolate", "size", size, rank)
    if size is None and not recompute_scale_factor:
        steps = [1 / factor for factor in factors]
    else:
        steps = [length / count for length, count in zip(lengths, counts, strict=True)]

    if mode == "area":
        return adaptive_avg_pool(rank, input, counts)
    by_axis = zip(lengths, counts, steps, strict=True)
    if mode not in _RANKS:
        is_exact = mode == "nearest-exact"
        return resample(input, axes=tuple(_nearest(*each, is_exact) for each in by_axis))
    require_real(f"interpolate with mode {mode!r}", input)
    options = mode == "bicubic", bool(align_corners), bool(antialias)
    axes = tuple(_blend(*each, *options) for each in by_axis)
    return resample(floating(from_tensor(input)), axes=axes)


class Upsample(Module):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: Factors | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode = size, scale_factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def forward(self, x: Any) -> Any:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(x, self.size, self.scale_factor, *options)
