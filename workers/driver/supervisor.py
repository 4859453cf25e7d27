"""The driver's loop: train to the next pause, validate, save; and on a loss, go back."""

import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from parameter_server.protocol import errors
from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import Control, Pause, Report, Task
from parameter_server.storage.checkpoints import Checkpoint
from parameter_server.storage.resharding import BUFFERS, scatter
from tapes.devices import to_host
from workers.driver.backend import Backend, Joined, Lost
from workers.driver.checkpointer import SLOTS, Checkpointer
from workers.driver.reporter import Reporter
from workers.driver.resume import Resumption
from workers.driver.trainer_state import TrainerState, is_better, is_scheduled, standing_at
from workers.driver.watchdog import Watchdog
from workers.plan import Plan
from workers.runs.directory import RunDirectory
from workers.worker.evaluation import summarise

POLL_SECONDS = 0.25
FRUITLESS_ROLLBACKS = 5


@dataclass(frozen=True)
class Controls:
    """Callbacks, progress and checkpoint settings of a run. None of it changes a weight."""

    on_step: Callable[[dict[str, Any]], object] | None = None
    checkpoint_every: int | None = None
    slot_timeout: float | None = None
    progress: bool = False


class Supervisor:
    def __init__(
        self, plan: Plan, backend: Backend, run: RunDirectory, journal: Reporter, controls: Controls
    ) -> None:
        self._plan, self._backend, self._journal = plan, backend, journal
        self._saver = Checkpointer(plan, backend, run, controls.checkpoint_every)
        self._watchdog = Watchdog(backend, controls.slot_timeout, plan.layout.shards)
        self._window = backend.steps_ahead if controls.on_step else None
        self._standing = TrainerState()
        self._generation = self._serial = 0
        self._task = Task(0, 0)
        self._workers: list[str] = []
        self._owners: list[str] = []
        self._has_warned_of_metric = False

    def run(
        self, checkpoint: Checkpoint | None, resumption: Resumption
    ) -> tuple[TrainerState, str]:
        """Train until there is a reason to stop, which is returned. The last step is saved."""
        rollbacks: list[int] = []  # the step that each went back to
        try:
            while True:
                try:
                    self._begin(checkpoint, after_rollback=bool(rollbacks))
                    if reason := self._train():
                        return self._standing, reason
                    checkpoint = resumption.latest_checkpoint()
                except Lost as lost:
                    self._saver.settle()
                    checkpoint = resumption.latest_checkpoint()
                    rollbacks.append(step := standing_at(checkpoint).step)
                    if rollbacks.count(step) > FRUITLESS_ROLLBACKS:
                        raise self._giving_up(lost, step) from None
                    self._journal.recovering(lost, back_to=step)
        finally:
            self._saver.close()

    def _begin(self, checkpoint: Checkpoint | None, *, after_rollback: bool) -> None:
        """Start a generation: new servers' state, new buffers, and nothing old gets through."""
        plan, backend = self._plan, self._backend
        self._standing = standing_at(checkpoint)
        self._journal.rewind(self._standing)
        backend.wait_until_ready()
        self._generation += 1
        self._workers = workers = backend.workers
        self._owners = []
        if plan.has_slot_state:
            self._owners = [
                workers[slot * len(workers) // plan.slots] for slot in range(plan.slots)
            ]
        buffers = {name: to_host(array) for name, array in plan.job.model.named_buffers().items()}
        buffers |= checkpoint.read(BUFFERS) if checkpoint else {}
        backend.begin(Start(self._generation, self._standing.step, buffers, self._owners or None))
        if checkpoint:
            scatter(plan.layout, checkpoint, backend.call)
        for worker in workers:
            slots = [slot for slot, owner in enumerate(self._owners) if owner == worker]
            states = {slot: checkpoint.read(f"{SLOTS}{slot}/") for slot in slots if checkpoint}
            backend.add_worker(worker, states)
        self._saver.begin(self._standing.step, after_rollback=after_rollback)
        self._journal.training()

    def _train(self) -> str | None:
        """The reason to stop; or None, to share the slots out again among more workers."""
        plan, journal, best = self._plan, self._journal, self._plan.job.best
        while not (reason := self._standing.stop_reason(plan.steps, best)):
            validation = plan.next_validation(self._standing.step)
            planned = self._saver.next_planned(self._standing.step)
            journal.withhold(validation)
            pause = self._perform(min(planned, validation or planned))
            if pause.step > self._standing.step:
                self._standing = replace(
                    self._standing, step=pause.step, seconds=journal.seconds, metrics=None
                )
            if pause.nonfinite:
                raise self._nonfinite(pause)
            if pause.step == validation:
                metrics = self._validate()
                self._standing = replace(self._standing, metrics=metrics)
                if is_scheduled(plan, pause.step):
                    self._standing = self._standing.counted(best)
                journal.validated(metrics)
            reason = self._standing.stop_reason(plan.steps, best) or journal.stop_reason
            if reason == "on_step" and validation and not self._standing.metrics:
                # For the result alone: a resumed run must find `best` as if it had never stopped.
                self._standing = replace(self._standing, metrics=self._validate())
            is_last = bool(reason) or self._should_regroup
            is_wanted = pause.step in (planned, self._standing.best_step)
            if is_last or is_wanted or self._saver.is_due(pause.step):
                self._saver.save(self._standing, pause, self._owners, wait=is_last)
            if is_last:
                break
        return reason

    def _validate(self) -> dict[str, float]:
        pause = self._perform(self._standing.step, len(self._plan.batches.validation))
        metrics, best = summarise(map(pickle.loads, pause.results)), self._plan.job.best
        if best and not is_better(metrics, None, best) and not self._has_warned_of_metric:
            self._has_warned_of_metric = True
            value = str(metrics.get(best.metric, "missing")).replace("nan", "NaN")
            warnings.warn(
                f"Best watches {best.metric!r}, which is {value} after step {pause.step:,}. Such a "
                "validation is never the best, and uses up patience. Look for NaN in the "
                "validation data, or a division by zero in the metric.",
                stacklevel=1,
            )
        return metrics

    def _perform(self, until: int, validation_slots: int = 0) -> Pause:
        """Give the leader a task, and keep up with it until it pauses."""
        self._task = Task(self._task.number + 1, until, validation_slots)
        polled = self._backend.now()
        self._order(wants_report=False)
        while True:
            pause = None
            events = self._backend.wait(POLL_SECONDS)
            for event in events:
                if not isinstance(event, Report):
                    self._on_member(event)
                elif (ended := self._on_report(event)) and ended.task == self._task.number:
                    pause = ended
            self._journal.tick()
            self._watchdog.mind(self._task.number, self._journal.step)
            if pause:
                return pause
            if is_time := self._backend.now() - polled >= POLL_SECONDS:
                polled = self._backend.now()
            is_roster_news = not all(isinstance(event, Report) for event in events)
            if is_time or is_roster_news or (self._window and events):
                self._order(wants_report=is_time)

    def _order(self, *, wants_report: bool) -> None:
        journal = self._journal
        halt = bool(journal.stop_reason) or self._should_regroup or self._saver.is_due(journal.step)
        self._serial += 1
        self._backend.send(
            Control(
                self._serial,
                self._task,
                halt,
                self._workers,
                journal.step,
                self._window,
                journal.seconds,
                wants_report,
            )
        )

    def _on_report(self, report: Report) -> Pause | None:
        self._journal.record(report.rows)
        if report.error:
            raise errors.unpack(report.error)
        self._watchdog.review(report.overdue)
        return report.pause

    def _on_member(self, event: Joined | Lost) -> None:
        if isinstance(event, Joined):
            if event.worker not in self._workers and event.worker in self._backend.workers:
                self._backend.add_worker(event.worker, {})
                self._workers = [*self._workers, event.worker]
        elif event.address.startswith("server") or event.address in self._owners:
            raise event
        else:
            self._workers = [worker for worker in self._workers if worker != event.address]
            self._journal.recovering(event, back_to=None)

    @property
    def _should_regroup(self) -> bool:
        """Slots with state move to a new worker by way of a checkpoint."""
        return 0 < len(set(self._owners)) < min(len(self._workers), self._plan.slots)

    def _nonfinite(self, pause: Pause) -> FloatingPointError:
        if not self._plan.job.mode.updates_per_slot:  # or else some of a later step is applied
            self._saver.save(self._standing, pause, self._owners, wait=True)
        return FloatingPointError(
            f"Training stopped, with that step not applied: {pause.nonfinite}. Look for NaN in the "
            "data, lower the learning rate or clip; on_nonfinite='skip' passes over such steps."
        )

    def _giving_up(self, lost: Lost, step: int) -> RuntimeError:
        slots = [str(slot) for slot, owner in enumerate(self._owners) if owner == lost.address]
        holding = f" while it held slot {', '.join(slots)}" if slots else ""
        return RuntimeError(
            f"The run went back to step {step} {FRUITLESS_ROLLBACKS} times and got no further, "
            f"so it gives up. The last time, {lost}{holding}, after step {self._journal.step}. "
            "Something crashes that process or exhausts its memory; workers=0 may show what."
        )
