"""A validation slot's metrics as they travel in frames: numbers, arrays and the keys of pickles."""

import pickle
from typing import Any, TypeAlias

import numpy as np

from parameter_server.protocol import pickles
from tapes import Collect, Mean
from workers.measures import SlotMetrics

# By name: a mean's total and count; or a `Collect`'s key and arrays. If it has arrays that a
# frame cannot hold, such as Python objects, the pickle is all of it, and not just its function.
Packed: TypeAlias = dict[str, list[Any]]


class MetricsPacker:
    """State: the update of a worker's newest validation, and the pickles that its slots name."""

    def __init__(self) -> None:
        self._update: int | None = None
        self._offered: set[pickles.Pickle] = set()

    def pack(self, update: int, metrics: SlotMetrics) -> Packed:
        if update != self._update:
            self._update, self._offered = update, set()
        return {name: self._pack(part) for name, part in metrics.items()}

    def _pack(self, part: Mean | Collect) -> list[Any]:
        if isinstance(part, Mean):
            return [part.total, part.count]
        is_plain = all(map(_is_numeric, part.arrays))
        self._offered.add(offered := pickles.offer(part.function if is_plain else part))
        # Copies, as the next slot may write to the same memory.
        return [offered.key, [array.copy() for array in part.arrays] if is_plain else []]


def unpack_metrics(slots: list[Packed], fetch: pickles.Fetch) -> list[SlotMetrics] | None:
    """None if a pickle is lost with its worker."""
    keys = {first for slot in slots for first, _ in slot.values() if isinstance(first, bytes)}
    if (found := fetch(keys)).keys() != keys:
        return None
    values = {key: pickle.loads(data) for key, data in found.items()}

    def unpack(first: Any, second: Any) -> Any:
        if not isinstance(first, bytes):
            return Mean(first, second)
        return Collect(values[first], *second) if second else values[first]

    return [{name: unpack(*part) for name, part in slot.items()} for slot in slots]


def _is_numeric(array: Any) -> bool:
    return type(array) is np.ndarray and issubclass(array.dtype.type, np.number | np.bool_)
