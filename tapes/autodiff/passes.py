"""One pass: forward in a scope that owns every tape, then backward by closing them all."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, TypeVar

from tapes.core.array_tape import tape_on
from tapes.core.dispatch import Operand, is_complex, node_for, value_of
from tapes.core.nodes import Node
from tapes.core.scope import MakeRng, Scope, inside
from tapes.core.semigroups import Mean
from tapes.core.tape import Duplicate, release
from tapes.core.untaped import call_with_untaped
from tapes.core.weight import Weight
from tapes.devices import Array, array_module, deferred_checks

T = TypeVar("T")


class Pass(NamedTuple):
    """The results of a pass. Deltas may be read-only, strided, or shared between weights."""

    value: Any
    is_trainable: bool
    deltas: dict[Weight, Any]
    statistics: dict[Any, Array]  # none from a nested pass, which adds them to the outer one's


def differentiate(
    function: Callable[[], Any],
    *,
    rng: MakeRng,
    rows: int | None = None,
    targets: Container[Weight] | None = None,
    into: Mapping[Weight, Array] | None = None,
    backward: bool = True,
    after_forward: Callable[[Any, dict[Any, Array]], object] | None = None,
    on_delta: Callable[[Weight, Any], object] | None = None,
) -> Pass:
    """Run `function`, and find the deltas of its scalar result, or of its Mean's total.

    With `rows`, a scalar result is taken for the Mean of that many.
    With `targets`, only those weights get deltas, and the pass may be nested in another.
    `into` offers a C-contiguous buffer per weight, for rules that can write straight to one.
    `after_forward` is given the pass's value and statistics before the backward pass begins.
    `on_delta` is given each weight's delta once that is final, while the backward pass goes on.
    """
    scope = Scope(rng, is_recording=True, targets=targets, into=into, on_delta=on_delta)
    if scope.outer is not None and targets is None:
        raise NotImplementedError(
            "Training and gradcheck cannot be differentiated. Inside a gradient, use tapes.grad "
            "for a differentiable step, or call this under tapes.no_grad()."
        )
    statistics = {} if scope.outer or scope.statistics is None else scope.statistics
    with deferred_checks(), inside(scope):
        try:
            value, is_trainable = _start_backward(call_with_untaped(function), rows, scope)
            if after_forward:
                after_forward(value, statistics)
        except BaseException:
            close(scope, flush=False)
            raise
        if leaks := close(scope, flush=backward):
            raise RuntimeError(
                f"A duplicate() was never closed, so {leaks} tape(s) could not pass on their "
                "gradient. Close each duplicate, or use it in a `with` block."
            )
    return Pass(value, is_trainable, scope.deltas, statistics)


def evaluate(function: Callable[[], T], *, rng: MakeRng, keep_tapes: bool = False) -> T:
    """Run `function` without gradients: what is computed from weights is an `Untaped` array.

    With `keep_tapes`, it is a constant tape instead. A tape uploads the NumPy constants that it
    meets, which a device's own array refuses.
    """
    scope = Scope(rng, is_recording=False, keeps_tapes=keep_tapes)
    with deferred_checks(), inside(scope):
        try:
            return call_with_untaped(function)
        finally:
            close(scope, flush=False)


def node_on_level(result: Any, scope: Scope) -> Node | None:
    """A result's node on the scope's own level, if that level tracks it."""
    node = node_for(result, scope)
    return node if node and (scope.outer is None or node._scope is scope) else None


def to_outer_level(result: Any, scope: Scope) -> Any:
    """A result as the code around `scope` gets it: a tape of an outer level, or a plain value."""
    node = result._graph_node(scope) if scope.outer and isinstance(result, Operand) else None
    if node is not None and node._scope is scope:
        node = node.outer
    return value_of(result) if node is None else tape_on(value_of(result), node)


def require_real(value: Any, subject: str) -> None:
    if is_complex(value):
        raise TypeError(f"{subject} is complex, but must be real. Use its .real, .imag or abs().")


def _start_backward(result: Any, rows: int | None, scope: Scope) -> tuple[Any, bool]:
    """Give the result its delta. Returns its value, and whether it is trainable."""
    total = result.total if isinstance(result, Mean) else result
    value = to_outer_level(total, scope)
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        if scope.outer is not None:
            raise ValueError(
                f"The function of an inner grad must return a scalar, but it returned {found}. "
                "For the slope of each row's output, return their .sum()."
            )
        raise ValueError(
            f"The loss must be a scalar or a tapes.Mean, but it returned {found}. "
            "Return one number, such as the .mean() over the rows."
        )
    require_real(value, "The loss")
    delta = 1
    if isinstance(result, Mean):
        value = Mean(value, result.count)
    elif rows is not None:
        delta, value = rows, Mean(value * rows, rows)
    node = node_on_level(total, scope)
    if node is not None:
        seed = array_module(value_of(total)).empty((), node.dtype)
        seed.fill(delta)
        node.force_backward(seed)
        scope.handles.append(Duplicate(node))
    return value, node is not None


def stop_recording(scope: Scope) -> list[Any]:
    """End the forward pass, and take the scope's handles from it."""
    handles, scope.handles, scope.leaves = scope.handles, [], {}
    scope.is_recording, scope.forward_done = False, True
    return handles


def close(scope: Scope, *, flush: bool) -> int:
    """Close the scope's handles, newest first. Returns the number of tapes that stay open."""
    handles = stop_recording(scope)
    if scope.outer is None:
        release(handles.copy(), flush=flush)
    else:
        with inside(scope.outer):  # which records the backward rules' ops
            release(handles.copy(), flush=flush)
    return len([x for x in handles if x._counter() is x and x._handles and x.is_trainable])
