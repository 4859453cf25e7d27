"""The data sources: which rows each slot has, of a data set or of a stream of files."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from tapes.core.scope import MakeRng
from workers.data.collating import collated
from workers.data.shuffling import EpochOrders
from workers.data.source import DataSource, ValidationSource
from workers.data.streams.dataset import Stream
from workers.data.streams.order import StreamOrder

_ORDER, _TRANSFORM, _MODEL, _VALIDATION = range(4)


class SamplingSettings(Protocol):
    """The fields of a `Job` that decide its batches."""

    train: Any
    validation: Any
    collate: Any
    transform: Any
    batch_size: int
    shuffle: bool
    seed: int


def sampler_for(job: SamplingSettings, slots: int) -> DataSource:
    is_shuffled_stream = isinstance(job.train, Stream) and job.shuffle
    return (StreamSampler if is_shuffled_stream else BatchSampler)(job, slots)


class BatchSampler(DataSource):
    """Cuts each epoch's order into batches, and each batch into slots. `_orders` is a cache."""

    def __init__(self, job: SamplingSettings, slots: int) -> None:
        self._job, self._slots = job, slots
        self._orders = EpochOrders(len(job.train), partial(_order_seed, job.seed))
        self.steps_per_epoch = -(-len(job.train) // job.batch_size)
        self.validation = ValidationSlots(job, job.validation or (), slots)

    def rows(self, step: int, slot: int) -> np.ndarray:
        epoch, first, last = self._places(step, slot)
        return (
            self._orders.rows(epoch, first, last) if self._job.shuffle else np.arange(first, last)
        )

    def _places(self, step: int, slot: int) -> tuple[int, int, int]:
        """The slot's even share of its step's batch; the last batch of an epoch may be short."""
        job = self._job
        epoch, place = divmod(step, self.steps_per_epoch)
        start = place * job.batch_size
        size = min(job.batch_size, len(job.train) - start)
        first, last = (start - (-size * each // self._slots) for each in (slot, slot + 1))
        return epoch, first, last

    def _read(self, rows: np.ndarray, step: int, slot: int) -> Mapping[str, Any]:
        batch: Mapping[str, Any] = self._job.train[rows]
        return batch

    def load(self, rows: np.ndarray, step: int, slot: int) -> Mapping[str, Any]:
        job, batch = self._job, collated(self._read(rows, step, slot), self._job.collate)
        if job.transform is None:
            return batch
        transformed = job.transform(batch, _stream(job.seed, _TRANSFORM, step, slot))
        if not isinstance(transformed, Mapping):
            raise TypeError(f"transform must return the batch, not {type(transformed).__name__}.")
        return transformed

    def rng(self, step: int, slot: int) -> MakeRng:
        return partial(_stream, self._job.seed, _MODEL, step, slot)


class StreamSampler(BatchSampler):
    """The same in an order that suits files. Loading a slot starts to read what follows it."""

    def __init__(self, job: SamplingSettings, slots: int) -> None:
        super().__init__(job, slots)
        self._order = StreamOrder(job.train, job.batch_size, slots, partial(_order_seed, job.seed))
        self._last = np.empty(0), 0, 0  # the latest answer of `rows`, which need not be checked

    def rows(self, step: int, slot: int) -> np.ndarray:
        rows = self._order.rows(*self._places(step, slot))
        self._last = rows, step, slot
        return rows

    def _read(self, rows: np.ndarray, step: int, slot: int) -> Mapping[str, Any]:
        is_last = rows is self._last[0] and (step, slot) == self._last[1:]
        if not (is_last or np.array_equal(rows, self.rows(step, slot))):
            return super()._read(rows, step, slot)
        # The driver tries step 0, and no other.
        return self._order.read(slot, *self._places(step, slot), ahead=step > 0)


class ValidationSlots(ValidationSource):
    """Rows in order, as many to a slot as in training."""

    def __init__(self, job: SamplingSettings, data: Any, slots: int) -> None:
        self.data, self._seed, self._collate = data, job.seed, job.collate
        self._size = -(-job.batch_size // slots)

    def __len__(self) -> int:
        return -(-len(self.data) // self._size)

    def rows(self, slot: int) -> np.ndarray:
        return np.arange(slot * self._size, min((slot + 1) * self._size, len(self.data)))

    def load(self, rows: np.ndarray) -> Mapping[str, Any]:
        return collated(self.data[rows], self._collate)

    def rng(self, slot: int) -> MakeRng:
        return partial(_stream, self._seed, _VALIDATION, 0, slot)


def _stream(seed: int, purpose: int, step: int, slot: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, step, slot)))


def _order_seed(seed: int, epoch: int, part: int = 0) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(_ORDER, epoch, part))
