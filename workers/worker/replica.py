"""A worker's copy of the model, with the rows, batch and seeds of each slot."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from parameter_server.protocol.messages import SlotResult
from tapes.core.steps import at_step
from tapes.devices import Array, ArrayModule
from workers.measures import Batch, SlotMetrics
from workers.models import Arrays, Gradients, OnDelta, OnMissing, ReadRows, model_for
from workers.plan import Plan
from workers.worker.seeding import seeded_globals

_EMPTY = SlotResult(0, 0.0, 0.0, {})


class Replica:
    """State: the model, the weights last bound to it, and any batch that was loaded ahead.

    `DeviceReplica` serves a GPU.
    """

    def __init__(
        self,
        plan: Plan,
        device: ArrayModule,
        read_rows: ReadRows,
        *,
        compile: bool = False,
        on_eager: Callable[[str], None] | None = None,
    ) -> None:
        job = plan.job
        self._seed, self._batches, self._device = job.seed, plan.batches, device
        self._runs_users_code = bool(job.transform or job.collate or job.train.runs_users_code)
        self._model = model_for(job, plan.working_model(), compile=compile, on_eager=on_eager)
        self._model.prepare(device, read_rows, self._prefetch)
        self._bound: Mapping[str, Array] = {}
        self._ahead: dict[tuple[int, int], tuple[np.ndarray, Batch | None]] = {}

    def bind_weights(self, weights: Mapping[str, Array]) -> None:
        if weights is not self._bound:
            self._bound = weights
            self._model.bind_weights(weights)

    def bind_late(self, read: Callable[[str], Array]) -> None:
        self._bound = {}
        self._model.bind_late(read)

    def bind_buffers(self, buffers: Mapping[str, Array]) -> None:
        if buffers:
            self._model.bind_buffers(buffers)

    def load(self, rows: np.ndarray, step: int, slot: int) -> Batch:
        if not self._runs_users_code:
            return self._batches.load(rows, step, slot)
        with seeded_globals(self._seed, "batch", step, slot), at_step(step):
            return self._batches.load(rows, step, slot)

    def load_ahead(self, step: int, slot: int) -> None:
        """A guess may be wrong, so the user's code, which may be slow or fail, is left out."""
        rows = self._batches.rows(step, slot)
        is_plain = self._device is np and not self._runs_users_code
        self._ahead = {(step, slot): (rows, None)}
        if is_plain and len(rows):
            with suppress(OSError, ValueError):  # a bad file fails the step that needs it
                self._ahead = {(step, slot): (rows, self.load(rows, step, slot))}

    def train(
        self, step: int, slot: int, into: Arrays, on_delta: OnDelta | None = None
    ) -> tuple[dict[str, Any], SlotResult]:
        """The deltas of the slot's total loss, written to `into` where they can be."""
        ahead, self._ahead = self._ahead.get((step, slot)), {}
        rows, batch = ahead or (self._batches.rows(step, slot), None)
        if not len(rows):
            return {}, _EMPTY
        batch, rng = batch or self.load(rows, step, slot), self._batches.rng(step, slot)
        with seeded_globals(self._seed, "loss", step, slot), at_step(step):
            found = self._model.gradients(batch, len(rows), rng, into, on_delta)
        count = float(found.value.count)
        total = float(found.value.total) if count else 0.0
        terms = {name: [mean.total, mean.count] for name, mean in found.terms.items() if mean.count}
        result = SlotResult(len(rows), count, total, found.statistics, terms)
        return found.deltas if count else {}, result

    def run(self, rows: np.ndarray, step: int, slot: int, *, backward: bool) -> Gradients:
        return self.run_on(self.load(rows, step, slot), len(rows), step, slot, backward=backward)

    def run_on(self, batch: Batch, rows: int, step: int, slot: int, *, backward: bool) -> Gradients:
        rng = self._batches.rng(step, slot)
        with seeded_globals(self._seed, "loss", step, slot), at_step(step):
            return self._model.gradients(batch, rows, rng, {} if backward else None)

    def validate(
        self,
        step: int,
        slot: int,
        rows: np.ndarray | None = None,
        on_missing: OnMissing = lambda _: None,
    ) -> SlotMetrics:
        slots = self._batches.validation
        rows = slots.rows(slot) if rows is None else rows
        with seeded_globals(self._seed, "validation", slot), at_step(step):
            batch = self._load_validation(rows)
            return self._model.evaluate(batch, len(rows), slots.rng(slot), on_missing)

    def _prefetch(self) -> None:
        """Called while a device is at work."""

    def _load_validation(self, rows: np.ndarray) -> Any:
        return self._batches.validation.load(rows)
