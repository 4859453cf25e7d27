"""Deadlines for calls into Ray, which itself waits without end for a dead or frozen daemon."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

ANSWER_SECONDS = 45.0  # after 60 s without its head, Ray ends the process that it is in
_CHECK_SECONDS = 0.25

T = TypeVar("T")

failure: str | None = None
"""Why the Ray in use is known to be lost. Whoever watches it sets this; a new session clears it."""

is_ray_worker = False
"""Such a process needs no deadlines: Ray monitors it. And a task's context is per thread."""

unfinished: set[futures.Future[Any]] = set()
"""The threads that may yet call into Ray, whether or not anyone still waits for them."""


def check() -> None:
    if failure:
        raise ConnectionError(failure)


def bounded(call: Callable[[], T], seconds: float | None = None) -> T:
    """The result of a call into Ray, or a `ConnectionError` if Ray is lost or does not answer."""
    check()
    return call() if is_ray_worker else result_of(in_thread(call), seconds)


def in_thread(call: Callable[[], T], then: Callable[[], object] | None = None) -> futures.Future[T]:
    """The thread is a daemon, so that one that is stuck in Ray does not hold up the exit."""
    future: futures.Future[T] = futures.Future()
    unfinished.add(future)

    def run() -> None:
        try:
            try:
                result = call()
            finally:
                unfinished.discard(future)
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)
        if then:
            then()

    threading.Thread(target=run, name="ray-call", daemon=True).start()
    return future


def result_of(future: futures.Future[T], seconds: float | None = None) -> T:
    seconds = seconds or ANSWER_SECONDS
    # Counted in rounds, so that time in which this process was suspended does not count.
    for _ in range(round(seconds / _CHECK_SECONDS)):
        if futures.wait([future], _CHECK_SECONDS).done:
            if future.exception():
                check()  # which knows the cause
            return future.result()
        check()
    raise ConnectionError(
        f"Ray has not answered for {seconds:.0f} s: its head or this node's raylet is dead, "
        "frozen or out of reach."
    )
