"""Reports a run as it goes: history.jsonl, status.json, `on_step` and the progress bar."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeAlias

import numpy as np

from parameter_server.optim.schedules import Cuts, after_cuts
from workers.driver.backend import Backend, Lost
from workers.driver.progress import Progress, describe_slots
from workers.driver.trainer_state import TrainerState
from workers.plan import Plan
from workers.runs.directory import LIVE_STATES, NO_PROCESSES, RunDirectory
from workers.runs.events import EventLog
from workers.runs.history import Row, append_history, last_row, truncate_history
from workers.system import logger

OnStep: TypeAlias = Callable[[Row], object]
Rates: TypeAlias = Callable[[int], float | dict[str, float] | None]

STATUS_SECONDS = 1.0


@dataclass(eq=False)
class Reporter:
    """Takes the leader's history rows, in order and each once, and publishes them.

    State: the last step recorded, the run's clock, any request to stop, a row that waits for its
    validation, the state in status.json, and the recoveries.
    """

    _plan: Plan
    _backend: Backend
    _run: RunDirectory
    _rates: Rates
    _progress: Progress | None
    _on_step: OnStep | None
    _events: EventLog | None = None

    def __post_init__(self) -> None:
        self.step = 0
        self.is_interrupted = False
        self.failure: BaseException | None = None  # what `on_step` raised, held until the save
        self._stop_step: int | None = None  # the step at which `on_step` asked to stop
        self._status = "starting"
        self._origin: float | None = None
        self._resumed_at = 0.0
        self._last_announced = 0  # a step that is computed again is not announced again
        self.validation_step: int | None = None  # its row is held until `validated`
        self._held_row: Row | None = None
        self._loss: float | None = None
        self._table_rows: dict[str, int] | None = None
        self._written_at = -STATUS_SECONDS
        self._recoveries: list[dict[str, Any]] = self._run.status().get("recoveries", [])
        self._open_recoveries: list[dict[str, Any]] = []

    @property
    def seconds(self) -> float:
        """Since the first step was handed out, less any time between a stop and a resume."""
        elapsed = 0 if self._origin is None else self._backend.now() - self._origin
        return self._resumed_at + elapsed

    @property
    def stop_reason(self) -> str | None:
        """Why to save and stop. After a rollback, the step that `on_step` saw is regained first."""
        if self.is_interrupted:
            return "interrupted"
        if self._stop_step and self.step >= self._stop_step:
            return "interrupted" if self.failure else "on_step"
        return None

    def rewind(self, state: TrainerState) -> None:
        truncate_history(self._run, state.step)
        if self._events:
            self._events.rewind(state.step)
        self.step, self._held_row = state.step, None
        if self._plan.layout.dynamic:
            self._table_rows = (last_row(self._run, state.step) or {}).get("table_rows")
        if self._origin is None:
            self._resumed_at = state.seconds
        self.write_status(self._status)

    def training(self) -> None:
        if self._origin is None:
            self._origin = self._backend.now()
            if self._progress:
                self._progress.say(describe_slots(self._plan.job.batch_size, self._plan.slots))
        self.write_status("running")

    def record(self, rows: list[Row], cuts: Cuts) -> None:
        """Keep the new rows only: reports may repeat and overlap."""
        ready = []
        for row in rows:
            if row["step"] == self.step + 1:
                row = {"step": row["step"], "epoch": self._plan.batches.epoch(self.step) + 1} | row
                with after_cuts(cuts):
                    if (rates := self._rates(self.step)) is not None:
                        row["lr"] = rates
                if self._backend.is_simulated:
                    row["simulated"] = True
                self.step += 1
                self._time_recoveries(row)
                if self.step == self.validation_step:
                    self._held_row = row
                else:
                    ready.append(row)
        self._publish(ready)

    def validated(self, metrics: dict[str, float]) -> None:
        assert self._held_row
        self._publish([self._held_row | {"validation": metrics}])

    def recovering(self, lost: Lost, *, back_to: int | None) -> None:
        recovery = {
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "cause": str(lost),
            "step": self.step,
            "steps_lost": 0 if back_to is None else max(self.step - back_to, 0),
            "run_seconds": self.seconds,
            "seconds": None,
            "seconds_to_regain": None,
        }
        self._recoveries.append(recovery)
        self._open_recoveries.append(recovery)
        plan = "carrying on" if back_to is None else f"going back to step {back_to:,}"
        logger.warning("%s after step %s; %s.", lost, f"{self.step:,}", plan)
        self.write_status(self._status if back_to is None else "recovering")

    def tick(self) -> None:
        if time.monotonic() - self._written_at >= STATUS_SECONDS:
            self.write_status(self._status)

    def write_status(self, state: str, **more: Any) -> None:
        self._status, self._written_at = state, time.monotonic()
        status = {
            "state": state,
            "step": self.step,
            "steps": self._plan.steps,
            "loss": self._loss,
            "seconds": self.seconds,
            **(self._backend.processes() if state in LIVE_STATES else NO_PROCESSES),
            "recoveries": self._recoveries,
        }
        if self._table_rows:
            status["table_rows"] = self._table_rows
        self._run.write_status(status | more)

    def _time_recoveries(self, row: Row) -> None:
        for recovery in self._open_recoveries.copy():
            elapsed = row["seconds"] - recovery["run_seconds"]
            if elapsed < 0:  # committed before the failure
                recovery["step"] = row["step"]
                continue
            if recovery["seconds"] is None:
                recovery["seconds"] = elapsed
            if row["step"] >= recovery["step"]:
                recovery["seconds_to_regain"] = elapsed
                self._open_recoveries.remove(recovery)

    def _publish(self, rows: list[Row]) -> None:
        if not rows:
            return
        append_history(self._run, rows)
        if self._events:
            self._events.append(rows)
        self._loss, self._table_rows = rows[-1]["loss"], rows[-1].get("table_rows")
        if self._progress:
            self._progress.show(rows)
        for row in rows:
            if row["step"] > self._last_announced:
                self._last_announced = row["step"]
                if not self._call_on_step(row):
                    self._stop_step = self._stop_step or row["step"]

    def _call_on_step(self, row: Row) -> bool:
        """Return whether the run should continue."""
        if not self._on_step or self.failure:
            return True
        try:
            answer = self._on_step(row)
        except BaseException as error:
            is_second_signal = self.is_interrupted and not isinstance(error, Exception)
            if is_second_signal or not self._run.durable:
                raise
            self.failure = error
            return False
        return answer is not False and answer is not np.False_
