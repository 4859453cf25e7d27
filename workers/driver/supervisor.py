"""The driver's loop: train to the next pause, validate and save. Roll back on a failure."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real

from parameter_server.checks import require_whole_number
from parameter_server.protocol import errors
from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import Control, Pause, Report, Task
from parameter_server.storage.checkpoints import BUFFERS, Checkpoint
from parameter_server.storage.resharding import scatter
from workers.driver.backend import FETCH_SECONDS, Backend, Joined, Lost
from workers.driver.checkpointer import SLOTS, Checkpointer
from workers.driver.reporter import OnStep, Reporter
from workers.driver.resume import CheckpointSelector
from workers.driver.trainer_state import TrainerState, is_better
from workers.driver.warm_start import WarmStart
from workers.driver.watchdog import Watchdog
from workers.plan import Plan
from workers.runs.captured import plateaus_of
from workers.runs.directory import RunDirectory
from workers.runs.events import require_tensorboard
from workers.worker.evaluation import summarise
from workers.worker.metrics_format import unpack_metrics

POLL_SECONDS = 0.25
MAX_ROLLBACKS = 5  # to the same step


@dataclass(frozen=True)
class Controls:
    """Callbacks, progress and checkpoint settings of a run. None of it changes a weight."""

    on_step: OnStep | None = None
    checkpoint_every: int | None = None
    slot_timeout: float | None = None
    progress: bool = False
    tensorboard: bool = False

    def __post_init__(self) -> None:
        if self.on_step is not None and not callable(self.on_step):
            raise TypeError(f"on_step must be a function, not {self.on_step!r}")
        if self.checkpoint_every is not None:
            require_whole_number("checkpoint_every", self.checkpoint_every, least=1)
        timeout = self.slot_timeout
        if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
            raise ValueError(f"slot_timeout must be a positive number of seconds, not {timeout!r}")
        if not isinstance(self.tensorboard, bool):
            raise TypeError(f"tensorboard must be True or False, not {self.tensorboard!r}")
        if self.tensorboard:
            require_tensorboard()


class Supervisor:
    """Gives the leader its tasks, and handles the events that come back.

    State: the `TrainerState` at the last pause; the generation, which a rollback raises; the
    current task; the last control message's serial; the live workers; each stateful slot's owner;
    and the warnings given.
    """

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        run: RunDirectory,
        reporter: Reporter,
        controls: Controls,
        warm_start: WarmStart | None = None,
    ) -> None:
        self._warm_start = warm_start
        self._plan, self._backend, self._reporter = plan, backend, reporter
        on_saved = warm_start.close if warm_start else None
        self._checkpointer = Checkpointer(plan, backend, run, controls.checkpoint_every, on_saved)
        self._watchdog = Watchdog(backend, controls.slot_timeout, plan.layout.shards)
        self._window = backend.steps_ahead if controls.on_step else None
        self._state, self._plateaus = TrainerState(), plateaus_of(plan.job)
        self._generation = self._serial = 0
        self._task = Task(0, 0)
        self._workers: list[str] = []
        self._owners: list[str] = []
        self._has_warned_of_metric = False
        self._warnings: set[str] = set()

    def run(
        self, checkpoint: Checkpoint | None, selector: CheckpointSelector
    ) -> tuple[TrainerState, str]:
        """Train until there is a reason to stop, which is returned. The last step is saved."""
        rollbacks: list[int] = []  # the step that each went back to
        try:
            while True:
                try:
                    self._begin_generation(checkpoint, after_rollback=bool(rollbacks))
                    if reason := self._train():
                        return self._state, reason
                    checkpoint = selector.latest_checkpoint()
                except Lost as lost:
                    with suppress(Lost):  # the pending checkpoint may have lost its server too
                        self._checkpointer.flush()
                    checkpoint = selector.latest_checkpoint()
                    rollbacks.append(step := TrainerState.at(checkpoint).step)
                    if rollbacks.count(step) > MAX_ROLLBACKS:
                        raise self._rollback_error(lost, step) from None
                    self._reporter.recovering(lost, back_to=step)
        finally:
            self._checkpointer.close()

    def _begin_generation(self, checkpoint: Checkpoint | None, *, after_rollback: bool) -> None:
        """Reset the servers and workers to a checkpoint. Older messages are then ignored."""
        plan, backend = self._plan, self._backend
        self._state = TrainerState.at(checkpoint)
        self._reporter.rewind(self._state)
        backend.wait_until_ready()
        self._generation += 1
        self._workers = workers = backend.workers
        self._owners = []
        if plan.has_slot_state:
            self._owners = [workers[n * len(workers) // plan.slots] for n in range(plan.slots)]
        buffers = dict(plan.model.buffers())
        source = checkpoint or self._warm_start
        buffers |= source.read(BUFFERS) if source else {}
        backend.begin(Start(self._generation, self._state.step, buffers, self._owners or None))
        if checkpoint:
            scatter(plan.layout, checkpoint, backend.call)
        elif self._warm_start:
            self._warm_start.scatter(plan.layout, backend.call)
        for worker in workers:
            slots = [slot for slot, owner in enumerate(self._owners) if owner == worker]
            states = {slot: source.read(f"{SLOTS}{slot}/") for slot in slots if source}
            backend.add_worker(worker, states)
        self._checkpointer.begin(self._state.step, after_rollback=after_rollback)
        self._reporter.training()

    def _train(self) -> str | None:
        """Return the reason to stop, or None to rebalance the slots over more workers."""
        plan, reporter, best = self._plan, self._reporter, self._plan.job.best
        while not (reason := self._state.stop_reason(plan.steps, best)):
            validation = reporter.validation_step = plan.next_validation(self._state.step)
            planned = self._checkpointer.next_planned(self._state.step)
            pause = self._run_task(min(planned, validation or planned))
            if pause.step > self._state.step:
                self._state = replace(
                    self._state, step=pause.step, seconds=reporter.seconds, metrics=None
                )
            if pause.nonfinite:
                raise self._nonfinite_error(pause)
            if pause.step == validation:
                metrics = self._validate()
                self._state = replace(self._state, metrics=metrics)
                if plan.is_scheduled(pause.step):
                    self._state = self._state.update_best(best).update_plateaus(self._plateaus)
                reporter.validated(metrics)
            reason = self._state.stop_reason(plan.steps, best) or reporter.stop_reason
            if reason == "on_step" and validation and not self._state.metrics:
                # Not counted for `best`, which a resumed run must find as if it never stopped.
                self._state = replace(self._state, metrics=self._validate())
            is_last = bool(reason) or self._should_rebalance
            is_wanted = pause.step in (planned, self._state.best_step)
            if is_last or is_wanted or self._checkpointer.is_due(pause.step):
                self._checkpointer.save(self._state, pause, self._owners, wait=is_last)
            if is_last:
                break
        return reason

    def _validate(self) -> dict[str, float]:
        slots, seconds = None, FETCH_SECONDS
        while slots is None:  # a worker may be lost before it has handed over a metric's function
            pause = self._run_task(self._state.step, len(self._plan.batches.validation))
            fetch = partial(self._backend.find_pickles, seconds=seconds)
            slots, seconds = unpack_metrics(pause.results, fetch), 2 * seconds
        metrics = summarise(slots)
        for watcher in filter(None, [self._plan.job.best, *self._plateaus.values()]):
            if not is_better(metrics, None, watcher) and not self._has_warned_of_metric:
                self._has_warned_of_metric = True
                value = str(metrics.get(watcher.metric, "missing")).replace("nan", "NaN")
                warnings.warn(
                    f"{type(watcher).__name__} watches {watcher.metric!r}, which is {value} after "
                    f"step {pause.step:,}. Such a validation is never the best, and uses up "
                    "patience. Look for NaN in the validation data, or a division by zero in the "
                    "metric.",
                    stacklevel=1,
                )
        return metrics

    def _run_task(self, until: int, validation_slots: int = 0) -> Pause:
        """Give the leader a task, and handle events until it pauses."""
        cuts = self._state.cuts(self._plateaus)
        self._task = Task(self._task.number + 1, until, validation_slots, cuts)
        polled = self._backend.now()
        self._send_control(wants_report=False)
        while True:
            pause = None
            events = self._backend.wait(POLL_SECONDS)
            for event in events:
                if not isinstance(event, Report):
                    self._on_membership(event)
                    continue
                self._reporter.record(event.rows, cuts)
                self._warn_once(event.warnings)
                if event.error:
                    raise errors.unpack(event.error, self._backend.find_pickles)
                self._watchdog.check_overdue(event.overdue)
                if event.pause and event.pause.task == self._task.number:
                    pause = event.pause
            self._reporter.tick()
            self._watchdog.check_progress(self._task.number, self._reporter.step)
            if pause:
                return pause
            if is_time := self._backend.now() - polled >= POLL_SECONDS:
                polled = self._backend.now()
            has_membership_changed = not all(isinstance(event, Report) for event in events)
            if is_time or has_membership_changed or (self._window and events):
                self._send_control(wants_report=is_time)

    def _warn_once(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self._warnings:
                self._warnings.add(message)
                warnings.warn(message, stacklevel=1)

    def _send_control(self, *, wants_report: bool) -> None:
        step, seconds = self._reporter.step, self._reporter.seconds
        is_stopping = bool(self._reporter.stop_reason) or self._should_rebalance
        halt = is_stopping or self._checkpointer.is_due(step)
        self._serial += 1
        control = Control(
            self._serial, self._task, halt, self._workers, step, self._window, seconds, wants_report
        )
        self._backend.send(control._replace(relays=self._backend.relays))

    def _on_membership(self, event: Joined | Lost) -> None:
        if isinstance(event, Joined):
            if event.worker not in self._workers and event.worker in self._backend.workers:
                self._backend.add_worker(event.worker, {})
                self._workers = [*self._workers, event.worker]
        elif event.address.startswith("server") or event.address in self._owners:
            raise event
        else:
            self._workers = [worker for worker in self._workers if worker != event.address]
            self._reporter.recovering(event, back_to=None)

    @property
    def _should_rebalance(self) -> bool:
        """Slots with state move to a new worker through a checkpoint."""
        return 0 < len(set(self._owners)) < min(len(self._workers), self._plan.slots)

    def _nonfinite_error(self, pause: Pause) -> FloatingPointError:
        if not self._plan.job.mode.updates_per_slot:  # otherwise part of a later step is applied
            self._checkpointer.save(self._state, pause, self._owners, wait=True)
        return FloatingPointError(
            f"Training stopped, with that step not applied: {pause.nonfinite}. Look for NaN in the "
            "data, lower the learning rate or clip; on_nonfinite='skip' passes over such steps."
        )

    def _rollback_error(self, lost: Lost, step: int) -> RuntimeError:
        slots = [str(slot) for slot, owner in enumerate(self._owners) if owner == lost.address]
        held = f" while it held slot {', '.join(slots)}" if slots else ""
        return RuntimeError(
            f"The run went back to step {step} {MAX_ROLLBACKS} times and got no further, "
            f"so it gives up. The last time, {lost}{held}, after step {self._reporter.step}. "
            "Something crashes that process or exhausts its memory; workers=0 may show what."
        )
