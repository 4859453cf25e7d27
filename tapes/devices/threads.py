"""How many threads the Numba kernels use, and the helper threads' lives.

`tapes.devices.parallel` has the compiled side. Importing this module imports no Numba.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import numpy as np

MOST_THREADS = 256
SLOT_WORDS = 16  # two cache lines, as a processor may fetch them in pairs

# The words of slot 0, which belongs to the thread that calls a kernel.
THREADS, IN_USE = 0, 1
# The words of a helper's slot, and the values of the first.
STATE, FUNCTION, ARGUMENTS, FIRST, LAST, FAILED, READ_END, WRITE_END, MUST_STOP = range(9)
IDLE, ASLEEP, POSTED, TAKEN = range(4)


def usable_cpus() -> int:
    """The CPUs that this process may run on, and at most `OMP_NUM_THREADS`."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cpus = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(limit)) if limit.isdecimal() and int(limit) else cpus


class Pool:
    """The process's helper threads.

    State:
        slots: the words that kernels and helpers share, a row for each thread.
        wanted: the number of threads asked for, the caller's included.
        serve: the kernel that a helper runs. No helper starts until a kernel supplies it.
    """

    def __init__(self) -> None:
        memory = np.zeros((MOST_THREADS + 1) * SLOT_WORDS, np.int64)
        start = -memory.ctypes.data // memory.itemsize % SLOT_WORDS
        self.slots = memory[start:][: MOST_THREADS * SLOT_WORDS].reshape(MOST_THREADS, SLOT_WORDS)
        self.wanted = usable_cpus()
        self.serve: Callable[[int], None] | None = None
        self._helpers: list[threading.Thread] = []
        self._lock = threading.Lock()

    def resize(self, count: int) -> None:
        """Use `count` threads from now on. Helpers that are no longer needed go to sleep."""
        with self._lock:
            self.wanted, count = count, min(count, MOST_THREADS)
            if self.serve is None:
                return
            for number in range(len(self._helpers) + 1, count):
                self.slots[number, [READ_END, WRITE_END]] = os.pipe()
                helper = threading.Thread(target=self.serve, args=(number,), daemon=True)
                self._helpers.append(helper)
                helper.start()
            self.slots[0, THREADS] = count

    def stop(self) -> None:
        """End the helpers, which must not be running compiled code while Python unloads it."""
        self.slots[0, THREADS], self.slots[1:, MUST_STOP] = 1, 1
        for number, helper in enumerate(self._helpers, 1):
            os.write(int(self.slots[number, WRITE_END]), b"\0")
            helper.join(1.0)

    def forget(self) -> None:
        """A forked child has no helpers. It keeps to one thread until it asks for more."""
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
