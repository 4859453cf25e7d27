"""Derivatives of functions that return arrays: vector-Jacobian products, and whole Jacobians."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tapes.autodiff.arguments import (
    Call,
    enclosing_rng,
    leaves_of,
    map_tree,
    mean_to_scalar,
    require_function,
    with_tape_methods,
)
from tapes.autodiff.passes import close, node_on_level, require_real, stop_recording, to_outer_level
from tapes.core.array_tape import tape_on
from tapes.core.dispatch import needs_delta, node_for, value_of
from tapes.core.scope import Scope, active, emit_statistics, inside
from tapes.core.semigroups import SparseRows
from tapes.core.tape import NOTHING, Tape, release
from tapes.core.untaped import call_with_untaped
from tapes.devices import array_module, deferred_checks, to_device


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)` and its pullback; with `has_aux`, the function's second result too.

    `pullback(cotangent)` takes arrays shaped like the result, and returns a tuple with a gradient
    for each primal. It can be called any number of times.
    """
    given = map_tree(lambda x: x.copy() if _is_array(x) else x, primals)  # See `_own_copy`.
    call = Call(function, tuple(range(len(primals))), has_aux, given, {})
    graph = _Graph(call)
    if has_aux:
        return graph.value, graph.pullback, map_tree(_own_copy, call.aux)
    return graph.value, graph.pullback


def jacobian(
    function: Callable[..., Any], argnums: int | tuple[int, ...] = 0, *, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns `function`'s Jacobian, of shape `result.shape + argument.shape`.

    It costs one forward pass, and a backward pass for each element of the result. With `has_aux`
    it returns `(jacobian, anything)`.
    """
    require_function("jacobian", function, argnums)

    @functools.wraps(function)
    def differentiated(*arguments: Any, **options: Any) -> Any:
        call = Call(function, argnums, has_aux, arguments, options)
        graph = _Graph(call)
        outputs = iter(range(len(graph.outputs)))
        blocks = map_tree(lambda _: _block(graph, next(outputs)), graph.value)
        return (blocks, call.aux) if has_aux else blocks

    return differentiated


class _Graph:
    """A forward pass whose nodes stay open, so that it can be run backward many times.

    State: the open handles, which are released with this object.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        self._handles: list[Any] = []
        scope = Scope(
            enclosing_rng(), is_recording=True, targets=call.targets(), is_differentiable=True
        )
        with deferred_checks(), inside(scope):
            try:
                result = map_tree(mean_to_scalar, call_with_untaped(call.run))
                _require_numbers(leaves_of(result), "The function")
                self._nodes = [node_on_level(leaf, scope) for leaf in leaves_of(result)]
                value = map_tree(lambda leaf: to_outer_level(leaf, scope), result)
            except BaseException:
                close(scope, flush=False)
                raise
        self._scope, self._handles = scope, stop_recording(scope)
        self.outputs = [to_device(x, array_module(x)) for x in map(value_of, leaves_of(value))]
        self.value = map_tree(_own_copy, value)
        if scope.outer is None:
            for emitter, sums in (scope.statistics or {}).items():
                emit_statistics(emitter, sums)

    def __del__(self) -> None:
        release(self._handles, flush=False)

    def pullback(self, cotangent: Any) -> Any:
        cotangents = _paired(self.value, cotangent)
        _require_numbers(cotangents, "The cotangent")
        for output, given in zip(self.outputs, cotangents, strict=True):
            if np.shape(given) != output.shape:
                raise ValueError(
                    f"The cotangent has shape {np.shape(given)}, but the function returned "
                    f"{output.shape}."
                )
        return self.gradients(dict(enumerate(cotangents)))

    def gradients(self, cotangents: Mapping[int, Any], *, dense: bool = False) -> Any:
        """The gradients, given a cotangent for some of the outputs."""
        scope = active.get()
        # With no scope around it, the pass needs one that records nothing.
        around = contextlib.nullcontext() if scope else inside(self._scope)
        try:
            with around, np.errstate(divide="ignore", invalid="ignore"):
                for position, cotangent in cotangents.items():
                    if node := self._nodes[position]:
                        node.force_backward(_as_delta(cotangent, self.outputs[position], scope))
                for handle in reversed(self._handles):  # A node is newer than its inputs.
                    handle.flush()
            return self._call.gradients(self._scope.deltas, dense=dense)
        except BaseException:
            for handle in self._handles:
                if hasattr(handle, "_accumulated"):
                    handle._accumulated = NOTHING
            raise
        finally:
            self._scope.deltas.clear()


def _own_copy(value: Any) -> Any:
    """The rules may need an array later, so they and the caller must not share it."""
    return with_tape_methods(value.copy()) if _is_array(value) else value


def _is_array(value: Any) -> bool:
    return hasattr(value, "strides")


def _require_numbers(leaves: list[Any], subject: str) -> None:
    for leaf in leaves:
        if not isinstance(leaf, int | float | Tape) and not hasattr(leaf, "dtype"):
            fix = " Use its to_dense(length)." if isinstance(leaf, SparseRows) else ""
            raise TypeError(f"{subject} gives {type(leaf).__name__}, not an array or number.{fix}")
        require_real(leaf, f"{subject}'s value")


def _as_delta(cotangent: Any, output: Any, scope: Scope | None) -> Any:
    if scope is not None and needs_delta(cotangent) and (node := node_for(cotangent, scope)):
        return tape_on(value_of(cotangent), node)
    return to_device(value_of(cotangent), array_module(output))


def _paired(result: Any, cotangent: Any) -> list[Any]:
    """The cotangent's part for each leaf of the result."""
    if not isinstance(result, Mapping | list | tuple):
        return [cotangent]
    kind = Mapping if isinstance(result, Mapping) else list | tuple
    keys = list(result) if kind is Mapping else list(range(len(result)))
    given: Any = cotangent if isinstance(cotangent, kind) else None
    if given is None or len(given) != len(keys) or (kind is Mapping and set(given) != set(keys)):
        raise TypeError(
            f"The function returned a {type(result).__name__} with the entries {keys}, so the "
            "cotangent must have the same."
        )
    return [leaf for key in keys for leaf in _paired(result[key], given[key])]


def _block(graph: _Graph, position: int) -> Any:
    """The Jacobian of one output, in the structure of the arguments."""
    output = graph.outputs[position]
    module = array_module(output)
    units = (module.arange(output.size) == index for index in range(output.size))
    rows = [
        leaves_of(graph.gradients({position: unit.reshape(output.shape)}, dense=True))
        for unit in units
    ]
    zeros = graph.gradients({}, dense=True)
    columns = zip(*rows, strict=True)

    def stacked(zero: Any) -> Any:
        shape = output.shape + zero.shape
        return (np.stack(next(columns)) if rows else zero[None][:0]).reshape(shape)

    return map_tree(stacked, zeros)
