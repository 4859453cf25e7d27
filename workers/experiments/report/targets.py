"""A value of a metric to reach, and what reaching it cost a run."""

import decimal
import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from workers.experiments.report.groups import Group, RunRecord, names_under
from workers.job import usual_goal

_TRAINING = "train_loss"  # as in a sweep's table
_SMOOTHED_STEPS = 10


class Target(NamedTuple):
    metric: str  # of validation, or `train_loss`
    goal: str  # min or max
    value: float

    def __str__(self) -> str:
        name = f"validation {self.metric}"
        if self.metric == _TRAINING:
            name = f"training loss (the mean of {_SMOOTHED_STEPS} steps)"
        return f"{name} {'≥' if self.goal == 'max' else '≤'} {self.value:g}"

    def cost(self, run: RunRecord, cost: str) -> float:
        """One of `COSTS` up to the step that first reached the target, or NaN if none did."""
        values = _values(run, self.metric)
        steps = np.flatnonzero(values >= self.value if self.goal == "max" else values <= self.value)
        return float(np.nansum(run.series[cost][: steps[0] + 1])) if len(steps) else math.nan


def parse_target(text: str, groups: list[Group]) -> Target:
    """`NAME>=VALUE` or `NAME<=VALUE`. A plain `=` will do if the metric's goal is known."""
    left, _, right = text.rpartition("=")
    name, value = left.rstrip("<>").strip(), math.nan
    with suppress(ValueError):
        value = float(right)
    if not (name and math.isfinite(value)):
        raise ValueError(f"--target takes a metric and a number, as in accuracy=0.9, not {text!r}.")
    if name not in (known := [*names_under("validation/", groups), _TRAINING]):
        raise ValueError(f"--target names {name!r}, but the runs have {', '.join(known)}.")
    if not (goal := {">": "max", "<": "min"}.get(left[-1]) or _goal(name, groups)):
        raise ValueError(
            f"Say which way {name!r} is better: --target '{name}>={right}' or '{name}<={right}'."
        )
    return Target(name, goal, value)


def default_target(groups: list[Group]) -> Target | None:
    """The best value that every run reached, of the metric that likeliest matters."""
    metrics = sorted(names_under("validation/", groups), key=lambda name: name == "loss")
    for name in *_watched(groups), *metrics, _TRAINING:
        if not (goal := _goal(name, groups)):
            continue
        by_run = (_values(run, name) for group in groups for run in group.runs)
        if finite := [each[np.isfinite(each)] for each in by_run if np.isfinite(each).any()]:
            worst = min(map(np.max, finite)) if goal == "max" else max(map(np.min, finite))
            easier = decimal.ROUND_FLOOR if goal == "max" else decimal.ROUND_CEILING
            return Target(name, goal, float(decimal.Context(3, easier).create_decimal(str(worst))))
    return None


def _watched(groups: list[Group]) -> dict[str, str]:
    """The goal of each metric that a job's `Best` watches."""
    texts = filter(None, (group.runs[0].settings["job"].get("best") for group in groups))
    return {metric: goal for goal, metric in (text.split(" ", 1) for text in texts)}


def _goal(metric: str, groups: list[Group]) -> str | None:
    return _watched(groups).get(metric) or usual_goal(metric)


def _values(run: RunRecord, metric: str) -> np.ndarray:
    if metric != _TRAINING or not run.history:
        return run.series.get(f"validation/{metric}", np.empty(0))
    window = min(_SMOOTHED_STEPS, run.steps)
    means = np.convolve(run.series["train/loss"], np.ones(window), "valid") / window
    return np.concatenate([np.full(window - 1, np.nan), means])
