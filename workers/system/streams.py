"""A full, closed or broken standard output or error never ends a run."""

import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

_FAILURES = OSError, ValueError  # a closed file raises the second
_LOCK = threading.Lock()


class _SafeStream:
    """Stands in for `sys.stdout` or `sys.stderr`, and drops what cannot be written.

    State: the original stream, and the number of `users`: runs in several threads share one.
    """

    def __init__(self, name: str) -> None:
        self.users = 0
        self.original = getattr(sys, name)
        self._name = name
        self.target: TextIO = self.original
        if _is_closed(self.original):  # libraries expect a real file, with a descriptor
            self.target = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115

    def write(self, text: str) -> int:
        with suppress(*_FAILURES):
            self.target.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with suppress(*_FAILURES):
            self.target.flush()

    def isatty(self) -> bool:
        return not _is_closed(self.target) and self.target.isatty()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _current, (self._name,)


def _current(name: str) -> Any:
    return getattr(sys, name)


@contextmanager
def forgiving_streams(*, only_closed: bool = False) -> Iterator[None]:
    """Within it, no write to standard output or error raises.

    `only_closed` leaves an open stream in place, since a job that holds one can be pickled only
    while it is there. That is enough for `logging` and `warnings`, which ignore an `OSError`.
    """
    _fill_closed_descriptors()
    with ExitStack() as stack:
        for name in "stdout", "stderr":
            stack.callback(_drop_unwritten, _current(name))
            if not only_closed or _is_closed(_current(name)):
                stack.enter_context(_wrapping(name))
        yield


@contextmanager
def _wrapping(name: str) -> Iterator[None]:
    with _LOCK:
        if not isinstance(stream := _current(name), _SafeStream):
            setattr(sys, name, stream := _SafeStream(name))
        stream.users += 1
    try:
        yield
    finally:
        with _LOCK:
            stream.users -= 1
            if not stream.users:
                if _current(name) is stream:
                    setattr(sys, name, stream.original)
                if stream.target is not stream.original:
                    stream.target.close()


def _is_closed(stream: TextIO | None) -> bool:
    return stream is None or getattr(stream, "closed", False)


def _fill_closed_descriptors() -> None:
    """Otherwise the next file to be opened takes the number, and gets what is printed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _drop_unwritten(stream: TextIO) -> None:
    """Python exits with status 120 if a standard stream still holds text that it cannot write."""
    if _is_closed(stream) or stream not in (sys.__stdout__, sys.__stderr__):
        return
    try:
        stream.flush()
    except OSError:
        saved = os.dup(number := stream.fileno())
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), number)
        stream.flush()
        os.dup2(saved, number)
        os.close(saved)
