"""Dropout."""

from typing import Any

from tapes.core.array_tape import UnaryTape
from tapes.core.dispatch import array_of
from tapes.core.scope import rng
from tapes.kernels.masks import drop
from tapes.nn.module import Module
from tapes.nn.parameters import require_share


def dropout(input: Any, p: float = 0.5, training: bool = True) -> Any:
    """In training, zero each element with probability `p` and divide the rest by `1 - p`."""
    p = require_share("Dropout's p", p)
    if not training or p == 0:
        return input
    x = array_of(input)
    if x.dtype.kind != "f":
        raise TypeError(f"Dropout needs floats, not {x.dtype}: use .astype(np.float32).")
    # The backward pass makes the mask again from its key, so none is kept.
    key = tuple(rng().integers(1 << 32, size=2).tolist())
    return UnaryTape.of(drop(x, p, key), input, lambda delta: drop(delta, p, key))


class Dropout(Module):
    """`dropout` as a layer; it does nothing in evaluation mode."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p = require_share("Dropout's p", p)

    def forward(self, x: Any) -> Any:
        return dropout(x, self.p, self.training)
