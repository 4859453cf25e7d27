"""Sharing one computation between several consumers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from tapes.core.array_tape import ArrayTape
from tapes.core.scope import Scope, active
from tapes.core.tape import Duplicate, ReferenceCount


def cumulative(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A layer that, while its tape is open, answers the identical input with a duplicate."""
    open_tapes: dict[tuple[int, Scope | None, bool], tuple[Any, Any]] = {}

    @functools.wraps(function)
    def layer(input: Any) -> Any:
        scope = active.get()
        key = id(input), scope, scope is None or scope.is_recording
        if key in open_tapes:
            first = open_tapes[key][0]
            handle = Duplicate(first._counter())
            tape: Any = (
                ArrayTape._on(first.value, handle) if isinstance(first, ArrayTape) else handle
            )
        else:
            tape = function(input)
            if not isinstance(tape, ReferenceCount):
                return tape
            open_tapes[key] = tape, input  # Holding the input keeps its id from being reused.
            tape._counter()._on_last_close += (lambda: open_tapes.pop(key),)
        if scope is not None:
            owner = tape._counter()._scope  # an outer level, if only that tracks the tape
            (owner if owner in scope.levels else scope).handles.append(
                tape._own_handle() if isinstance(tape, ArrayTape) else tape
            )
        tape.input = input
        return tape

    return layer
