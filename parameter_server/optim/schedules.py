"""Learning rates as functions of the step, which counts from 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from parameter_server.checks import as_float, check_count, check_floats

Rate: TypeAlias = float | Callable[[int], float]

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
