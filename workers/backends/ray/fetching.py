"""Fetching the pickles that frames name, through Ray."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import ray

from workers.backends.ray import liveness
from workers.driver.backend import FETCH_SECONDS

_CHECK_SECONDS = 0.25


def fetch_pickles(
    actors: Iterable[Any], keys: Collection[bytes], seconds: float = FETCH_SECONDS
) -> dict[bytes, bytes]:
    """Ask all of them, and return what they have found by the deadline."""
    found: dict[bytes, bytes] = {}
    calls = [actor.find_pickles.remote(list(keys)) for actor in actors] if keys else []
    deadline = time.monotonic() + seconds
    while calls and len(found) < len(keys) and time.monotonic() < deadline:
        liveness.check()
        answers, calls = ray.wait(calls, timeout=_CHECK_SECONDS)
        with suppress(ray.exceptions.RayError):  # it has died
            found |= ray.get(answers[0]) if answers else {}
    return found
