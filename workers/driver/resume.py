"""Chooses the checkpoint for a resume or a rollback, even if files are missing or damaged."""

from contextlib import suppress
from dataclasses import dataclass, field

from parameter_server.storage.checkpoints import Checkpoint, DamagedCheckpointError
from workers.driver.result_writer import ResultWriter
from workers.driver.trainer_state import TrainerState
from workers.plan import Plan
from workers.runs.directory import RunDirectory
from workers.system import logger


@dataclass
class _Scan:
    """What a pass over the checkpoints, newest first, has found."""

    newest: Checkpoint | None = None  # the newest that is intact
    usable: Checkpoint | None = None  # the newest whose best weights are stored too
    damaged: dict[int, str] = field(default_factory=dict)  # the cause for each later step


class CheckpointSelector:
    def __init__(self, run: RunDirectory, plan: Plan, writer: ResultWriter) -> None:
        self._run, self._plan, self._writer = run, plan, writer
        self._round_steps = plan.job.mode.steps_per_update

    def start(self) -> tuple[TrainerState, Checkpoint | None]:
        """A run that has nothing left to train needs only its result, and no checkpoint."""
        plan, writer, scan = self._plan, self._writer, self._scan()
        ended = writer.record.get("steps", 0)
        is_past = TrainerState.at(scan.usable).step < ended >= TrainerState.at(scan.newest).step
        if is_past and writer.is_intact:
            self._require_within_job(ended)
            if (state := writer.final_state()).stop_reason(plan.steps, plan.job.best):
                for cause in dict.fromkeys(scan.damaged.values()):
                    logger.warning("%s, but the run's weights are whole.", cause)
                return state, None
        checkpoint = self._choose(scan)
        if (step := TrainerState.at(checkpoint).step) < max(ended - self._round_steps + 1, 0):
            logger.warning(
                "%s had reached step %s, but goes on from step %s, for want of a later checkpoint.",
                *(self._run.path, f"{ended:,}", f"{step:,}"),
            )
        elif not checkpoint and not ended and self._run.history_path.exists():
            logger.warning("%s has no checkpoint, so it starts again from step 0.", self._run.path)
        return TrainerState.at(checkpoint), checkpoint

    def latest_checkpoint(self) -> Checkpoint | None:
        """The newest intact checkpoint that the plan can continue from."""
        return self._choose(self._scan())

    def _scan(self) -> _Scan:
        """Only reads, so that a refused resume changes no file."""
        store, scan = self._run.checkpoints, _Scan()
        for step in store.steps():
            try:
                if self._plan.boundary(step) != step:
                    self._require_within_job(Checkpoint(store.path(step)).step)
                    continue  # a last, short round, which a longer job never takes
                checkpoint = store.verified(step)
                self._uncount_last_validation(checkpoint)
                scan.newest = scan.newest or checkpoint
                self._require_best(checkpoint)
            except DamagedCheckpointError as error:
                scan.damaged[step] = str(error)
            else:
                scan.usable = checkpoint
                break
        return scan

    def _require_within_job(self, step: int) -> None:
        if step > self._plan.steps:
            raise ValueError(
                f"{self._run.path} has reached step {step:,}, but the job ends at step "
                f"{self._plan.steps:,}. Give it more steps or epochs, or use a new run directory."
            )

    def _require_best(self, checkpoint: Checkpoint) -> None:
        if (best := TrainerState.at(checkpoint).best_step) and best != checkpoint.step:
            try:
                self._run.checkpoints.verified(best)
            except DamagedCheckpointError as error:
                if not self._writer.holds(best):
                    raise
                logger.warning("%s, but the best weights are in %s.", error, self._run.weights_path)

    def _choose(self, scan: _Scan) -> Checkpoint | None:
        run, writer = self._run, self._writer
        if checkpoint := scan.usable:
            for step, cause in scan.damaged.items():
                logger.warning(
                    "%s; going back to the checkpoint of step %d.", cause, checkpoint.step
                )
                run.checkpoints.set_aside(step, "damaged")
            return checkpoint
        if checkpoint := scan.newest:
            cause = scan.damaged[checkpoint.step]
            logger.warning("%s, so the best weights so far are lost.", cause)
            kept = writer.final_state() if writer.is_intact else TrainerState()
            best = {"best_step": kept.best_step, "best_metrics": kept.best_metrics, "misses": 0}
            checkpoint.metadata |= best
            return checkpoint
        # Less than a round is trained again by any longer job.
        is_trained = writer.record.get("steps", self._round_steps) >= self._round_steps
        if scan.damaged or (is_trained and run.weights_path.exists()):
            causes = dict.fromkeys(scan.damaged.values()) or [f"none is in {run.path}"]
            raise DamagedCheckpointError(
                f"No whole checkpoint is left to go on from: {'; '.join(causes)}. Nothing was "
                "changed. Restore one, or use a new run directory: from step 0, or with warm_start "
                "from the weights that this one has."
            )
        return None

    def _uncount_last_validation(self, checkpoint: Checkpoint) -> None:
        """The first release, which wrote no `is_finite`, counted a last step's extra validation."""
        plan, store, step = self._plan, self._run.checkpoints, checkpoint.step
        record = self._writer.record
        was_last = (record.get("steps"), record.get("stop_reason")) == (step, "finished")
        was_extra = was_last and plan.job.best and not plan.is_scheduled(step)
        if "is_finite" in checkpoint.metadata or not was_extra:
            return
        if checkpoint.metadata["best_step"] != step:
            checkpoint.metadata["misses"] -= 1
            return
        with suppress(DamagedCheckpointError):
            earlier = TrainerState()
            if plan.scheduled_validations(0, step):  # each best was saved, so this one knows it
                before = next((each for each in store.steps() if each < step), 0)
                earlier = TrainerState.at(Checkpoint(store.path(before)))
            checkpoint.metadata |= {
                "best_step": earlier.best_step,
                "best_metrics": earlier.best_metrics,
                "misses": earlier.misses + plan.scheduled_validations(earlier.step, step),
            }
