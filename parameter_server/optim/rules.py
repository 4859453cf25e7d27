"""The update rules, with PyTorch's arguments and results.

An elementwise rule is written once: its `update` runs on arrays, and is also traced to make the
Numba and CUDA kernels. So it replaces state entries instead of writing into them, branches only on
settings and counters, and uses only the operations that `fusion.tracing` lists.
"""

import copy
import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from parameter_server.checks import as_float, check_floats
from parameter_server.optim.base import Optimizer, State
from parameter_server.optim.schedules import Rate, rate_at
from tapes.devices import Array, aligned_zeros, array_module


def _is_half(array: Array) -> bool:
    """In float16, `eps` and the square of a small gradient round to 0, and a rule divides by it."""
    return hasattr(array, "dtype") and array.dtype == np.float16  # a traced symbol has no dtype


def _zeros(weight: Array, **wanted: object) -> State:
    """An array for each name that is wanted, in at least float32."""
    dtype = np.float32 if _is_half(weight) else weight.dtype
    return {name: aligned_zeros(weight, dtype) for name in wanted if wanted[name]}


@dataclass
class _Rule(Optimizer):
    lr: Rate
    maximize: bool = field(default=False, kw_only=True)

    def _check(self, *names: str) -> None:
        check_floats(self, *names, *([] if callable(self.lr) else ["lr"]))

    def _gradient(self, delta: Array, weight: Array, weight_decay: float) -> Array:
        """The gradient of what is minimised, with its L2 penalty, in at least float32."""
        if _is_half(delta):
            delta = delta.astype(np.float32)
        if self.maximize:
            delta = -delta
        return delta + weight_decay * weight if weight_decay else delta


@dataclass
class SGD(_Rule):
    """Stochastic gradient descent, with heavy-ball or Nesterov momentum if asked."""

    lr: Rate = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    elementwise = True

    def __post_init__(self) -> None:
        self._check("weight_decay")
        check_floats(self, "momentum", "dampening", most=1)
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError("SGD's nesterov needs a momentum above 0 and no dampening")

    def init(self, weight: Array) -> State:
        return {"steps": 0, **_zeros(weight, velocity=True)} if self.momentum else {}

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        delta = self._gradient(delta, weight, self.weight_decay)
        if self.momentum:
            share = 1 - self.dampening if state["steps"] else 1.0
            state["steps"] += 1
            state["velocity"] = velocity = self.momentum * state["velocity"] + share * delta
            delta = delta + self.momentum * velocity if self.nesterov else velocity
        return rate_at(self.lr, step) * delta


@dataclass
class Adam(_Rule):
    """Adam (Kingma and Ba). On a sparse table it is PyTorch's `SparseAdam`."""

    lr: Rate = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    decoupled_weight_decay: bool = field(
        default=False, kw_only=True, metadata={"omit_default": True}
    )

    elementwise = True
    _on_rows = False

    def __post_init__(self) -> None:
        self._check("eps", "weight_decay")
        label = f"{type(self).__name__}'s betas"
        if np.shape(self.betas) != (2,):
            raise TypeError(f"{label} must be a pair such as (0.9, 0.999), not {self.betas!r}")
        self.betas = as_float(label, self.betas[0]), as_float(label, self.betas[1])
        if max(self.betas) >= 1:
            raise ValueError(f"{label} must be below 1, not {self.betas!r}")

    def init(self, weight: Array) -> State:
        arrays = _zeros(weight, mean=True, mean_square=True, peak_square=self.amsgrad)
        return {"steps": 0, **arrays}

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        lr = rate_at(self.lr, step)
        first, second = self.betas
        penalty = 0 if self.decoupled_weight_decay else self.weight_decay
        delta = self._gradient(delta, weight, penalty)
        state["steps"] += 1
        state["mean"] = first * state["mean"] + (1 - first) * delta
        state["mean_square"] = square = second * state["mean_square"] + (1 - second) * delta * delta
        if self.amsgrad:
            state["peak_square"] = square = np.maximum(state["peak_square"], square)

        # Both bias corrections are moved into scalars, which saves two divisions an element.
        correction = math.sqrt(1 - second ** state["steps"])
        size = lr * correction / (1 - first ** state["steps"])
        eps = self.eps if self._on_rows else self.eps * correction
        change = size * state["mean"] / (np.sqrt(square) + eps)
        if self.decoupled_weight_decay and self.weight_decay:
            return change + lr * self.weight_decay * weight
        return change

    def _for_rows(self) -> Self:
        rule = copy.copy(self)
        rule._on_rows = True
        return rule


@dataclass
class AdamW(Adam):
    """Adam whose weight decay bypasses the moments (Loshchilov and Hutter)."""

    weight_decay: float = 1e-2
    decoupled_weight_decay: bool = field(default=True, init=False, repr=False)


@dataclass
class Adagrad(_Rule):
    """Divide by the root of the sum of all squared deltas so far."""

    lr: Rate = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    elementwise = True

    def __post_init__(self) -> None:
        self._check("lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def init(self, weight: Array) -> State:
        return {"steps": 0, **_zeros(weight, sum_square=True)}

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        delta = self._gradient(delta, weight, self.weight_decay)
        lr = rate_at(self.lr, step) / (1 + state["steps"] * self.lr_decay)
        state["steps"] += 1
        state["sum_square"] = square = state["sum_square"] + delta * delta
        if self.initial_accumulator_value:  # not stored, so untouched rows still cost no memory
            square = square + self.initial_accumulator_value
        return lr * delta / (np.sqrt(square) + self.eps)


@dataclass
class RowWiseAdagrad(Optimizer):
    """Adagrad with one accumulator a row: the sum of each step's mean squared delta.

    A row is an entry along the first axis. The state of a table is then a small part of its size.
    """

    lr: Rate = 1e-2
    eps: float = 1e-10

    def __post_init__(self) -> None:
        check_floats(self, "eps", *([] if callable(self.lr) else ["lr"]))

    def init(self, weight: Array) -> State:
        dtype = np.float32 if _is_half(weight) else weight.dtype
        return {"sum_square": array_module(weight).zeros(weight.shape[:1], dtype)}

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        delta = delta.astype(np.float32) if _is_half(delta) else delta
        columns = tuple(range(1, delta.ndim))
        squares = (delta * delta).sum(axis=columns) / max(math.prod(delta.shape[1:]), 1)
        state["sum_square"] = square = state["sum_square"] + squares
        scale = rate_at(self.lr, step) / (np.sqrt(square) + self.eps)
        return scale.reshape(delta.shape[:1] + (1,) * len(columns)) * delta


@dataclass
class RMSprop(_Rule):
    """Divide by the root of a moving mean of squared deltas or, if `centered`, of a variance."""

    lr: Rate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    elementwise = True

    def __post_init__(self) -> None:
        self._check("eps", "weight_decay")
        check_floats(self, "alpha", "momentum", most=1)

    def init(self, weight: Array) -> State:
        return _zeros(weight, mean_square=True, mean=self.centered, velocity=self.momentum)

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        delta = self._gradient(delta, weight, self.weight_decay)
        keep, share = self.alpha, 1 - self.alpha
        state["mean_square"] = square = keep * state["mean_square"] + share * delta * delta
        if self.centered:
            state["mean"] = mean = keep * state["mean"] + share * delta
            square = np.maximum(square - mean * mean, 0.0)  # rounding can take it below zero
        delta = delta / (np.sqrt(square) + self.eps)
        if self.momentum:
            state["velocity"] = delta = self.momentum * state["velocity"] + delta
        return rate_at(self.lr, step) * delta
