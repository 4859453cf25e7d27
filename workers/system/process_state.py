"""Changes to process-wide state, which runs in other threads may rely on too."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedContext:
    """A reference-counted context: the first user enters it, and the last one leaves it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._entered = ExitStack()

    @contextmanager
    def use(self, context: Callable[[], AbstractContextManager[object]]) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._entered.enter_context(context())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._entered.close()


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or with None unset them. Only these are put back, unlike with `patch.dict`."""

    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in changes}
    apply(changes)
    try:
        yield
    finally:
        apply(before)
