"""The optimizer interface."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self, TypeAlias

from tapes.devices import Array

State: TypeAlias = dict[str, Any]
"""One link's arrays and plain numbers for one weight, by name."""


class Optimizer(ABC):
    """One link of a chain: it turns a delta into the next link's; the last is subtracted.

    Any object with `init` and `update` will do. Subclassing supplies a stateless `init`.
    """

    elementwise: ClassVar[bool] = False
    """Whether no element depends on another, so that `update` may be given part of a weight."""

    def __init_subclass__(cls) -> None:
        # `elementwise` describes one `update`, so a subclass that overrides it must opt in again.
        if "update" in vars(cls) and "elementwise" not in vars(cls):
            cls.elementwise = False

    def init(self, weight: Array) -> State:
        """The state with which `weight` starts."""
        return {}

    @abstractmethod
    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        """The next link's delta. Entries of `state` may be changed in place or replaced."""

    def _for_rows(self) -> Self:
        """The form of this rule that applies to the touched rows of a sparse table."""
        return self


def require_optimizer(candidate: object) -> None:
    """Raise unless `candidate` has the methods of an optimizer."""
    if isinstance(candidate, type):
        name = candidate.__name__
        raise TypeError(f"{name} is a class, not an optimizer: call it, as in {name}(...)")
    if not all(callable(getattr(candidate, method, None)) for method in ("init", "update")):
        raise TypeError(
            f"{candidate!r} is not an optimizer: use one from parameter_server.optim, such as "
            "Adam(1e-3), or an object with init(weight) and update(delta, state, weight, step)"
        )
