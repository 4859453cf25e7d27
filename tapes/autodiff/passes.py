"""One pass: forward in a scope that owns every tape, then backward by closing them all."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tapes.core.dispatch import node_for, value_of
from tapes.core.scope import Scope, active, inside
from tapes.core.semigroups import Mean
from tapes.core.tape import Duplicate, release
from tapes.core.untaped import imitating_tapes
from tapes.core.weight import Weight
from tapes.devices import Array, array_module, deferred_checks

T = TypeVar("T")
MakeRng = Callable[[], np.random.Generator]


@dataclass(frozen=True, slots=True)
class Pass:
    """What a pass leaves behind. Deltas may be read-only, strided, or shared between weights."""

    value: Any
    is_trainable: bool
    deltas: dict[Weight, Any]
    statistics: dict[Any, Array]


def differentiate(
    function: Callable[[], Any],
    *,
    rng: MakeRng,
    rows: int | None = None,
    into: Mapping[Weight, Array] | None = None,
    backward: bool = True,
    after_forward: Callable[[Any, dict[Any, Array]], object] | None = None,
) -> Pass:
    """Run `function`, and find the deltas of its scalar result, or of its Mean's total.

    With `rows`, a scalar result is taken for the Mean of that many.
    `into` offers a C-contiguous buffer per weight, for rules that can write straight to one.
    `after_forward` is given the pass's value and statistics before the backward pass begins.
    """
    outer = active.get()
    if outer is not None and outer.is_recording:
        raise NotImplementedError(
            "Higher derivatives are not supported: a gradient was asked for inside another. "
            "If the inner one is meant as a constant, take it under tapes.no_grad()."
        )
    scope = Scope(rng, is_recording=True, into=into)
    with deferred_checks(), inside(scope):
        try:
            value, is_trainable = _start_backward(imitating_tapes(function), rows, scope)
            if after_forward:
                after_forward(value, scope.statistics or {})
        except BaseException:
            _close(scope, flush=False)
            raise
        if leaks := _close(scope, flush=backward):
            raise RuntimeError(
                f"A duplicate() was never closed, so {leaks} tape(s) could not pass on their "
                "gradient. Close each duplicate, or use it in a `with` block."
            )
    return Pass(value, is_trainable, scope.deltas, scope.statistics or {})


def evaluate(function: Callable[[], T], *, rng: MakeRng, keep_tapes: bool = False) -> T:
    """Run `function` without gradients: what is computed from weights is an `Untaped` array.

    With `keep_tapes`, it is a constant tape instead. A tape uploads
    the NumPy constants that it meets, which a device's own array refuses.
    """
    scope = Scope(rng, is_recording=False, keeps_tapes=keep_tapes)
    with deferred_checks(), inside(scope):
        try:
            return imitating_tapes(function)
        finally:
            _close(scope, flush=False)


def _start_backward(result: Any, rows: int | None, scope: Scope) -> tuple[Any, bool]:
    """Give the result its delta. Returns its plain value, and whether it is trainable."""
    total = result.total if isinstance(result, Mean) else result
    value = value_of(total)
    if not isinstance(value, int | float) and getattr(value, "shape", None) != ():
        found = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
        raise ValueError(
            f"The loss must be a scalar or a tapes.Mean, but it returned {found}. "
            "Return one number, such as the .mean() over the rows."
        )
    delta, plain = 1, value
    if isinstance(result, Mean):
        plain = Mean(value, result.count)
    elif rows is not None:
        delta, plain = rows, Mean(value * rows, rows)
    node = node_for(total, scope)
    if node is not None:
        node.force_backward(array_module(value).full((), delta, node.dtype))
        scope.handles.append(Duplicate(node))
    return plain, node is not None


def _close(scope: Scope, *, flush: bool) -> int:
    """Close the scope's handles, newest first. Returns the number of tapes that stay open."""
    scope.is_recording = False
    handles, scope.handles, scope.leaves = scope.handles, [], {}
    release(handles.copy(), flush=flush)
    return sum(
        1
        for handle in handles
        if handle._counter() is handle and handle._handles and handle.is_trainable
    )
