"""Where a run goes on from, after a resume or a rollback, whatever became of its files."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field

from parameter_server.storage.checkpoints import Checkpoint, DamagedCheckpointError
from workers.driver.result_writer import ResultWriter
from workers.driver.trainer_state import (
    TrainerState,
    is_scheduled,
    scheduled_validations,
    standing_at,
)
from workers.plan import Plan
from workers.runs.directory import RunDirectory

logger = logging.getLogger("tapefleet")


@dataclass
class _Survey:
    newest: Checkpoint | None = None  # that is whole itself
    usable: Checkpoint | None = None  # the newest whose best weights are stored too
    damaged: dict[int, str] = field(default_factory=dict)  # the causes, for the steps after it


class Resumption:
    def __init__(self, run: RunDirectory, plan: Plan, outcome: ResultWriter) -> None:
        self._run, self._plan, self._outcome = run, plan, outcome

    def start(self) -> tuple[TrainerState, Checkpoint | None]:
        """A run that has nothing left to train needs only its result, and no checkpoint."""
        plan, outcome, survey = self._plan, self._outcome, self._survey()
        ended = outcome.record.get("steps", 0)
        is_past = standing_at(survey.usable).step < ended >= standing_at(survey.newest).step
        if is_past and outcome.is_intact:
            self._require_reach(ended)
            if (standing := outcome.standing()).stop_reason(plan.steps, plan.job.best):
                for cause in dict.fromkeys(survey.damaged.values()):
                    logger.warning("%s, but the run's weights are whole.", cause)
                return standing, None
        checkpoint = self._choose(survey)
        if (step := standing_at(checkpoint).step) < max(ended - self._round + 1, 0):
            logger.warning(
                "%s had reached step %s, but goes on from step %s, for want of a later checkpoint.",
                *(self._run.path, f"{ended:,}", f"{step:,}"),
            )
        elif not checkpoint and not ended and self._run.history_path.exists():
            logger.warning("%s has no checkpoint, so it starts again from step 0.", self._run.path)
        return standing_at(checkpoint), checkpoint

    def latest_checkpoint(self) -> Checkpoint | None:
        """The newest whole checkpoint that the plan can go on from."""
        return self._choose(self._survey())

    @property
    def _round(self) -> int:
        return self._plan.job.mode.steps_per_update

    def _survey(self) -> _Survey:
        """It changes no file, so that a refusal changes none."""
        store, survey = self._run.checkpoints, _Survey()
        for step in store.steps():
            try:
                if self._plan.boundary(step) != step:
                    self._require_reach(Checkpoint(store.path(step)).step)
                    continue  # a last, short round, which a longer job never takes
                checkpoint = store.verified(step)
                self._uncount_last_validation(checkpoint)
                survey.newest = survey.newest or checkpoint
                self._require_best(checkpoint)
            except DamagedCheckpointError as error:
                survey.damaged[step] = str(error)
            else:
                survey.usable = checkpoint
                break
        return survey

    def _require_reach(self, step: int) -> None:
        if step > self._plan.steps:
            raise ValueError(
                f"{self._run.path} has reached step {step:,}, but the job ends at step "
                f"{self._plan.steps:,}. Give it more steps or epochs, or use a new run directory."
            )

    def _require_best(self, checkpoint: Checkpoint) -> None:
        if (best := standing_at(checkpoint).best_step) and best != checkpoint.step:
            try:
                self._run.checkpoints.verified(best)
            except DamagedCheckpointError as error:
                if not self._outcome.holds(best):
                    raise
                logger.warning("%s, but the best weights are in %s.", error, self._run.weights_path)

    def _choose(self, survey: _Survey) -> Checkpoint | None:
        run, outcome = self._run, self._outcome
        if checkpoint := survey.usable:
            for step, cause in survey.damaged.items():
                logger.warning(
                    "%s; going back to the checkpoint of step %d.", cause, checkpoint.step
                )
                run.checkpoints.set_aside(step, "damaged")
            return checkpoint
        if checkpoint := survey.newest:
            cause = survey.damaged[checkpoint.step]
            logger.warning("%s, so the best weights so far are lost.", cause)
            kept = outcome.standing() if outcome.is_intact else TrainerState()
            best = {"best_step": kept.best_step, "best_metrics": kept.best_metrics, "misses": 0}
            checkpoint.metadata |= best
            return checkpoint
        # Less than a round is trained again by any longer job.
        is_trained = outcome.record.get("steps", self._round) >= self._round
        if survey.damaged or (is_trained and run.weights_path.exists()):
            causes = dict.fromkeys(survey.damaged.values()) or [f"none is in {run.path}"]
            raise DamagedCheckpointError(
                f"No whole checkpoint is left to go on from: {'; '.join(causes)}. Nothing was "
                "changed. Restore one, or start from step 0 in a new run directory."
            )
        return None

    def _uncount_last_validation(self, checkpoint: Checkpoint) -> None:
        """The first release, which wrote no `is_finite`, counted a last step's extra validation."""
        plan, store, step = self._plan, self._run.checkpoints, checkpoint.step
        record = self._outcome.record
        was_last = (record.get("steps"), record.get("stop_reason")) == (step, "finished")
        if "is_finite" in checkpoint.metadata or not (was_last and plan.job.best):
            return
        if is_scheduled(plan, step):
            return
        if checkpoint.metadata["best_step"] != step:
            checkpoint.metadata["misses"] -= 1
            return
        with suppress(DamagedCheckpointError):
            earlier = TrainerState()
            if scheduled_validations(plan, 0, step):  # each best was saved, so this one knows it
                before = next((each for each in store.steps() if each < step), 0)
                earlier = standing_at(Checkpoint(store.path(before)))
            checkpoint.metadata |= {
                "best_step": earlier.best_step,
                "best_metrics": earlier.best_metrics,
                "misses": earlier.misses + scheduled_validations(plan, earlier.step, step),
            }
