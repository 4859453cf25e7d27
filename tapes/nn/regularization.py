"""Dropout."""

from typing import Any

from tapes.core.dispatch import array_of, arrays_of
from tapes.core.primitive import defines
from tapes.core.scope import rng
from tapes.devices import Array
from tapes.kernels.masks import drop
from tapes.nn.module import Module
from tapes.nn.parameters import require_probability


@defines(arrays_of)
def _dropout(x: Array, *, p: float, key: Array) -> Array:
    return drop(x, p, tuple(key.tolist()))


# The mask is made again from its key, so none is kept.
_dropout.backward(lambda delta, p, key: _dropout(delta, p=p, key=key))


def dropout(input: Any, p: float = 0.5, training: bool = True) -> Any:
    """In training, zero each element with probability `p` and divide the rest by `1 - p`."""
    p = require_probability("Dropout's p", p)
    if not training or p == 0:
        return input
    x = array_of(input)
    if x.dtype.kind != "f":
        raise TypeError(f"Dropout needs floats, not {x.dtype}: use .astype(np.float32).")
    return _dropout(input, p=p, key=rng().integers(1 << 32, size=2))


class Dropout(Module):
    """`dropout` as a layer; it does nothing in evaluation mode."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = require_probability("Dropout's p", p)

    def forward(self, x: Any) -> Any:
        return dropout(x, self.p, self.training)
