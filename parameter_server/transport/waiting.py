"""How an actor waits for a frame that is due, so that it goes on at once and on its own CPU.

Linux often wakes two workers on one CPU, as the server that wakes them is still on the other. One
of them then waits for milliseconds. So an actor spins through a short wait, yielding to any other
thread, and sleeps through a long one tied to the CPU that it has worked on.
"""

import ctypes
import os
import time
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, NamedTuple

from parameter_server.protocol.serialization import Delivery
from parameter_server.transport.channel import Endpoint

_SPIN_SECONDS = 0.003


class CpuShare(NamedTuple):
    """How an actor may use its node's CPUs."""

    threads: int
    may_spin: bool = False
    stays: bool = False  # on its CPU while it sleeps


class Waiter:
    """State: the CPU to sleep on, and how long the last wait took, as the next probably will."""

    def __init__(self, endpoint: Endpoint, cpus: CpuShare) -> None:
        self._endpoint, self._cpus = endpoint, cpus
        self._cpu: int | None = None
        self._seconds = 0.0

    def note_cpu(self) -> None:
        """Call it before sending, as the peer that is woken may push this thread elsewhere."""
        if self._cpus.stays and not self._spins:
            self._cpu = _libc().sched_getcpu()

    @property
    def _spins(self) -> bool:
        return self._cpus.may_spin and self._seconds < _SPIN_SECONDS

    def receive(self, until: float) -> list[Delivery]:
        started = time.monotonic()
        if self._spins:
            deliveries = self._endpoint.receive(until, _SPIN_SECONDS)
        else:
            deliveries = self._sleep(until)
        self._seconds = time.monotonic() - started
        return deliveries

    def _sleep(self, until: float) -> list[Delivery]:
        with ExitStack() as stack:
            if self._cpu is not None:
                with suppress(OSError, ValueError):  # a sandbox may refuse
                    allowed = os.sched_getaffinity(0)
                    os.sched_setaffinity(0, [self._cpu])
                    stack.callback(os.sched_setaffinity, 0, allowed)
            return self._endpoint.receive(until)


@cache
def _libc() -> Any:
    return ctypes.CDLL(None)
