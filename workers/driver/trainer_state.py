"""What the driver knows at a step, and a checkpoint keeps beside the arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

from parameter_server.storage.checkpoints import Checkpoint
from workers.job import Best
from workers.plan import Plan


@dataclass(frozen=True)
class TrainerState:
    """`Best` counts only scheduled validations, so a run that is made longer is the unbroken one.

    The extra validation of a run's last step is kept in `metrics`, and counts for its result alone.
    """

    step: int = 0
    seconds: float = 0.0
    metrics: dict[str, float] | None = None  # of this step's validation, if it had one
    best_step: int | None = None
    best_metrics: dict[str, float] | None = None
    misses: int = 0  # validations since the best

    def counted(self, best: Best | None) -> "TrainerState":
        """With this step's validation counted for `best`."""
        if best is None or not self.metrics:
            return self
        if is_better(self.metrics, self.best_metrics, best):
            return replace(self, best_step=self.step, best_metrics=self.metrics, misses=0)
        return replace(self, misses=self.misses + 1)

    def stop_reason(self, steps: int, best: Best | None) -> str | None:
        if self.step >= steps:
            return "finished"
        if best and best.patience and self.misses >= best.patience:
            return "early_stopping"
        return None


def standing_at(checkpoint: Checkpoint | None) -> TrainerState:
    metadata = checkpoint.metadata if checkpoint else {}
    return TrainerState(
        **{f.name: metadata[f.name] for f in fields(TrainerState) if f.name in metadata}
    )


def is_better(metrics: Mapping[str, float], than: Mapping[str, float] | None, best: Best) -> bool:
    """A NaN never is."""
    sign = 1 if best.goal == "min" else -1
    record = sign * than[best.metric] if than else math.inf
    return sign * metrics.get(best.metric, math.nan) < record


def scheduled_validations(plan: Plan, after: int, until: int) -> int:
    """How many a longer job has in those steps. Each waits for the end of its round."""
    every = plan.job.validate_every or plan.batches.steps_per_epoch
    length = plan.job.mode.steps_per_update
    first, last = after // length, until // length
    return min(last - first, last * length // every - first * length // every)


def is_scheduled(plan: Plan, step: int) -> bool:
    return scheduled_validations(plan, step - 1, step) == 1
