"""Checks and small results that reach the host in one transfer, so that a GPU stalls only once."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from tapes.devices.arrays import Array, array_module, on_host
from tapes.devices.recording import recorded

_Check: TypeAlias = tuple[Array, Callable[[], Exception]]
_deferred: ContextVar[list[_Check] | None] = ContextVar("deferred_checks", default=None)


def fail_if(condition: Array, error: Callable[[], Exception]) -> None:
    """Raise `error()` if the 0-d `condition` holds.

    Reading a value from a device stalls its queue, so inside `deferred_checks` the read is put off.
    """
    checks = _deferred.get()
    if checks is not None and not on_host(condition):
        checks.append((condition, error))
    elif condition:
        raise error()


@recorded
def check_range(indices: Array, low: int, high: int, what: str) -> None:
    """Raise an IndexError unless `low <= indices < high`; CuPy would wrap them silently."""
    if not indices.size:
        return
    least, most = indices.min(), indices.max()

    def error() -> Exception:
        outlier = int(least) if int(least) < low else int(most)
        return IndexError(f"{what} {outlier} is out of range: it must be from {low} to {high - 1}.")

    fail_if((least < low) | (most >= high), error)


class deferred_checks:
    """Evaluate all device checks with one transfer, when the outermost such block ends."""

    def __enter__(self) -> None:
        self._token = _deferred.set([]) if _deferred.get() is None else None

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._token is not None:
            try:
                if kind is None and _deferred.get():
                    fetch([])
            finally:
                _deferred.reset(self._token)


def fetch(values: Sequence[Any]) -> list[Any]:
    """Small results on the host, in one transfer that also evaluates the deferred checks.

    Those from a device come as float64; the others are passed through.
    """
    return start_fetch(values)()


def start_fetch(values: Sequence[Any]) -> Callable[[], list[Any]]:
    """Queue a `fetch`. The function returned waits for it, and for no work that is queued later."""
    pending = _deferred.get() or []
    module = array_module(*(condition for condition, _ in pending), *values)
    if module is np:
        return lambda: list(values)
    checks, pending[:] = pending.copy(), []
    wanted = [*(condition for condition, _ in checks), *(x for x in values if not on_host(x))]
    joined = module.concatenate([value.ravel() for value in wanted], dtype=np.float64)
    pinned = np.frombuffer(module.cuda.alloc_pinned_memory(joined.nbytes), np.float64, joined.size)
    joined.get(out=pinned, blocking=False)
    arrival = module.cuda.get_current_stream().record()

    def finish() -> list[Any]:
        arrival.synchronize()
        failed, rest, fetched = pinned[: len(checks)], pinned[len(checks) :].copy(), []
        if failed.any():
            raise checks[failed.argmax()][1]()
        for value in values:
            if not on_host(value):
                value, rest = rest[: value.size].reshape(value.shape), rest[value.size :]
            fetched.append(value)
        return fetched

    return finish
