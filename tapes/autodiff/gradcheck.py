"""Checking a gradient against finite differences."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from tapes.autodiff.arguments import leaves_of, map_tree
from tapes.autodiff.passes import Pass, differentiate
from tapes.core.dispatch import value_of
from tapes.core.semigroups import Mean, SparseRows
from tapes.core.weight import Weight
from tapes.devices import array_module, to_device, to_host


def gradcheck(
    function: Callable[..., Any],
    *arguments: Any,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
) -> bool:
    """Compare the gradient of `function(*arguments)` with central differences, in float64.

    Every floating-point argument and every weight of a module is checked, on copies. A result
    that is not a scalar is summed with random weights. Returns True, or raises AssertionError.
    """
    weights: dict[str, Weight] = {}
    inputs: set[Weight] = set()

    def prepare(position: int, leaf: Any) -> Any:
        label = f"argument {position}"
        if hasattr(leaf, "named_weights"):
            weights.update({f"{label}, {name}": w for name, w in leaf.named_weights().items()})
            return leaf
        if not isinstance(leaf, Weight):
            if not isinstance(leaf, float) and getattr(leaf, "dtype", np.dtype(int)).kind != "f":
                return leaf
            leaf = Weight(value_of(leaf))
            inputs.add(leaf)
        weights[f"{label}, leaf {len(weights)}" if label in weights else label] = leaf
        return leaf

    prepared = [
        map_tree(partial(prepare, position), argument)
        for position, argument in enumerate(copy.deepcopy(arguments))
    ]
    for weight in weights.values():
        weight.data = weight.data.astype(np.float64)
    if not any(weight.is_trainable for weight in weights.values()):
        raise ValueError("gradcheck needs a floating-point argument, a weight or a module.")

    def forward() -> Any:
        traced = map_tree(lambda x: x.forward() if _is_in(x, inputs) else x, prepared)
        return _as_scalar(function(*traced))

    def run(*, backward: bool) -> Pass:
        return differentiate(forward, rng=lambda: np.random.default_rng(0), backward=backward)

    deltas = run(backward=True).deltas
    for label, weight in weights.items():
        if not weight.is_trainable:
            continue
        delta = deltas.get(weight, np.zeros(weight.shape))
        delta = to_host(weight._dense(delta) if isinstance(delta, SparseRows) else delta)
        for index, slope in _slopes(weight, lambda: float(run(backward=False).value), eps):
            if not abs(delta[index] - slope) <= atol + rtol * abs(slope):
                raise AssertionError(
                    f"The gradient of {label} at {index} is {delta[index]:.8g}, "
                    f"but finite differences give {slope:.8g}."
                )
    return True


def _is_in(leaf: Any, weights: set[Weight]) -> bool:
    return isinstance(leaf, Weight) and leaf in weights


def _as_scalar(result: Any) -> Any:
    parts = leaves_of(result)
    rng, total = np.random.default_rng(0), 0.0
    for part in parts:
        part = part.total / part.count if isinstance(part, Mean) else part
        if shape := np.shape(part):
            module = array_module(value_of(part))
            part = (part * to_device(rng.uniform(0.5, 1.5, shape), module)).sum()
        total = total + part * (rng.uniform(0.5, 1.5) if len(parts) > 1 else 1.0)
    return total


def _slopes(
    weight: Weight, value: Callable[[], float], eps: float
) -> Iterator[tuple[tuple[int, ...], float]]:
    for index in np.ndindex(weight.shape):
        centre = float(weight.data[index])
        weight.data[index] = centre + eps
        above = value()
        weight.data[index] = centre - eps
        below = value()
        weight.data[index] = centre
        yield index, (above - below) / (2 * eps)
