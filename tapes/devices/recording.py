"""How the layers below `tapes.compiler` take part in a trace.

While a function is traced, its arrays are proxies that record NumPy's functions and methods. Code
that does anything else with an array says so here. Without a trace, each of these is a plain call.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Function = Callable[..., Any]


class Recorder(Protocol):
    def call(self, function: Function, arguments: Any, options: Any, *, converts: bool) -> Any:
        """See `recorded` and `conversion`."""

    def apply(self, primitive: Any, function: Function, /, *arguments: Any, **options: Any) -> Any:
        """Run a primitive's forward function or one of its rules as one step."""

    def assume(self, predicate: Function, arguments: Any) -> Any:
        """See `assume`."""

    def load(self, owner: Any, function: Function, *arguments: Any) -> Any:
        """Read `owner`'s state with `function(*arguments)`, anew at each replay."""

    def store(self, owner: Any, function: Function, arguments: Any) -> None:
        """See `store`."""

    def generator(self, stream: Any) -> Any:
        """The proxy for the random stream."""

    def number(self, read: Callable[[], int]) -> int:
        """The proxy for a number that each replay reads anew, and that Python may branch on."""

    def refuse(self, reason: str) -> None:
        """See `refuse`."""


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
on_store: ContextVar[Function | None] = ContextVar("on_store", default=None)
"""Given the arguments of each `store` of an eager call that a replay is compared with."""
is_provisional: ContextVar[bool] = ContextVar("is_provisional", default=False)
"""Whether this run of a function may yet be discarded: a trace, or a replay that is unchecked."""


def _recording(function: Function, converts: bool) -> Any:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if (trace := recorder.get()) is None:
            return function(*arguments, **options)
        return trace.call(function, arguments, options, converts=converts)

    return call


def recorded(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a function of arrays one step of a trace, so that it may look at their values."""
    return _recording(function, converts=False)  # type: ignore[no-any-return]


def conversion(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Like `recorded`, but no step if it returns its first argument. Only types may decide that."""
    return _recording(function, converts=True)  # type: ignore[no-any-return]


def assume(predicate: Callable[..., bool], *arguments: Any) -> bool:
    """For a branch that nearly always goes one way. A call that goes the other way runs eagerly."""
    trace = recorder.get()
    return predicate(*arguments) if trace is None else trace.assume(predicate, arguments)


def store(owner: Any, function: Function, *arguments: Any) -> None:
    """Change `owner`'s state with `function(*arguments)`. A replay does so at its end."""
    if (trace := recorder.get()) is not None:
        trace.store(owner, function, arguments)
        return
    if (listener := on_store.get()) is not None:
        listener(arguments)
    function(*arguments)


@recorded
def announce(listener: Function, *arguments: Any) -> None:
    """Show arrays to `listener` before the call is over, at the same point of each replay.

    It is only a head start. A provisional run shows nothing, and a replay that leaves its trace is
    run again eagerly, and then shows the same values again.
    """
    if not is_provisional.get():
        listener(*arguments)


def refuse(reason: str) -> None:
    """What is happening cannot be replayed. `reason` continues the sentence "This line ..."."""
    if (trace := recorder.get()) is not None:
        trace.refuse(reason)
