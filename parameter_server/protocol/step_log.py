"""What applied updates add up to: a history row per step, and the model's buffers."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from parameter_server.protocol.config import ServerConfig, Start
from parameter_server.protocol.messages import SlotResult
from parameter_server.protocol.update import Update
from tapes.core.semigroups import ARRAYS, MEANS, Mean, Named
from tapes.devices import Array

_STATISTICS, _TERMS = Named(ARRAYS), Named(MEANS)


@dataclass
class _StepTotals:
    """Sums over the applied slots of one step."""

    slots: int = 0
    rows: int = 0
    count: float = 0.0
    loss: float = 0.0
    terms: dict[str, Mean] = field(default_factory=dict)
    grad_norm: float = 0.0  # the mean over the step's updates
    staleness: int = 0
    compute: float = 0.0
    wait: float = 0.0
    skipped: bool = False


class StepLog:
    """State: the step, the buffers, the open steps' totals, unacknowledged rows, and counters."""

    def __init__(self, config: ServerConfig, start: Start) -> None:
        self.step = start.step  # every step before this one is applied in full
        self.applied = -1
        self.buffers = start.buffers
        self.rows: deque[dict[str, Any]] = deque()  # those that the driver has not acknowledged
        self.first_loss: float | None = None  # of the first slot, from the initial weights
        self.bytes_pulled = 0
        self.bytes_pushed = [0] * config.layout.shards
        self._config = config
        self._totals: defaultdict[int, _StepTotals] = defaultdict(_StepTotals)
        self._pushes_recorded = 0
        self._table_rows: Counter[str] = Counter()
        self._order: list[list[int]] = []

    def record(self, update: Update, staleness: int, seconds: float, *, skipped: bool) -> None:
        work = update.work
        if not skipped:
            self.applied = work.step
        if work.step == work.first == update.version == 0:
            first: SlotResult = update.results[0][0]
            self.first_loss = first.loss / first.count if first.count else 0.0
        if self._config.mode.updates_per_slot:
            self._order.append([work.step + 1, work.first, staleness])
        self._table_rows.clear()
        for sizes in update.table_rows.values():
            for name, (before, after) in sizes.items():
                self._table_rows[name.removesuffix(".weight")] += before if skipped else after
        compute = sum(update.seconds) / len(update.seconds)
        slots = work.slots
        share = len(slots) / self._config.slots / work.steps
        for offset in range(work.steps):
            totals = self._totals[work.step + offset]
            totals.slots += len(slots)
            sums: Mapping[str, Array] = {}
            for slot in slots:
                result: SlotResult = update.results[slot][offset]
                totals.rows += result.rows
                totals.count += result.count
                totals.loss += result.loss
                if result.terms:
                    terms = {name: Mean(*parts) for name, parts in result.terms.items()}
                    totals.terms = _TERMS.combine(totals.terms, terms)
                if result.statistics:
                    sums = _STATISTICS.combine(sums, result.statistics)
            totals.grad_norm += math.nan if skipped else share * work.steps * update.grad_norm
            totals.staleness = max(totals.staleness, staleness)
            totals.compute += share * compute
            totals.wait += share * (max(update.seconds) - compute)
            totals.skipped |= skipped
            if sums and not skipped:
                self.buffers = self._config.fold_statistics(self.buffers, dict(sums))
        while self._totals[self.step].slots == self._config.slots:
            self._close_step(seconds)

    def acknowledge(self, acked: int) -> None:
        while self.rows and self.rows[0]["step"] <= acked:
            self.rows.popleft()

    def _close_step(self, seconds: float) -> None:
        totals, pushed = self._totals.pop(self.step), sum(self.bytes_pushed)
        self.step += 1
        row: dict[str, Any] = {
            "step": self.step,
            "loss": totals.loss / totals.count if totals.count else 0.0,
            # Its last digits follow the order of a sum, and so the shards.
            "grad_norm": float(f"{totals.grad_norm:.6g}"),
            "samples": totals.rows,
            "seconds": seconds,
            "bytes_pushed": pushed - self._pushes_recorded,
            "bytes_pulled": self.bytes_pulled,
            "staleness": totals.staleness,
            "compute_seconds": totals.compute,
            "wait_seconds": totals.wait,
        }
        if totals.terms:
            row["terms"] = {name: float(mean) for name, mean in totals.terms.items()}
        if self._table_rows:
            row["table_rows"] = dict(self._table_rows)
        if totals.skipped:
            row["skipped"] = True
        if self._config.mode.updates_per_slot:
            row["updates"], self._order = self._order, []
        self._pushes_recorded, self.bytes_pulled = pushed, 0
        self.rows.append(row)
