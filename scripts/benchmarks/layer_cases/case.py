"""A benchmark case, which builds the layer of either library, and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rng = np.random.Generator


@dataclass(frozen=True)
class Input:
    """One argument of a layer."""

    draw: Callable[[Rng], NDArray[Any]]
    needs_delta: bool = False
    has_channels: bool = False  # on axis 1, so they may lie first or last in memory


@dataclass(frozen=True)
class Case:
    """A class or a function that both libraries have under one name, and what it is given.

    In place of the name may stand a function that builds the layer from either library's `nn`.
    """

    layer: str | Callable[..., Any]
    inputs: tuple[Input, ...]
    settings: dict[str, Any] | None = None  # of a class; None for a function
    keywords: dict[str, Any] = field(default_factory=dict)  # of the call; an Input is drawn
    order: tuple[Any, ...] | None = None  # the inputs by position: some twice, or in a tuple
    tolerance: float = 2e-3  # relative to an array's norm; a ReLU's input may round either way

    @property
    def is_random(self) -> bool:
        """With dropout the two libraries' results cannot be compared."""
        options = (self.settings or {}) | self.keywords
        is_dropout = isinstance(self.layer, str) and "dropout" in self.layer.lower()
        return is_dropout or any(options.get(name) for name in ("dropout", "dropout_p"))

    def build(self, nn: Any, *functions: Any) -> Any:
        """The layer in one library: from its `nn`, or else from its modules of `functions`."""
        if not isinstance(self.layer, str):
            return self.layer(nn, **self.settings or {})
        home = next((each for each in functions if hasattr(each, self.layer)), nn)
        layer = getattr(home, self.layer)
        return layer if self.settings is None else layer(**self.settings)


def data(*shape: int, has_channels: bool = False) -> Input:
    return Input(lambda rng: rng.standard_normal(shape, np.float32), False, has_channels)


def hidden(*shape: int) -> Input:
    """The output of an earlier layer."""
    return Input(data(*shape).draw, needs_delta=True)


def maps(*shape: int) -> Input:
    """The output of an earlier convolution."""
    return Input(data(*shape).draw, needs_delta=True, has_channels=True)


def ids(limit: int, *shape: int) -> Input:
    return Input(lambda rng: rng.integers(limit, size=shape))


def fractions(*shape: int) -> Input:
    return Input(lambda rng: rng.random(shape, np.float32))


def padding(*shape: int, marks: bool = True) -> Input:
    """A mask that is `marks` past each sequence's end, which is in its second half."""
    *rows, length = shape
    lengths = length // 2, length + 1, (*rows, 1)
    return Input(lambda rng: (np.arange(length) >= rng.integers(*lengths)) == marks)


def module(layer: str | Callable[..., Any], *inputs: Input, **settings: Any) -> Case:
    return Case(layer, inputs, settings)


def function(layer: str, *inputs: Input, **keywords: Any) -> Case:
    return Case(layer, inputs, None, keywords)
