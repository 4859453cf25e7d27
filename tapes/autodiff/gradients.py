"""Gradients of ordinary functions, and the local training step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tapes.autodiff.passes import differentiate
from tapes.core.array_tape import Literal, require_floating, stop_gradient
from tapes.core.dispatch import value_of
from tapes.core.scope import active, emit_statistics, local_rng
from tapes.core.semigroups import Mean, SparseRows
from tapes.core.weight import Weight
from tapes.devices import Array, array_module, as_array


def value_and_grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `function`'s scalar value and its gradient.

    The arguments at `argnums` are floats, arrays, weights, modules, or lists, tuples and dicts of
    them. A gradient has its argument's structure; a module's is a dict by weight name. With
    `has_aux`, `function` returns `(value, anything)`, and so does the first result.
    """

    @functools.wraps(function)
    def differentiated(*arguments: Any, **options: Any) -> tuple[Any, Any]:
        positions = [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(arguments) <= position < len(arguments) for position in positions):
            raise TypeError(f"argnums is {argnums}, but {len(arguments)} argument(s) were given.")
        leaves: dict[int, Any] = {}
        extras = []

        def forward() -> Any:
            traced = list(arguments)
            for position in {position % len(arguments) for position in positions}:
                leaves[position] = map_tree(_as_leaf, arguments[position])
                traced[position] = map_tree(_as_argument, leaves[position])
            result = function(*traced, **options)
            if not has_aux:
                return result
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError("With has_aux=True the function must return (value, anything).")
            extras.append(map_tree(_as_plain, result[1]))
            return result[0]

        value, deltas = _local_pass(forward)
        gradient_of = functools.partial(_gradient_of, deltas)
        gradients = [map_tree(gradient_of, leaves[p % len(arguments)]) for p in positions]
        return (
            (value, extras[0]) if has_aux else value,
            gradients[0] if isinstance(argnums, int) else tuple(gradients),
        )

    return differentiated


def grad(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `value_and_grad`, without the value: the gradient, or `(gradient, anything)`."""
    both = value_and_grad(function, argnums, has_aux=has_aux)

    @functools.wraps(function)
    def gradient(*arguments: Any, **options: Any) -> Any:
        value, gradients = both(*arguments, **options)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def train_step(function: Callable[[], Any]) -> Any:
    """Forward, backward with ones, and one `backward(delta)` on each weight that was touched.

    Returns the value from before the update.
    """
    values = []

    def forward() -> Any:
        result = function()
        if not isinstance(result, Mean):
            # The result may be a view of a weight that is about to be updated in place.
            value = value_of(result)
            values.append(value.copy() if hasattr(value, "copy") else value)
        return result.sum() if getattr(result, "shape", ()) else result

    value, deltas = _local_pass(forward)
    for weight, delta in deltas.items():
        weight.backward(delta)
    return values[0] if values else value


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of nested lists, tuples and mappings."""
    if hasattr(tree, "named_weights"):
        return function(tree)
    if isinstance(tree, Mapping):
        return {name: map_tree(function, branch) for name, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [map_tree(function, branch) for branch in tree]
        return getattr(tree, "_make", type(tree))(branches)
    return function(tree)


class _Argument(Weight):
    """A plain argument, which is a weight for the length of one call."""

    def __init__(self, data: Array) -> None:
        array = as_array(data)
        require_floating(array.dtype, "An argument to differentiate by")
        self._declare(array.shape, array.dtype)
        self._data = stop_gradient(Literal(array))


def _as_leaf(argument: Any) -> Any:
    if isinstance(argument, Weight) or hasattr(argument, "named_weights"):
        return argument
    return _Argument(value_of(argument))


def _as_argument(leaf: Any) -> Any:
    return leaf.forward() if isinstance(leaf, _Argument) else leaf


def _as_plain(result: Any) -> Any:
    if isinstance(result, Mean):
        return Mean(value_of(result.total), result.count)
    return value_of(result)


def _gradient_of(deltas: dict[Weight, Any], leaf: Any) -> Any:
    if not isinstance(leaf, Weight):
        weights = leaf.named_weights().items()
        return {name: _gradient_of(deltas, w) for name, w in weights if w.is_trainable}
    delta = deltas.get(leaf)
    if isinstance(delta, SparseRows):
        return delta
    if delta is not None:
        return delta.copy()[()]  # The caller may write to it, and deltas can be shared.
    if leaf.is_sparse:
        return SparseRows(np.empty(0, np.int64), np.empty((0, *leaf.shape[1:]), leaf.dtype))
    return array_module(leaf._data).zeros(leaf.shape, leaf.dtype)[()]


def _local_pass(function: Callable[[], Any]) -> tuple[Any, dict[Weight, Any]]:
    """A pass that is the whole batch: a Mean is divided out, and statistics are absorbed."""

    def forward() -> Any:
        result = function()
        if not isinstance(result, Mean):
            return result
        return result.total / (result.count + (result.count == 0))

    outer = active.get()
    done = differentiate(forward, rng=local_rng if outer is None else lambda: outer.rng)
    for emitter, sums in done.statistics.items():
        emit_statistics(emitter, sums)
    return done.value, done.deltas
