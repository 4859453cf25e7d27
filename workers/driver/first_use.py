"""Says once why a machine's first run is slow to start."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tapes.devices import code_cache

NOTICE = "Compiling kernels for this machine. Later runs will load them from a cache."
_LOOK_SECONDS = 0.25
_NOTICEABLE_LOOKS = 5  # a second or so of compiling, in all


@contextmanager
def announcing_compilation(*, enabled: bool) -> Iterator[None]:
    """Watches the cache's locks, and so sees this process and the actors of its machine alike."""
    if not enabled:
        yield
        return
    is_over = threading.Event()
    watcher = threading.Thread(target=_watch, args=(time.time(), is_over), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join(1.0)


def _watch(started: float, is_over: threading.Event) -> None:
    looks = 0
    while looks < _NOTICEABLE_LOOKS:
        if is_over.wait(_LOOK_SECONDS):
            return
        looks += code_cache.is_compiling(since=started - 1)  # a file's time is coarse
    with suppress(OSError, ValueError):  # the stream may be closed
        print(NOTICE, file=sys.stderr, flush=True)
