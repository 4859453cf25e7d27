"""A replica on a GPU, which prefetches its batches."""

import contextlib
from collections import deque
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from parameter_server.storage.sharding import Layout, WeightSpec
from tapes.devices import Array, ArrayModule
from tapes.kernels import take_rows
from workers.data.datasets import Dataset
from workers.measures import Batch
from workers.models import ReadRows
from workers.plan import Plan
from workers.worker.replica import Replica

RESIDENT_SHARE = 1 / 8  # of the free memory; other workers may want as much of the same GPU


class _Position(NamedTuple):
    step: int
    slot: int


class DeviceReplica(Replica):
    """Keeps small data on the device, and fetches the next batch while this one is computed.

    A worker mostly gets the same slots at every step, so the next batch is taken to be the one that
    came next last time. A wrong guess costs time and nothing else, as loading is a pure function.

    State: the order of slots seen so far, the prefetched batch, and the batches still in use.
    """

    def __init__(self, plan: Plan, device: ArrayModule, read_rows: ReadRows, **how: Any) -> None:
        super().__init__(plan, device, read_rows, **how)
        self._plan, self._stream = plan, _side_stream(device)
        self._last = _Position(0, -1)
        self._moves: dict[_Position, tuple[int, int]] = {}  # to the next slot: (steps ahead, slot)
        self._is_regular = False
        self._prefetched: dict[_Position, Batch] = {}
        # A backward pass is known to be over only when the next forward pass is. If its batch were
        # freed sooner, the side stream would put another in its place.
        self._in_use: deque[list[Any]] = deque(maxlen=2)

    def bind_buffers(self, buffers: Mapping[str, Array]) -> None:
        """They go up in one transfer."""
        if buffers:
            specs = {name: WeightSpec(array.shape, array.dtype) for name, array in buffers.items()}
            layout = Layout(specs, {}, 1, split=False)
            packed = np.zeros(layout.nbytes, np.uint8)
            for name, view in layout.views(packed).items():
                view[...] = buffers[name]
            super().bind_buffers(layout.views(self._device.asarray(packed)))

    def load(self, rows: np.ndarray, step: int, slot: int) -> Batch:
        position, move = _Position(step, slot), (step - self._last.step, slot)
        self._is_regular = self._moves.get(self._phase) == move
        self._moves[self._phase], self._last = move, position
        ready, self._prefetched = self._prefetched, {}
        batch = ready[position] if position in ready else self._fetch(rows, position)
        self._in_use.append(list(batch.values()))
        self._stream.synchronize()
        return batch

    def _load_validation(self, rows: np.ndarray) -> Batch:
        with self._stream:
            if columns := self._resident_validation:
                batch = self._take(columns, rows)
            else:
                batch = self._upload(super()._load_validation(rows))
        self._stream.synchronize()
        return batch

    def _prefetch(self) -> None:
        if not self._is_regular or self._phase not in self._moves:
            return
        steps, slot = self._moves[self._phase]
        position = _Position(self._last.step + steps, slot)
        if 0 <= position.step < self._plan.steps and len(rows := self._batches.rows(*position)):
            with contextlib.suppress(Exception):  # raised again in the step that uses the batch
                self._prefetched = {position: self._fetch(rows, position)}

    @property
    def _phase(self) -> _Position:
        """The last slot's place in the pattern that repeats with each update."""
        return _Position(self._last.step % self._plan.job.mode.steps_per_update, self._last.slot)

    def _fetch(self, rows: np.ndarray, position: _Position) -> Batch:
        with self._stream:
            if columns := self._resident_training:
                return self._take(columns, rows)
            return self._upload(super().load(rows, *position))

    @cached_property
    def _resident_training(self) -> Batch:
        job = self._plan.job
        return {} if job.transform else self._resident(job.train)

    @cached_property
    def _resident_validation(self) -> Batch:
        return self._resident(self._batches.validation.data)

    def _resident(self, data: Dataset) -> Batch:
        """All the columns on the device if they are small enough, or else none."""
        if self._plan.job.collate:
            return {}
        columns, (free, _) = data.columns or {}, self._device.cuda.runtime.memGetInfo()
        limit = self._device.get_default_memory_pool().get_limit() or free
        if sum(column.nbytes for column in columns.values()) > RESIDENT_SHARE * min(free, limit):
            return {}
        return {name: self._copy(x) if _is_numeric(x) else x for name, x in columns.items()}

    def _copy(self, column: np.ndarray) -> Any:
        """Not by `asarray`, which would pin as much host memory again, for good."""
        copy = self._device.empty(column.shape, column.dtype.newbyteorder("="))
        copy.set(np.ascontiguousarray(column, copy.dtype))
        return copy

    def _take(self, columns: Batch, rows: np.ndarray) -> Batch:
        places = self._device.asarray(rows)
        return {
            name: column[rows] if isinstance(column, np.ndarray) else take_rows(column, places)
            for name, column in columns.items()
        }

    def _upload(self, batch: Batch) -> Batch:
        """CuPy stages each array in pinned memory, and does not wait for the copy."""
        return {name: self._device.asarray(x) if _is_numeric(x) else x for name, x in batch.items()}


@cache
def _side_stream(device: ArrayModule) -> Any:
    """Where copies overlap with kernels. One serves all runs, as each has its own spare memory."""
    return device.cuda.Stream(non_blocking=True)


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
