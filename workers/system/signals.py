"""Ctrl-C and SIGTERM: the first asks for a checkpoint and a stop, the second ends the run."""

import logging
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn, Self

_SIGNALS = signal.SIGINT, signal.SIGTERM
_ECHO_SECONDS = 0.2  # `timeout` and other launchers signal the process, and then its group too

logger = logging.getLogger("tapefleet")


class Interrupts:
    def __init__(self) -> None:
        self.received: int | None = None
        self.stop_gently: Callable[[], bool] = lambda: False
        """Says whether there is anything to save, and if so asks for the stop."""
        self._quiet_until = 0.0
        self._before = {number: signal.getsignal(number) for number in _SIGNALS}
        self._is_main = threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        for number in _SIGNALS if self._is_main else ():
            signal.signal(number, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            if self._is_main and handler is not None:
                signal.signal(number, handler)

    def raise_received(self) -> NoReturn:
        if self.received == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _on_signal(self, number: int, _frame: object) -> None:
        if time.monotonic() < self._quiet_until:
            return
        is_first, self.received = self.received is None, number
        self._quiet_until = time.monotonic() + _ECHO_SECONDS
        if not (is_first and self.stop_gently()):
            self.raise_received()
        logger.warning("Saving a checkpoint and stopping. Interrupt again to stop at once.")
