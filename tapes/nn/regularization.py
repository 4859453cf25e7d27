"""Dropout, of elements and of channels."""

from collections.abc import Callable
from typing import Any

from tapes.core.dispatch import array_of, arrays_of, shape_of
from tapes.core.primitive import defines
from tapes.core.scope import rng
from tapes.core.tape import closing_intermediates
from tapes.devices import Array
from tapes.kernels.masks import drop, drop_channels
from tapes.nn.channels import as_maps, as_pixels
from tapes.nn.module import Module
from tapes.nn.parameters import as_operand, require_probability


@defines(arrays_of)
def _dropout(x: Array, *, p: float, key: Array) -> Array:
    return drop(x, p, tuple(key.tolist()))


# The mask is made again from its key, so none is kept.
_dropout.backward(lambda delta, p, key: _dropout(delta, p=p, key=key))


@defines(arrays_of)
def _drop_channels(x: Array, *, p: float, key: Array) -> Array:
    return as_maps(drop_channels(as_pixels(x), p, tuple(key.tolist())), x.shape)


_drop_channels.backward(lambda delta, p, key: _drop_channels(delta, p=p, key=key))


def _at_random(op: Callable[..., Any], input: Any, p: float, training: bool) -> Any:
    p = require_probability("Dropout's p", p)
    if not training or p == 0:
        return input
    x = array_of(input)
    if x.dtype.kind != "f":
        raise TypeError(f"Dropout needs floats, not {x.dtype}: use .astype(np.float32).")
    return op(input, p=p, key=rng().integers(1 << 32, size=2))


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """In training, zero each element with probability `p` and divide the rest by `1 - p`."""
    return _at_random(_dropout, input, p, training)


def _by_channel(rank: int, input: Any, p: float, training: bool) -> Any:
    shape = shape_of(input)
    if len(shape) not in (rank + 1, rank + 2):
        raise ValueError(
            f"Dropout{rank}d needs {rank + 1} or {rank + 2} axes, not the shape {shape}. "
            "To drop single elements, use Dropout."
        )
    if len(shape) == rank + 2 or rank == 2:  # there, PyTorch takes three axes as (N, C, L)
        return _at_random(_drop_channels, input, p, training)
    return closing_intermediates(lambda: _by_channel(rank, as_operand(input)[None], p, training)[0])


def dropout1d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """`dropout` of whole channels of `(N, C, L)` or `(C, L)`."""
    return _by_channel(1, input, p, training)


def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """`dropout` of whole channels of `(N, C, H, W)` or `(N, C, L)`."""
    return _by_channel(2, input, p, training)


def dropout3d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """`dropout` of whole channels of `(N, C, D, H, W)` or `(C, D, H, W)`."""
    return _by_channel(3, input, p, training)


class _Dropout(Module):
    _function: Callable[..., Any]

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = require_probability("Dropout's p", p)

    def forward(self, x: Any) -> Any:
        return self._function(x, self.p, self.training)


class Dropout(_Dropout):
    """`dropout` as a layer; it does nothing in evaluation mode."""

    _function = staticmethod(dropout)


class Dropout1d(_Dropout):
    """`dropout1d` as a layer."""

    _function = staticmethod(dropout1d)


class Dropout2d(_Dropout):
    """`dropout2d` as a layer."""

    _function = staticmethod(dropout2d)


class Dropout3d(_Dropout):
    """`dropout3d` as a layer."""

    _function = staticmethod(dropout3d)
