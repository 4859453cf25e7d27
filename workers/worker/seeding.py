"""Seeding `np.random`, `random` and PyTorch for a slot, so that code which draws there repeats."""

import hashlib
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_lock = threading.RLock()  # runs in other threads of this process share the generators
_slot_bits = np.random.MT19937(0)  # swapped in, as copying NumPy's state takes 0.2 ms
_numpy: Any = np.random
_borrowers: list[int] = []  # the thread that holds the lock, once for each `borrowed_globals`


@contextmanager
def borrowed_globals() -> Iterator[None]:
    """Put their states back afterwards. Inside, seeding need not save them every time."""
    with _lock:
        callers_bits, callers_state = _numpy.get_bit_generator(), random.getstate()
        pytorchs = [(each, each.get_state()) for each in _pytorch_generators()]
        _borrowers.append(threading.get_ident())
        try:
            yield
        finally:
            _borrowers.pop()
            _numpy.set_bit_generator(callers_bits)
            random.setstate(callers_state)
            for generator, state in pytorchs:
                generator.set_state(state)


def _pytorch_generators() -> list[Any]:
    """That of the CPU, if the job's code has imported PyTorch."""
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return [] if generator is None else [generator]


class seeded_globals:  # not a generator, which would cost more at every slot
    """Seed them from the text of `key`. The caller's states are put back afterwards."""

    def __init__(self, *key: object) -> None:
        self._digest = hashlib.blake2s(" ".join(map(str, key)).encode()).digest()
        self._borrowing = None if threading.get_ident() in _borrowers else borrowed_globals()

    def __enter__(self) -> None:
        if self._borrowing:
            self._borrowing.__enter__()
        _numpy.set_bit_generator(_slot_bits)
        np.random.seed(int.from_bytes(self._digest[:4]))
        random.seed(int.from_bytes(self._digest[4:12]))
        for generator in _pytorch_generators():
            generator.manual_seed(int.from_bytes(self._digest[12:20]))

    def __exit__(self, *error: Any) -> None:
        if self._borrowing:
            self._borrowing.__exit__(*error)


@contextmanager
def keeping_spare_normal() -> Iterator[None]:
    """NumPy draws normals in pairs, and seeding drops the spare one. Wrap a whole run in this."""
    with _lock:
        before = _numpy.get_state(legacy=False)
    try:
        yield
    finally:
        with _lock:
            if before["has_gauss"] and _same(before["state"], _numpy.get_bit_generator().state):
                _numpy.set_state(before)


def _same(state: dict[str, Any], now: dict[str, Any]) -> bool:
    return all(np.array_equal(value, now["state"].get(name)) for name, value in state.items())
