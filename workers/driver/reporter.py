"""Telling of a run as it goes: its history, its status, `on_step` and the progress bar."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import numpy as np

from workers.driver.backend import Backend, Lost
from workers.driver.progress import Progress
from workers.driver.trainer_state import TrainerState
from workers.plan import Plan
from workers.runs.directory import LIVE_STATES, RunDirectory
from workers.runs.history import Row, append_history, cut_history

STATUS_SECONDS = 1.0

logger = logging.getLogger("tapefleet")


class Reporter:
    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        run: RunDirectory,
        progress: Progress,
        on_step: Callable[[Row], object] | None,
    ) -> None:
        self.step = 0
        self.is_interrupted = False
        self.failure: BaseException | None = None  # what `on_step` raised, held until the save
        self._unwanted_from: int | None = None  # the step at which `on_step` asked to stop
        self._plan, self._backend, self._run = plan, backend, run
        self._progress, self._on_step = progress, on_step
        self._state = "starting"
        self._origin: float | None = None
        self._resumed_at = 0.0
        self._told = 0  # a step that is computed again is not announced again
        self._withheld_step: int | None = None
        self._withheld: Row | None = None
        self._loss: float | None = None
        self._written_at = -STATUS_SECONDS
        self._recoveries: list[dict[str, Any]] = run.status().get("recoveries", [])
        self._unfinished: list[tuple[dict[str, Any], float]] = []

    @property
    def seconds(self) -> float:
        """Since the first step was handed out, less any time between a stop and a resume."""
        return self._resumed_at + (
            0 if self._origin is None else self._backend.now() - self._origin
        )

    @property
    def stop_reason(self) -> str | None:
        """Why to save and stop. After a rollback, the step that `on_step` saw is regained first."""
        if self.is_interrupted:
            return "interrupted"
        if self._unwanted_from and self.step >= self._unwanted_from:
            return "interrupted" if self.failure else "on_step"
        return None

    def rewind(self, standing: TrainerState) -> None:
        cut_history(self._run, standing.step)
        self.step, self._withheld = standing.step, None
        if self._origin is None:
            self._resumed_at = standing.seconds
        self.write_status(self._state)

    def training(self) -> None:
        if self._origin is None:
            self._origin = self._backend.now()
        self.write_status("running")

    def withhold(self, step: int | None) -> None:
        """That step's row is to wait for its validation."""
        self._withheld_step = step

    def record(self, rows: list[Row]) -> None:
        """Take the rows that are news: reports may repeat and overlap."""
        ready = []
        for row in rows:
            if row["step"] == self.step + 1:
                row = {"step": row["step"], "epoch": self._plan.batches.epoch(self.step) + 1} | row
                if self._backend.is_simulated:
                    row["simulated"] = True
                self.step += 1
                self._time_recoveries(row)
                if self.step == self._withheld_step:
                    self._withheld = row
                else:
                    ready.append(row)
        self._publish(ready)

    def validated(self, metrics: dict[str, float]) -> None:
        assert self._withheld
        self._publish([self._withheld | {"validation": metrics}])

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
        self._unfinished.append((recovery, self.seconds))
        plan = "carrying on" if back_to is None else f"going back to step {back_to:,}"
        logger.warning("%s after step %s; %s.", lost, f"{self.step:,}", plan)
        self.write_status(self._state if back_to is None else "recovering")

    def tick(self) -> None:
        if time.monotonic() - self._written_at >= STATUS_SECONDS:
            self.write_status(self._state)

    def write_status(self, state: str, **more: Any) -> None:
        self._state, self._written_at = state, time.monotonic()
        is_live = state in LIVE_STATES
        self._run.write_status(
            {
                "state": state,
                "step": self.step,
                "steps": self._plan.steps,
                "loss": self._loss,
                "seconds": self.seconds,
                **(self._backend.processes() if is_live else {"workers": [], "servers": []}),
                "recoveries": self._recoveries,
                **more,
            }
        )

    def _time_recoveries(self, row: Row) -> None:
        for recovery, since in self._unfinished:
            if (elapsed := row["seconds"] - since) < 0:  # news from before the loss
                recovery["step"] = row["step"]
                continue
            if recovery["seconds"] is None:
                recovery["seconds"] = elapsed
            if row["step"] >= recovery["step"]:
                recovery["seconds_to_regain"] = elapsed
        self._unfinished = [
            each for each in self._unfinished if each[0]["seconds_to_regain"] is None
        ]

    def _publish(self, rows: list[Row]) -> None:
        if not rows:
            return
        append_history(self._run, rows)
        self._loss = rows[-1]["loss"]
        self._progress.show(rows)
        for row in rows:
            if row["step"] > self._told:
                self._told = row["step"]
                if not self._is_wanted(row):
                    self._unwanted_from = self._unwanted_from or row["step"]

    def _is_wanted(self, row: Row) -> bool:
        """Ask `on_step` whether the run is to go on."""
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
