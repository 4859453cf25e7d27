"""Ctrl-C and SIGTERM: the first asks for a checkpoint and a stop, the second ends the run."""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn, Self

from workers.system import logger

_SIGNALS = signal.SIGINT, signal.SIGTERM
_REPEAT_SECONDS = 0.2  # `timeout` and other launchers signal the process, and then its group too


class Interrupts:
    """Handles both signals while it is entered, and raises the one received when it is left.

    State: that signal, the earlier handlers, and the time until which a repeat is ignored.
    """

    def __init__(self) -> None:
        self._received: int | None = None
        self.request_stop: Callable[[], bool] = lambda: False
        """Asks the run to stop, and returns whether it has anything to save first."""
        self._quiet_until = 0.0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._on_signal) for number in _SIGNALS}
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, handler in self._before.items():
            if handler is not None:
                signal.signal(number, handler)
        if self._received and error_type is None:
            self._raise_received()

    def _raise_received(self) -> NoReturn:
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _on_signal(self, number: int, _frame: object) -> None:
        if time.monotonic() < self._quiet_until:
            return
        is_first, self._received = self._received is None, number
        self._quiet_until = time.monotonic() + _REPEAT_SECONDS
        if not (is_first and self.request_stop()):
            self._raise_received()
        logger.warning("Saving a checkpoint and stopping. Interrupt again to stop at once.")
