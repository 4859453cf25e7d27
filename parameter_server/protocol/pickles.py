"""Python objects that the driver needs from an actor: exceptions, and the functions of metrics.

Unpickling runs code, so no frame holds a pickle. A frame names one by its hash, and the driver
fetches it through Ray from the process that made it.
"""

import hashlib
import weakref
from collections.abc import Callable, Collection
from typing import TypeAlias

import cloudpickle

Fetch: TypeAlias = Callable[[Collection[bytes]], dict[bytes, bytes]]  # as `find`, in any process


class Pickle:
    """`find` has it for as long as it is referred to."""

    def __init__(self, data: bytes) -> None:
        self.data, self.key = data, hashlib.sha256(data).digest()


_offered: weakref.WeakValueDictionary[bytes, Pickle] = weakref.WeakValueDictionary()


def offer(value: object) -> Pickle:
    made = Pickle(cloudpickle.dumps(value))
    return _offered.setdefault(made.key, made)


def find(keys: Collection[bytes]) -> dict[bytes, bytes]:
    """Those of the pickles that this process has, by key."""
    return {key: found.data for key in keys if (found := _offered.get(key))}
