"""Learning rates as functions of the step, which counts from 0."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from parameter_server.checks import as_float, check_count, check_floats

Rate: TypeAlias = float | Callable[[int], float]
Cuts: TypeAlias = Mapping[str, int]
"""How often each `ReduceOnPlateau` of a run has cut its rate, by its `key`."""

_cuts: ContextVar[Cuts | None] = ContextVar("cuts", default=None)

# Lengths are left out of descriptions, so that a finished run can be given more steps.
_LENGTH = {"described": False}


def rate_at(lr: Rate, step: int) -> float:
    """The value of a constant or scheduled learning rate."""
    if not callable(lr):
        return lr
    return as_float(f"the learning rate that the schedule gives for step {step}", lr(step))


class Schedule:
    """A built-in schedule. Unlike a plain function, it has settings that a resume compares."""


@dataclass(frozen=True)
class Warmup(Schedule):
    """Rise linearly for `steps` steps, then follow `lr` from its own step 0."""

    lr: Rate
    steps: int = field(metadata=_LENGTH)

    def __post_init__(self) -> None:
        if not callable(self.lr):
            check_floats(self, "lr")
        check_count(self, "steps", least=0)

    def __call__(self, step: int) -> float:
        if step < self.steps:
            return rate_at(self.lr, 0) * (step + 1) / self.steps
        return rate_at(self.lr, step - self.steps)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Fall from `lr` to `final` along half a cosine in `steps` steps, and stay there."""

    lr: float
    steps: int = field(metadata=_LENGTH)
    final: float = 0.0

    def __post_init__(self) -> None:
        check_floats(self, "lr", "final")
        check_count(self, "steps")

    def __call__(self, step: int) -> float:
        remaining = (1 + math.cos(math.pi * min(step / self.steps, 1))) / 2
        return self.final + (self.lr - self.final) * remaining


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Start at `lr` and multiply by `factor` after each `every` steps."""

    lr: float
    every: int = field(metadata=_LENGTH)
    factor: float = 0.1

    def __post_init__(self) -> None:
        check_floats(self, "lr", "factor")
        check_count(self, "every")

    def __call__(self, step: int) -> float:
        return self.lr * self.factor ** (step // self.every)


@dataclass(frozen=True)
class ReduceOnPlateau(Schedule):
    """Multiply `lr` by `factor` whenever more than `patience` validations in a row are no better.

    It holds no state. The driver counts the cuts, and the count travels with each step.
    """

    lr: Rate
    metric: str = "loss"
    goal: Literal["min", "max"] = "min"
    factor: float = 0.1
    patience: int = 10

    def __post_init__(self) -> None:
        if not callable(self.lr):
            check_floats(self, "lr")
        if not isinstance(self.metric, str):
            raise TypeError(f"ReduceOnPlateau's metric must be a name, not {self.metric!r}")
        if self.goal not in ("min", "max"):
            raise ValueError(f"ReduceOnPlateau's goal must be 'min' or 'max', not {self.goal!r}")
        check_floats(self, "factor", positive=True, most=1)
        check_count(self, "patience", least=0)

    @property
    def key(self) -> str:
        """The settings that decide when it cuts."""
        return f"{self.goal} {self.metric} {self.patience}"

    def __call__(self, step: int) -> float:
        cuts = _cuts.get()
        if cuts is not None and self.key not in cuts:
            raise UnseenScheduleError(
                "ReduceOnPlateau is called from inside a function, where the run cannot find it. "
                "Give it as an optimizer's lr, and put your schedule inside it: "
                "Adam(ReduceOnPlateau(schedule))."
            )
        return rate_at(self.lr, step) * self.factor ** (cuts[self.key] if cuts else 0)


class UnseenScheduleError(ValueError):
    """A run has met a `ReduceOnPlateau` whose cuts it does not count."""


@contextmanager
def after_cuts(cuts: Cuts) -> Iterator[None]:
    token = _cuts.set(cuts)
    try:
        yield
    finally:
        _cuts.reset(token)
