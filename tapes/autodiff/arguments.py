"""The arguments that a function is differentiated by: from trees to leaves, and back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tapes.autodiff.passes import to_outer_level
from tapes.core.array_tape import ArrayTape
from tapes.core.dispatch import Operand, node_for, value_of
from tapes.core.nodes import Node, require_floating
from tapes.core.scope import MakeRng, Scope, active, local_rng
from tapes.core.semigroups import Mean, SparseRows
from tapes.core.untaped import plain, untaped, wraps_untaped
from tapes.core.weight import Weight
from tapes.devices import Array, array_module, as_array, read_only
from tapes.devices.recording import recorded


def map_tree(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of nested lists, tuples and mappings. A module is a leaf."""
    if hasattr(tree, "named_weights"):
        return function(tree)
    if isinstance(tree, Mapping):
        return {name: map_tree(function, branch) for name, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [map_tree(function, branch) for branch in tree]
        return getattr(tree, "_make", type(tree))(branches)
    return function(tree)


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_tree(leaves.append, tree)
    return leaves


class _Argument(Weight):
    """An array or a tape that stands for a weight during one call."""

    def __init__(self, given: Any) -> None:
        array = as_array(value_of(given))
        require_floating(array.dtype, "An argument to differentiate by")
        self._declare(array.shape, array.dtype)
        self._data, self._given = read_only(array), given

    @property
    def value(self) -> Array:
        return self._data  # it belongs to one call, so a trace does not load it

    def _outer_node(self, outer: Scope) -> Node | None:
        return node_for(self._given, outer)


class Call:
    """One call of a function, to be differentiated by the arguments at `argnums`.

    State: `aux`, which `run` sets if the function has a second result.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        argnums: int | tuple[int, ...],
        has_aux: bool,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        positions = [argnums] if isinstance(argnums, int) else list(argnums)
        if not all(-len(arguments) <= position < len(arguments) for position in positions):
            raise TypeError(f"argnums is {argnums}, but {len(arguments)} argument(s) were given.")
        positions = [position % len(arguments) for position in positions]
        self._function, self._has_aux = function, has_aux
        self._arguments, self._options = arguments, options
        self._trees = {position: map_tree(_as_leaf, arguments[position]) for position in positions}
        trees = tuple(self._trees[position] for position in positions)
        self._wanted = trees[0] if isinstance(argnums, int) else trees
        self.aux: Any = None

    def targets(self) -> set[Weight]:
        found: set[Weight] = set()
        for leaf in leaves_of(self._trees):
            found.update([leaf] if isinstance(leaf, Weight) else leaf.named_weights().values())
        return found

    def run(self) -> Any:
        """The function's first result, computed in the active scope."""
        arguments = list(self._arguments)
        for position, tree in self._trees.items():
            arguments[position] = map_tree(_as_argument, tree)
        result = self._function(*arguments, **self._options)
        if not self._has_aux:
            return result
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError("With has_aux=True the function must return (value, anything).")
        self.aux = map_tree(_as_aux, result[1])
        return result[0]

    def gradients(self, deltas: dict[Weight, Any], *, dense: bool = False) -> Any:
        """The deltas, in the structure of the arguments. `dense` expands those of tables."""
        return map_tree(lambda leaf: _gradient_of(deltas, leaf, dense), self._wanted)


def require_function(name: str, function: Any, argnums: Any) -> None:
    """Catch PyTorch's way of calling, `grad(value, x)`, where it is written."""
    positions = argnums if isinstance(argnums, tuple | list | range) else [argnums]
    is_integer = all(isinstance(each, int | np.integer) for each in positions)
    if not callable(function) or not is_integer:
        raise TypeError(
            f"{name} takes a function and the positions of its arguments, and returns a function. "
            f"Write {name}(f)(x), or {name}(f, argnums=1)(w, x)."
        )


def enclosing_rng() -> MakeRng:
    """The random stream of the code around a new scope."""
    scope = active.get()
    return local_rng if scope is None else lambda: scope.rng


def mean_to_scalar(result: Any) -> Any:
    """A Mean as a number, with 0 for one of no rows; anything else as it is."""
    return result.total / _one_for_zero(result.count) if isinstance(result, Mean) else result


@recorded
def _one_for_zero(count: Any) -> Any:
    return count + (count == 0)


def with_tape_methods(value: Any) -> Any:
    """A result that nothing tracks, with a tape's methods where the code around expects them."""
    if not wraps_untaped.get() or isinstance(value, Operand):
        return value
    return untaped(value) if array_module(value) is np else ArrayTape(value)


def _as_leaf(argument: Any) -> Any:
    is_leaf = isinstance(argument, Weight) or hasattr(argument, "named_weights")
    return argument if is_leaf else _Argument(argument)


def _as_argument(leaf: Any) -> Any:
    return leaf.forward() if isinstance(leaf, _Argument) else leaf


def _as_aux(result: Any) -> Any:
    scope = active.get()
    assert scope is not None
    if isinstance(result, Mean):
        return Mean(_as_aux(result.total), result.count)
    return plain(to_outer_level(result, scope))


def _gradient_of(deltas: dict[Weight, Any], leaf: Any, dense: bool) -> Any:
    if not isinstance(leaf, Weight):
        weights = leaf.named_weights().items()
        return {name: _gradient_of(deltas, w, dense) for name, w in weights if w.is_trainable}
    delta = deltas.get(leaf)
    if dense and isinstance(delta, SparseRows):
        delta = leaf._dense(delta)
    if isinstance(delta, SparseRows | ArrayTape):
        return delta
    if delta is not None:
        return with_tape_methods(
            delta.copy()[()]
        )  # The caller may write to it; deltas can be shared.
    if leaf.is_sparse and not dense:
        return SparseRows(np.empty(0, np.int64), np.empty((0, *leaf.shape[1:]), leaf.dtype))
    return with_tape_methods(array_module(leaf._data).zeros(leaf.shape, leaf.dtype)[()])
