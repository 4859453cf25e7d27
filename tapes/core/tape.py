"""Tapes, and the reference counts that order the backward pass.

A tape holds a handle on each of its upstreams. It flushes at its last close, by which time every
consumer has flushed into it, so the counts give a topological order without a sort.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, Self, TypeVar

import numpy as np

from tapes.core.scope import Scope, active
from tapes.core.semigroups import ARRAYS, Monoid, Semigroup

Data = TypeVar("Data")
Delta = TypeVar("Delta")

NOTHING: Any = object()

work_list: ContextVar[list[ReferenceCount[Any, Any]]] = ContextVar("work_list")
unscoped: ContextVar[list[ReferenceCount[Any, Any]] | None] = ContextVar("unscoped", default=None)
"""Outside any scope, the tapes that the running op has made so far."""


class Tape(Generic[Data, Delta]):
    """The result of a forward pass: a `value`, and `backward` to take its deltas."""

    __slots__ = ()

    value: Data

    @property
    def is_trainable(self) -> bool:
        return True

    def backward(self, delta: Delta | Callable[[], Delta]) -> None:
        """Take a delta, or a function that makes one only if this tape is trainable."""
        if self.is_trainable:
            self.force_backward(delta() if callable(delta) else delta)

    def force_backward(self, delta: Delta) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define force_backward(delta).")

    def duplicate(self) -> Tape[Data, Delta]:
        """Another handle with the same value and backward, to be closed on its own."""
        return self

    def close(self) -> None:
        """Give this handle back."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close()


class ReferenceCount(Tape[Data, Delta]):
    """A tape that counts its handles. The last close runs `flush`, then `close_upstreams`.

    State: the number of open handles, whether this first one is closed, the scope that owns it,
    and callbacks for the last close.
    """

    __slots__ = ("_handles", "_is_closed", "_on_last_close", "_scope")

    def __init__(self) -> None:
        self._open(active.get())

    def _open(self, scope: Scope | None) -> None:
        self._handles = 1
        self._is_closed = False
        self._on_last_close: tuple[Callable[[], object], ...] = ()
        self._scope = scope
        if scope is not None:
            scope.handles.append(self)
        elif (made := unscoped.get()) is not None:
            made.append(self)

    def flush(self) -> None:
        """Hook: pass on what has been gathered. Skipped while an exception unwinds."""

    def close_upstreams(self) -> None:
        """Hook: close the handles that this tape holds."""

    def backward(self, delta: Delta | Callable[[], Delta]) -> None:
        self._check_open("take a delta")
        super().backward(delta)

    def duplicate(self) -> Tape[Data, Delta]:
        self._check_open("be duplicated")
        return Duplicate(self._counter())

    def close(self) -> None:
        self._close(flush=True)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._close(flush=kind is None)

    def _counter(self) -> ReferenceCount[Data, Delta]:
        """The tape whose count this handle is part of."""
        return self

    def _check_open(self, action: str) -> None:
        if self._is_closed:
            raise RuntimeError(f"This tape is closed, so it cannot {action}.")

    def _close(self, *, flush: bool) -> None:
        self._check_open("be closed again")
        work = work_list.get(None)
        if work is None:
            release([self], flush=flush)
        else:
            self._is_closed = True
            work.append(self._counter())


class Duplicate(ReferenceCount[Data, Delta]):
    """A further handle on a tape. No scope owns it: whoever asked for it closes it."""

    __slots__ = ("_original", "input")

    def __init__(self, original: ReferenceCount[Data, Delta]) -> None:
        self._original = original
        self._is_closed = False
        original._handles += 1

    @property
    def value(self) -> Data:  # type: ignore[override]
        return self._original.value

    @property
    def is_trainable(self) -> bool:
        return self._original.is_trainable

    def force_backward(self, delta: Delta) -> None:
        self._original.force_backward(delta)

    def _counter(self) -> ReferenceCount[Data, Delta]:
        return self._original


def release(handles: list[ReferenceCount[Any, Any]], *, flush: bool) -> None:
    """Close those of `handles` that are still open, last first, and all that this finishes.

    A close made meanwhile joins the work list instead of recursing. After a failure the rest is
    released without flushing.
    """
    work: list[ReferenceCount[Any, Any]] = []
    token = work_list.set(work)
    try:
        _drain(handles, work, flush)
    except BaseException:
        _drain(handles, work, False)
        raise
    finally:
        work_list.reset(token)


# Rules meet 0 * inf wherever a pole is masked out; see `zero_deltas`.
@np.errstate(divide="ignore", invalid="ignore")
def _drain(
    handles: list[ReferenceCount[Any, Any]], work: list[ReferenceCount[Any, Any]], flush: bool
) -> None:
    while work or handles:
        if work:
            tape = work.pop()
        else:
            handle = handles.pop()
            if handle._is_closed:
                continue
            handle._is_closed, tape = True, handle._counter()
        tape._handles -= 1
        if tape._handles:
            continue
        try:
            if flush:
                tape.flush()
        finally:
            tape.close_upstreams()
            for callback in tape._on_last_close:
                callback()


def closing_intermediates(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call an op that is made of others. With no scope to do it, close all but its results."""
    if active.get() is not None or unscoped.get() is not None:
        return function(*arguments, **options)
    made: list[ReferenceCount[Any, Any]] = []
    token, results = unscoped.set(made), set()
    try:
        result = function(*arguments, **options)
        if made:
            parts = result if isinstance(result, list | tuple) else [result]
            results = {id(part._counter()) for part in parts if isinstance(part, ReferenceCount)}
        return result
    finally:
        unscoped.reset(token)
        if made:
            release([tape for tape in made if id(tape) not in results], flush=False)


class SemigroupTape(ReferenceCount[Data, Delta]):
    """A tape that combines its deltas, and calls `raw_backward` once if any came.

    State: the combination of the deltas so far.
    """

    __slots__ = ("_accumulated",)

    semigroup: Semigroup[Delta] = ARRAYS

    def __init__(self) -> None:
        super().__init__()
        self._accumulated: Delta = NOTHING

    def raw_backward(self, delta: Delta) -> None:
        """Hook: take the combination of all deltas."""
        raise NotImplementedError(f"{type(self).__name__} must define raw_backward(delta).")

    def force_backward(self, delta: Delta) -> None:
        held = self._accumulated
        self._accumulated = delta if held is NOTHING else self.semigroup.combine(held, delta)

    def flush(self) -> None:
        delta, self._accumulated = self._accumulated, NOTHING
        if delta is not NOTHING:
            self.raw_backward(delta)


class MonoidTape(SemigroupTape[Data, Delta]):
    """A tape that starts from its `monoid`'s `empty()`, and so always calls `raw_backward`."""

    __slots__ = ()

    monoid: Monoid[Delta] = ARRAYS

    def force_backward(self, delta: Delta) -> None:
        self._accumulated = self.monoid.combine(self._so_far(), delta)

    def flush(self) -> None:
        self._accumulated = self._so_far()
        super().flush()

    def _so_far(self) -> Delta:
        return self.monoid.empty() if self._accumulated is NOTHING else self._accumulated
