"""Stateless links: penalties and clips."""

import math
from dataclasses import dataclass

import numpy as np

from parameter_server.checks import check_floats
from parameter_server.optim.base import Optimizer, State
from tapes.devices import Array


@dataclass
class _Penalty(Optimizer):
    strength: float

    def __post_init__(self) -> None:
        check_floats(self, "strength")


class L1(_Penalty):
    """Add the gradient of `strength * sum(abs(weight))`."""

    elementwise = True

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        return delta + self.strength * np.sign(weight)


class L2(_Penalty):
    """Add the gradient of `strength / 2 * sum(weight ** 2)`."""

    elementwise = True

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        return delta + self.strength * weight


@dataclass
class ClipByValue(Optimizer):
    """Clamp each element between `-limit` and `limit`."""

    limit: float

    elementwise = True

    def __post_init__(self) -> None:
        check_floats(self, "limit", positive=True)

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        return np.minimum(np.maximum(delta, -self.limit), self.limit)


@dataclass
class Scale(Optimizer):
    """Multiply by a number: what a clip by norm becomes once the norm is known."""

    factor: float

    elementwise = True

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        return self.factor * delta


@dataclass
class ClipByGlobalNorm(Optimizer):
    """Shrink all the deltas that pass through this link until their joint norm is `max_norm`."""

    max_norm: float

    elementwise = True  # the norm is summed over the shards beforehand

    def __post_init__(self) -> None:
        check_floats(self, "max_norm", positive=True)

    def for_norm(self, norm: float) -> Scale:
        """The link that clips deltas whose joint norm is `norm`, with PyTorch's epsilon."""
        return Scale(min(1.0, self.max_norm / (norm + 1e-6)))

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        """Clip one delta by its own norm. A step over many weights uses `for_norm`."""
        norm = math.sqrt(float(np.square(delta.astype(np.float64)).sum()))
        return self.for_norm(norm).update(delta, state, weight, step)
