"""A trace as data: the steps that one call ran, forward and backward, and the variables between."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tapes.compiler.trees import leaves
from tapes.core.primitive import Primitive
from tapes.core.untaped import imitate_tape


class Variable:
    """An input of a trace, or a result of a step.

    State: `is_checked`, set once Python has looked at the shape or dtype, which must then repeat.
    """

    __slots__ = ("dtype", "is_checked", "kind", "shape", "strides")

    def __init__(self, value: Any = None) -> None:
        self.kind, self.is_checked = type(value), False
        self.shape, self.dtype, self.strides = (
            getattr(value, name, None) for name in ("shape", "dtype", "strides")
        )


class MethodCall(NamedTuple):
    """A step's function: this method of the step's first argument."""

    name: str

    def __call__(self, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        return getattr(owner, self.name)(*arguments, **options)


@dataclass(eq=False)
class Step:
    """`outputs = function(*arguments, **options)`.

    Arguments and options are trees of variables and constants. `outputs` is a variable, a list of
    outputs, or a constant that the function must return again.
    """

    function: Callable[..., Any]
    arguments: list[Any]
    options: dict[str, Any] = field(default_factory=dict)
    outputs: Any = field(default_factory=Variable)
    line: str = ""  # where in the user's code it ran
    primitive: Primitive | None = None  # whose forward function or rule this is
    is_assumption: bool = False  # if so, another output only means that the trace does not fit

    @functools.cached_property
    def reads(self) -> list[Variable]:
        return list(variables_in((self.arguments, self.options)))

    @property
    def imitates_tape(self) -> bool:
        """Whether it only gives its argument a tape's methods, as evaluation does to results."""
        return self.function is getattr(imitate_tape, "__wrapped__", None)

    def is_forward_of(self, name: str) -> bool:
        return self._belongs_to(name) and self.function is getattr(self.primitive, "forward", None)

    def is_rule_of(self, name: str) -> bool:
        return self._belongs_to(name) and not self.is_forward_of(name)

    def _belongs_to(self, name: str) -> bool:
        return bool(self.primitive and self.primitive.is_built_in and self.primitive.name == name)


@dataclass
class Trace:
    inputs: list[Variable]
    steps: list[Step]
    stores: list[Step]  # changes to weights and buffers, made after all the steps have run
    result: Any  # a tree of variables and constants
    draws: bool  # whether it uses the random stream

    def fits_any_length(self, place: int) -> bool:
        """Whether that input is only pooled into bags, so that no shape follows its own."""
        values = self.inputs[place]
        readers = (step for step in self.steps if values in step.reads)
        return not values.is_checked and all(x.is_forward_of("look_up_bags") for x in readers)

    @property
    def kept(self) -> set[Variable]:
        """The variables that outlive the steps."""
        return {*variables_in(self.result), *(v for step in self.stores for v in step.reads)}


def variables_in(tree: Any) -> Iterator[Variable]:
    return (leaf for leaf in leaves(tree) if type(leaf) is Variable)
