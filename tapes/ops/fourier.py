"""`np.fft`. A transform over several axes is a transform along each in turn."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.dispatch import arrays_of, implements, value_of
from tapes.core.primitive import defines
from tapes.devices import Array, array_module, on_host
from tapes.ops.elementwise import conjugated
from tapes.ops.indexing import along
from tapes.ops.shapes import integers, roll

_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}


def _resized(x: Any, size: int, axis: int) -> Any:
    """Cut, or padded with zeros, as a transform does to its input."""
    if (missing := size - x.shape[axis]) <= 0:
        return along(x, axis, slice(size)) if missing else x
    return np.pad(x, [(0, missing * (each == axis)) for each in range(x.ndim)])


def _is_paired(like: Any, n: int, axis: int) -> Array:
    """Which terms of a real signal's spectrum also stand for a negative frequency."""
    terms = array_module(value_of(like)).arange(n // 2 + 1)
    return ((terms > 0) & (2 * terms < n)).reshape(-1, *[1] * (like.ndim - 1 - axis))


@defines(arrays_of, takes_complex=True)
def _fft(x: Array, *, n: int, axis: int, norm: Any) -> Array:
    return np.fft.fft(x, n, axis, norm)


@defines(arrays_of, takes_complex=True)
def _ifft(x: Array, *, n: int, axis: int, norm: Any) -> Array:
    return np.fft.ifft(x, n, axis, norm)


def _symmetric(transform: Any) -> None:
    """The matrix of a complex transform is its own transpose."""

    def rule(delta: Array, x_shape: tuple[int, ...], n: int, axis: int, norm: Any) -> Array:
        return _resized(transform(delta, n=n, axis=axis, norm=norm), x_shape[axis], axis)

    transform.backward(rule)


_symmetric(_fft)
_symmetric(_ifft)


@defines(arrays_of, takes_complex=True)
def _rfft(x: Array, *, n: int, axis: int, norm: Any) -> Array:
    return np.fft.rfft(x, n, axis, norm)


@_rfft.backward
def _rfft_rule(delta: Array, x_shape: tuple[int, ...], n: int, axis: int, norm: Any) -> Array:
    halved = np.conjugate(np.where(_is_paired(delta, n, axis), delta * 0.5, delta))
    return _resized(_irfft(halved, n=n, axis=axis, norm=_OPPOSITE[norm]), x_shape[axis], axis)


@defines(arrays_of, takes_complex=True)
def _irfft(x: Array, *, n: int, axis: int, norm: Any) -> Array:
    if not on_host(x):  # NumPy ignores an unpaired term's imaginary part, but cuFFT may not.
        x = _resized(x, n // 2 + 1, axis)
        x = np.where(_is_paired(x, n, axis), x, x.real)
    return np.fft.irfft(x, n, axis, norm)


@_irfft.backward
def _irfft_rule(delta: Array, x_shape: tuple[int, ...], n: int, axis: int, norm: Any) -> Array:
    terms = np.conjugate(_rfft(delta, n=n, axis=axis, norm=_OPPOSITE[norm]))
    return _resized(np.where(_is_paired(delta, n, axis), terms * 2, terms), x_shape[axis], axis)


def _along_axis(transform: Any, a: Any, n: Any, axis: int, norm: Any) -> Any:
    axis = normalize_axis_index(axis, a.ndim)
    if n is None:
        n = 2 * (a.shape[axis] - 1) if transform is _irfft else a.shape[axis]
    return transform(a, n=operator.index(n), axis=axis, norm=norm)


def _family(name: str, last: Any, others: Any) -> None:
    """`name`, `name2` and `namen`, which take `last` along their last axis."""

    @implements(getattr(np.fft, name))
    def one(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
        return _along_axis(last, a, n, axis, norm)

    @implements(getattr(np.fft, f"{name}2"))
    def two(a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Any:
        return several(a, s, axes, norm)

    @implements(getattr(np.fft, f"{name}n"))
    def several(a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        s = [None] * len(axes) if s is None else s
        if len(s) != len(axes):
            raise ValueError(f"s={s} and axes={axes} must be equally long.")
        steps = []
        for place, (n, axis) in enumerate(zip(s, axes, strict=True)):
            transform = last if place == len(axes) - 1 else others
            is_whole = n == -1 or (n is None and transform is not _irfft)
            steps.append((transform, a.shape[axis] if is_whole else n, axis))
        for transform, n, axis in steps if last is _irfft else steps[::-1]:
            a = _along_axis(transform, a, n, axis, norm)
        return a


_family("fft", _fft, _fft)
_family("ifft", _ifft, _ifft)
_family("rfft", _rfft, _fft)
_family("irfft", _irfft, _ifft)


@implements(np.fft.hfft)
def hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return _along_axis(_irfft, conjugated(a), n, axis, _OPPOSITE.get(norm, norm))


@implements(np.fft.ihfft)
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return conjugated(_along_axis(_rfft, a, n, axis, _OPPOSITE.get(norm, norm)))


def _shift(function: Any, sign: int) -> None:
    @implements(function)
    def op(x: Any, axes: Any = None) -> Any:
        axes = integers(range(x.ndim) if axes is None else axes)
        return roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


_shift(np.fft.fftshift, 1)
_shift(np.fft.ifftshift, -1)
