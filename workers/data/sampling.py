"""The data source for arrays and indexable data sets, which can be read in any order."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from tapes.core.scope import MakeRng
from workers.data.shuffling import EpochOrders
from workers.data.source import DataSource, ValidationSource

_ORDER, _TRANSFORM, _MODEL, _VALIDATION = range(4)


class SamplingSettings(Protocol):
    """The fields of a `Job` that decide its batches."""

    train: Any
    validation: Any
    transform: Any
    batch_size: int
    shuffle: bool
    seed: int


class BatchSampler(DataSource):
    """Cuts each epoch's order into batches, and each batch into slots. `_orders` is a cache."""

    def __init__(self, job: SamplingSettings, slots: int) -> None:
        self._job, self._slots = job, slots
        self._orders = EpochOrders(len(job.train), partial(_order_seed, job.seed))
        self.steps_per_epoch = -(-len(job.train) // job.batch_size)
        self.validation = ValidationSlots(job, job.validation or (), slots)

    def rows(self, step: int, slot: int) -> np.ndarray:
        """The slot's even share of its step's batch; the last batch of an epoch may be short."""
        job = self._job
        epoch, place = divmod(step, self.steps_per_epoch)
        start = place * job.batch_size
        size = min(job.batch_size, len(job.train) - start)
        first, last = (start - (-size * each // self._slots) for each in (slot, slot + 1))
        return self._orders.rows(epoch, first, last) if job.shuffle else np.arange(first, last)

    def load(self, rows: np.ndarray, step: int, slot: int) -> Mapping[str, Any]:
        job = self._job
        batch: Mapping[str, Any] = job.train[rows]
        if job.transform is None:
            return batch
        transformed = job.transform(batch, _stream(job.seed, _TRANSFORM, step, slot))
        if not isinstance(transformed, Mapping):
            raise TypeError(f"transform must return the batch, not {type(transformed).__name__}.")
        return transformed

    def rng(self, step: int, slot: int) -> MakeRng:
        return partial(_stream, self._job.seed, _MODEL, step, slot)


class ValidationSlots(ValidationSource):
    """Rows in order, as many to a slot as in training."""

    def __init__(self, job: SamplingSettings, data: Any, slots: int) -> None:
        self.data, self._seed = data, job.seed
        self._size = -(-job.batch_size // slots)

    def __len__(self) -> int:
        return -(-len(self.data) // self._size)

    def rows(self, slot: int) -> np.ndarray:
        return np.arange(slot * self._size, min((slot + 1) * self._size, len(self.data)))

    def rng(self, slot: int) -> MakeRng:
        return partial(_stream, self._seed, _VALIDATION, 0, slot)


def _stream(seed: int, purpose: int, step: int, slot: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, step, slot)))


def _order_seed(seed: int, epoch: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(_ORDER, epoch, 0))
