"""The training step that the running code belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tapes.devices.recording import recorder

_step: ContextVar[int] = ContextVar("step", default=0)


def current_step() -> int:
    """The run's step, from 0. In a validation it is the steps taken so far; outside a run, 0."""
    trace = recorder.get()
    return _step.get() if trace is None else trace.number(_step.get)


@contextmanager
def at_step(step: int) -> Iterator[None]:
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)
