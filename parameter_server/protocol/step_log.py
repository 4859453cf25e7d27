"""What applied updates add up to: a history row per step, and the model's buffers."""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import reduce
from typing import Any

from parameter_server.protocol.config import ServerConfig, Start
from parameter_server.protocol.messages import SlotResult
from parameter_server.protocol.update import Update
from tapes.core.semigroups import ARRAYS, Named

_STATISTICS = Named(ARRAYS)


@dataclass
class _Tally:
    slots: int = 0
    rows: int = 0
    count: float = 0.0
    loss: float = 0.0
    staleness: int = 0
    compute: float = 0.0
    wait: float = 0.0
    skipped: bool = False


class StepLog:
    def __init__(self, config: ServerConfig, start: Start) -> None:
        self.step = start.step  # every step before this one is applied in full
        self.applied = -1
        self.buffers = start.buffers
        self.rows: deque[dict[str, Any]] = deque()  # those the driver has not yet heard
        self.first_loss: float | None = None  # of the first slot, from the initial weights
        self.bytes_pulled = 0
        self.bytes_pushed = [0] * config.layout.shards
        self._config = config
        self._tallies: defaultdict[int, _Tally] = defaultdict(_Tally)
        self._pushes_booked = 0
        self._order: list[list[int]] = []

    def book(self, update: Update, staleness: int, seconds: float, *, skipped: bool) -> None:
        work = update.work
        if not skipped:
            self.applied = work.step
        if work.step == work.first == update.version == 0:
            first: SlotResult = update.results[0][0]
            self.first_loss = first.loss / first.count if first.count else 0.0
        if self._config.mode.updates_per_slot:
            self._order.append([work.step + 1, work.first, staleness])
        compute = sum(update.seconds) / len(update.seconds)
        share = len(work.slots) / self._config.slots / work.steps
        for offset in range(work.steps):
            outcomes: list[SlotResult] = [update.results[slot][offset] for slot in work.slots]
            tally = self._tallies[work.step + offset]
            tally.slots += len(outcomes)
            for outcome in outcomes:
                tally.rows += outcome.rows
                tally.count += outcome.count
                tally.loss += outcome.loss
            tally.staleness = max(tally.staleness, staleness)
            tally.compute += share * compute
            tally.wait += share * (max(update.seconds) - compute)
            tally.skipped |= skipped
            sums = reduce(_STATISTICS.combine, (outcome.statistics for outcome in outcomes))
            if sums and not skipped:
                self.buffers = self._config.fold_statistics(self.buffers, sums)
        while self._tallies[self.step].slots == self._config.slots:
            self._close_step(seconds)

    def forget(self, heard: int) -> None:
        while self.rows and self.rows[0]["step"] <= heard:
            self.rows.popleft()

    def _close_step(self, seconds: float) -> None:
        tally, pushed = self._tallies.pop(self.step), sum(self.bytes_pushed)
        self.step += 1
        row: dict[str, Any] = {
            "step": self.step,
            "loss": tally.loss / tally.count if tally.count else 0.0,
            "samples": tally.rows,
            "seconds": seconds,
            "bytes_pushed": pushed - self._pushes_booked,
            "bytes_pulled": self.bytes_pulled,
            "staleness": tally.staleness,
            "compute_seconds": tally.compute,
            "wait_seconds": tally.wait,
        }
        if tally.skipped:
            row["skipped"] = True
        if self._config.mode.updates_per_slot:
            row["updates"], self._order = self._order, []
        self._pushes_booked, self.bytes_pulled = pushed, 0
        self.rows.append(row)
