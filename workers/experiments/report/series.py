"""The numbers behind a report's figures."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from workers.experiments.report.groups import Group, RunRecord
from workers.runs.history import Row

_MOST_POINTS = 120


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray  # over seeds, as are the next two
    least: np.ndarray
    most: np.ndarray


def curve(group: Group, metric: str | None, against: str) -> Curve:
    """A validation metric, or for None the training loss, against a running total."""
    costs = _by_seed(group, lambda run: _costs(run.history, against))
    x = np.cumsum(costs.mean(axis=0).filled(0))
    values = _by_seed(group, lambda run: (_value(row, metric) for row in run.history))
    steps = np.flatnonzero(values.count(axis=0))
    # A long curve is drawn from the means of bins, which also smooths the training loss.
    bins = np.array_split(steps, min(len(steps), _MOST_POINTS)) if len(steps) else []
    points = [(x[each].mean(), values[:, each].mean(axis=1)) for each in bins]
    table = [(at, seeds.mean(), seeds.min(), seeds.max()) for at, seeds in points]
    return Curve(*np.array(table, float).reshape(-1, 4).T)


def _costs(history: list[Row], against: str) -> Iterable[float]:
    values = [row[against] for row in history]
    return np.diff(values, prepend=0).tolist() if against == "seconds" else values


def _value(row: Row, metric: str | None) -> float:
    return float(row["loss"] if metric is None else row.get("validation", {}).get(metric, np.nan))


def _by_seed(group: Group, values: Callable[[RunRecord], Iterable[float]]) -> np.ma.MaskedArray:
    """A row for each run and a column for each step, masked where there is no finite value."""
    table = np.full((len(group.runs), max(run.steps for run in group.runs)), np.nan)
    for row, run in zip(table, group.runs, strict=True):
        row[run.step_indices] = list(values(run))
    return np.ma.MaskedArray(table, ~np.isfinite(table))


def metric_names(runs: Iterable[RunRecord]) -> list[str]:
    rows = (row for run in runs for row in run.history)
    return list(dict.fromkeys(name for row in rows for name in row.get("validation", ())))


def staleness_counts(group: Group) -> Counter[int]:
    counts: Counter[int] = Counter()
    for row in (row for run in group.runs for row in run.history):
        counts.update([each[2] for each in row["updates"]] if "updates" in row else [0])
    return counts


def step_seconds(group: Group) -> tuple[float, float, float]:
    """A mean step, as one worker sees it: computing, waiting for the slowest, and the rest."""
    steps, elapsed, computing, waiting = 0, 0.0, 0.0, 0.0
    for run in (run for run in group.runs if run.history):
        # An asynchronous row has the time of one slot, of which a worker may take more or fewer.
        slots_each = run.settings["job"]["micro_batches"] / max(run.workers, 1)
        share = slots_each if "updates" in run.history[0] else 1
        steps += len(run.history)
        elapsed += run.history[-1]["seconds"]
        computing += share * sum(row["compute_seconds"] for row in run.history)
        waiting += sum(row["wait_seconds"] for row in run.history)
    steps = max(steps, 1)
    return computing / steps, waiting / steps, max(elapsed - computing - waiting, 0) / steps
