"""The driver's state at a step, which a checkpoint stores as its metadata."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from parameter_server.optim import ReduceOnPlateau
from parameter_server.storage.checkpoints import Checkpoint
from workers.job import Best

_FRESH: dict[str, Any] = {"best": None, "misses": 0, "cuts": 0}


@dataclass(frozen=True)
class TrainerState:
    """Only scheduled validations count, so an extended run equals an uninterrupted one.

    The extra validation of a run's last step is kept in `metrics`, and counts for its result alone.
    """

    step: int = 0
    seconds: float = 0.0
    metrics: dict[str, float] | None = None  # of this step's validation, if it had one
    best_step: int | None = None
    best_metrics: dict[str, float] | None = None
    misses: int = 0  # validations since the best
    plateaus: dict[str, dict[str, Any]] = field(default_factory=dict)  # by key, each like `_FRESH`

    @classmethod
    def at(cls, checkpoint: Checkpoint | None) -> Self:
        """The state that a checkpoint stores, or that of step 0."""
        metadata = checkpoint.metadata if checkpoint else {}
        return cls(**{f.name: metadata[f.name] for f in fields(cls) if f.name in metadata})

    def update_best(self, best: Best | None) -> Self:
        """A copy in which this step's validation is the new best, or one more miss."""
        if best is None or not self.metrics:
            return self
        if is_better(self.metrics, self.best_metrics, best):
            return replace(self, best_step=self.step, best_metrics=self.metrics, misses=0)
        return replace(self, misses=self.misses + 1)

    def update_plateaus(self, schedules: Mapping[str, ReduceOnPlateau]) -> Self:
        """A copy in which these schedules have seen this step's validation."""
        metrics, plateaus = self.metrics or {}, {}
        for key, schedule in schedules.items():
            was = self.plateaus.get(key, _FRESH)
            if is_better(metrics, was["best"], schedule):
                plateaus[key] = was | {"best": metrics, "misses": 0}
            elif was["misses"] < schedule.patience:
                plateaus[key] = was | {"misses": was["misses"] + 1}
            else:
                plateaus[key] = was | {"misses": 0, "cuts": was["cuts"] + 1}
        return replace(self, plateaus=plateaus)

    def cuts(self, keys: Iterable[str]) -> dict[str, int]:
        return {key: self.plateaus.get(key, _FRESH)["cuts"] for key in keys}

    def stop_reason(self, steps: int, best: Best | None) -> str | None:
        if self.step >= steps:
            return "finished"
        if best and best.patience and self.misses >= best.patience:
            return "early_stopping"
        return None


def is_better(
    metrics: Mapping[str, float], than: Mapping[str, float] | None, best: Best | ReduceOnPlateau
) -> bool:
    """A NaN or a missing metric is never better."""
    sign = 1 if best.goal == "min" else -1
    record = sign * than[best.metric] if than else math.inf
    return sign * metrics.get(best.metric, math.nan) < record
