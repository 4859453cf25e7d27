"""A worker's copy of the model, and the two things it does with a slot."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from parameter_server.protocol.messages import SlotResult
from tapes import Mean
from tapes.autodiff.passes import Pass, differentiate
from tapes.core.tables import Table
from tapes.devices import Array, ArrayModule, start_fetch, to_device
from tapes.nn.buffers import name_statistics
from workers.driver.plan import Plan
from workers.worker.buffers import DeltaBuffer
from workers.worker.evaluation import Measures, measure
from workers.worker.prefetch import DeviceFeed, Feed
from workers.worker.seeding import seeded_globals
from workers.worker.transfers import upload_together

_EMPTY = SlotResult(0, 0.0, 0.0, {})


class Replica:
    def __init__(
        self, plan: Plan, device: ArrayModule, pull_rows: Callable[[str, np.ndarray], Array]
    ) -> None:
        self._job, self._batches, self._device = plan.job, plan.batches, device
        self._feed = Feed(plan) if device is np else DeviceFeed(plan, device)
        self.model = plan.working_model().train()
        self.weights = self.model.named_weights()
        self._names = {weight: name for name, weight in self.weights.items()}
        self._bound: Mapping[str, Array] = {}
        for name, weight in self.weights.items():
            if not weight.is_trainable:
                weight.data = to_device(weight.data, device)
            elif isinstance(weight, Table):
                weight.source = partial(pull_rows, name)

    def bind_weights(self, weights: Mapping[str, Array]) -> None:
        if weights is not self._bound:
            self._bound = weights
            for name, array in weights.items():
                self.weights[name].data = array

    def bind_buffers(self, buffers: Mapping[str, Array]) -> None:
        if buffers:
            device = self._device
            self.model.bind_buffers(buffers if device is np else upload_together(buffers, device))

    def train(self, step: int, slot: int, buffer: DeltaBuffer) -> tuple[dict[str, Any], SlotResult]:
        """The deltas of the slot's total loss, written into `buffer` where they can be."""
        rows = self._batches.rows(step, slot)
        if not len(rows):
            return {}, _EMPTY
        if self._device is np:
            found = self.run(rows, step, slot, into=buffer.into)
            count, total, *sums = found.value.count, found.value.total, *found.statistics.values()
        else:
            found, (count, total, *sums) = self._run_on_device(rows, step, slot, buffer)
        statistics = name_statistics(self.model, dict(zip(found.statistics, sums, strict=True)))
        outcome = SlotResult(len(rows), float(count), float(total) if count else 0.0, statistics)
        if strangers := found.deltas.keys() - self._names.keys():
            raise ValueError(
                f"The loss uses a weight of shape {strangers.pop().shape} that is not part of the "
                "model it was given, so it would never be trained. Reach weights through loss's "
                "`model` argument, and make each an attribute of the model."
            )
        deltas = {self._names[weight]: delta for weight, delta in found.deltas.items()}
        return deltas if count else {}, outcome

    def _run_on_device(
        self, rows: np.ndarray, step: int, slot: int, buffer: DeltaBuffer
    ) -> tuple[Pass, list[Any]]:
        """Waits for the forward pass alone, so the host's work goes on beside the backward pass."""
        downloads = []

        def download(loss: Mean, statistics: Mapping[Any, Array]) -> None:
            downloads.append(start_fetch([loss.count, loss.total, *statistics.values()]))

        found = self.run(rows, step, slot, into=buffer.into, after_forward=download)
        self._feed.look_ahead()
        return found, downloads[0]()

    def load(self, rows: np.ndarray, step: int, slot: int) -> Mapping[str, Any]:
        return self._feed.training(rows, step, slot)

    def run(self, rows: np.ndarray, step: int, slot: int, **options: Any) -> Pass:
        return self.run_on(self.load(rows, step, slot), len(rows), step, slot, **options)

    def run_on(
        self, batch: Mapping[str, Any], rows: int, step: int, slot: int, **options: Any
    ) -> Pass:
        loss = partial(self._job.loss, self.model, batch)
        with seeded_globals(self._job.seed, "loss", step, slot):
            return differentiate(loss, rng=self._batches.rng(step, slot), rows=rows, **options)

    def validate(self, slot: int, rows: np.ndarray | None = None, **options: Any) -> Measures:
        slots = self._batches.validation
        rows = slots.rows(slot) if rows is None else rows
        self.model.eval()
        try:
            with seeded_globals(self._job.seed, "validation", slot):
                batch = self._feed.validation(rows)
                return measure(self._job, self.model, batch, len(rows), slots.rng(slot), **options)
        finally:
            self.model.train()
