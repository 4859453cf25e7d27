"""How many threads the Numba kernels use, and the helper threads' lives.

`tapes.devices.parallel` has the compiled side. Importing this module imports no Numba.
"""

import atexit
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tapes.devices import cgroups
from tapes.devices.jit import Kernel

MOST_THREADS = 256
SLOT_WORDS = 16  # two cache lines, as a processor may fetch them in pairs

# The words of slot 0, which belongs to the thread that calls a kernel.
THREADS, IN_USE = 0, 1
# The words of a helper's slot, and the values of the first.
STATE, FUNCTION, ARGUMENTS, FIRST, LAST, FAILED, READ_END, WRITE_END, MUST_STOP = range(9)
IDLE, ASLEEP, POSTED, TAKEN = range(4)


def allowed_cpus() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def available_cpus() -> int:
    """As many as it may keep busy, which a quota can make fewer."""
    return max(1, int(min(allowed_cpus(), cgroups.cpu_limit())))


def thread_limit(environment: Mapping[str, str | None]) -> float:
    """`OMP_NUM_THREADS`; infinite if it is unset."""
    text = (environment.get("OMP_NUM_THREADS") or "").partition(",")[0].strip()
    return int(text) if text.isdecimal() and int(text) else math.inf


def usable_cpus() -> int:
    return int(min(available_cpus(), thread_limit(os.environ)))


class Pool:
    """The process's helper threads.

    State:
        slots: the words that kernels and helpers share, a row for each thread.
        wanted: the number of threads asked for, the caller's included.
        serve: the kernel that a helper runs. No helper starts until `parallel` supplies it.
    """

    def __init__(self) -> None:
        memory = np.zeros((MOST_THREADS + 1) * SLOT_WORDS, np.int64)
        start = -memory.ctypes.data // memory.itemsize % SLOT_WORDS
        self.slots = memory[start:][: MOST_THREADS * SLOT_WORDS].reshape(MOST_THREADS, SLOT_WORDS)
        self.wanted = usable_cpus()
        self.serve: Kernel | None = None
        self._helpers: list[threading.Thread] = []
        self._lock = threading.Lock()

    def resize(self, count: int) -> None:
        """Use `count` threads from now on. Helpers that are no longer needed go to sleep."""
        self.wanted, count = count, min(count, MOST_THREADS)
        # Compiled here, as a helper could be caught in the compiler by an exit or a fork.
        serve = self.serve.compiled if self.serve and count > 1 else None
        with self._lock:
            with contextlib.suppress(OSError, RuntimeError):  # out of files or of threads
                while serve and len(self._helpers) + 1 < count:
                    self._start_helper(serve)
            self.slots[0, THREADS] = min(count, len(self._helpers) + 1)

    def _start_helper(self, serve: Callable[[int], None]) -> None:
        number = len(self._helpers) + 1
        if not self.slots[number, WRITE_END]:  # a thread that could not start has left its pipe
            self.slots[number, [READ_END, WRITE_END]] = os.pipe()
        helper = threading.Thread(target=serve, args=(number,), name="kernels", daemon=True)
        helper.start()
        self._helpers.append(helper)

    def stop(self) -> None:
        """End the helpers, which must not be running compiled code while Python unloads it."""
        self.slots[0, THREADS], self.slots[1:, MUST_STOP] = 1, 1
        for number in range(1, len(self._helpers) + 1):
            os.write(int(self.slots[number, WRITE_END]), b"\0")
        deadline = time.monotonic() + 1
        for helper in self._helpers:
            helper.join(deadline - time.monotonic())

    def forget(self) -> None:
        """A forked child has no helpers. It keeps to one thread until it asks for more."""
        for end in self.slots[1 : len(self._helpers) + 1, [READ_END, WRITE_END]].flat:
            os.close(int(end))
        self.slots[...], self.wanted = 0, 1
        self._helpers, self._lock = [], threading.Lock()


pool = Pool()
atexit.register(pool.stop)
os.register_at_fork(after_in_child=pool.forget)


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Let this process's kernels use `count` threads. No result depends on the number."""
    before = pool.wanted
    pool.resize(count)
    try:
        yield
    finally:
        pool.resize(before)
