"""Reads runs, groups those that differ only in their seed, and computes what a report shows."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workers.runs.directory import RunDirectory, runs_in
from workers.runs.history import Row, read_history
from workers.system.urls import Location, filesystem, locate

_SHOWN = "mode", "compression", "optimizer", "batch_size", "micro_batches"
_MOST_POINTS = 120


@dataclass(frozen=True, eq=False)
class RunRecord:
    name: str
    settings: dict[str, Any]
    status: dict[str, Any]
    history: list[Row]

    @property
    def step_indices(self) -> list[int]:
        """Each row's step, from 0. A damaged history has gaps."""
        return [row["step"] - 1 for row in self.history]

    @property
    def steps(self) -> int:
        return int(max(self.status["step"], max(self.step_indices, default=-1) + 1))

    def costs(self, against: str) -> Iterable[float]:
        values = [row[against] for row in self.history]
        return np.diff(values, prepend=0).tolist() if against == "seconds" else values

    def values(self, metric: str | None) -> Iterable[float]:
        if metric is None:
            return (row["loss"] for row in self.history)
        return (row.get("validation", {}).get(metric, np.nan) for row in self.history)

    @property
    def is_simulated(self) -> bool:
        return "simulated" in self.settings

    @property
    def workers(self) -> int:
        """The most that were asked for."""
        if self.is_simulated:
            return int(self.settings["simulated"]["workers"])
        return int(self.settings.get("placement", {}).get("most", 0))

    @property
    def overrides(self) -> dict[str, str]:
        """The settings given by `--set` or by a sweep's grid."""
        source = self.settings.get("source", {})
        return {**source.get("settings", {}), **self.settings.get("trial", {})}

    @property
    def variant(self) -> dict[str, str]:
        return {name: text for name, text in self.overrides.items() if name != "seed"}

    @property
    def summary(self) -> dict[str, str]:
        cluster = self.settings.get("simulated") or self.settings.get("placement", {})
        summary = {name: self.settings["job"][name] for name in _SHOWN}
        summary |= {"steps": self.settings["steps"], "workers": self.workers}
        summary |= {k: v for k, v in cluster.items() if k not in ("seed", "least", "most")}
        return {name: str(value) for name, value in summary.items()}

    @property
    def experiment(self) -> str:
        """Equal for runs of one experiment. Its data may depend on the seed, but not its size."""
        job, source = self.settings["job"], self.settings.get("source", {})
        rows = job["training data"].split()[0]
        model = job["model"], job["model layers"]
        parts = self.variant, self.summary, model, rows, source.get("path")
        return json.dumps(parts, sort_keys=True)


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray  # over seeds, as are the next two
    least: np.ndarray
    most: np.ndarray


@dataclass(frozen=True, eq=False)
class Group:
    runs: list[RunRecord]
    label: str

    @property
    def is_simulated(self) -> bool:
        return self.runs[0].is_simulated

    def curve(self, metric: str | None, against: str) -> Curve:
        """A validation metric, or for None the training loss, against a running total."""
        costs = self._by_seed(lambda run: run.costs(against))
        x = np.cumsum(costs.mean(axis=0).filled(0))
        values = self._by_seed(lambda run: run.values(metric))
        steps = np.flatnonzero(values.count(axis=0))
        # A long curve is drawn from the means of bins, which also smooths the training loss.
        bins = np.array_split(steps, min(len(steps), _MOST_POINTS)) if len(steps) else []
        points = [(x[each].mean(), values[:, each].mean(axis=1)) for each in bins]
        table = [(at, seeds.mean(), seeds.min(), seeds.max()) for at, seeds in points]
        return Curve(*np.array(table, float).reshape(-1, 4).T)

    def staleness_counts(self) -> Counter[int]:
        counts: Counter[int] = Counter()
        for row in (row for run in self.runs for row in run.history):
            counts.update([each[2] for each in row["updates"]] if "updates" in row else [0])
        return counts

    def step_seconds(self) -> tuple[float, float, float]:
        """A mean step, as one worker sees it: computing, waiting for the slowest, and the rest."""
        steps, elapsed, computing, waiting = 0, 0.0, 0.0, 0.0
        for run in (run for run in self.runs if run.history):
            # An asynchronous row has one slot's time, and a worker may take more slots or fewer.
            slots_each = run.settings["job"]["micro_batches"] / max(run.workers, 1)
            share = slots_each if "updates" in run.history[0] else 1
            steps += len(run.history)
            elapsed += run.history[-1]["seconds"]
            computing += share * sum(row["compute_seconds"] for row in run.history)
            waiting += sum(row["wait_seconds"] for row in run.history)
        steps = max(steps, 1)
        return computing / steps, waiting / steps, max(elapsed - computing - waiting, 0) / steps

    def _by_seed(self, values: Callable[[RunRecord], Iterable[float]]) -> np.ma.MaskedArray:
        """A row for each run and a column for each step, masked where there is no finite value."""
        table = np.full((len(self.runs), max(run.steps for run in self.runs)), np.nan)
        for row, run in zip(table, self.runs, strict=True):
            row[run.step_indices] = list(values(run))
        return np.ma.MaskedArray(table, ~np.isfinite(table))


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Location]:
    """A directory of runs, such as a sweep's, stands for all of them."""
    found: list[Location] = []
    for path in (locate(each).resolve() for each in paths):
        inside = [] if (path / "run.json").exists() else list(runs_in(path))
        found += inside or [path]
    return list(dict.fromkeys(found))


def read_runs(paths: Iterable[str | os.PathLike[str]]) -> list[RunRecord]:
    directories = [RunDirectory(path) for path in find_runs(paths)]
    places = [os.path.join("/", filesystem(each.path)[1]) for each in directories]
    root = os.path.commonpath([os.path.dirname(place) for place in places])
    names = (os.path.relpath(place, root) for place in places)
    return list(map(_read, directories, names))


def _read(directory: RunDirectory, name: str) -> RunRecord:
    settings, status = directory.settings(), directory.current_status()
    steps = max(status["step"], status["result"]["steps"]) if "result" in status else None
    return RunRecord(name, settings, status, read_history(directory, steps))


def group_seeds(runs: list[RunRecord]) -> list[Group]:
    members: dict[tuple[str, int], list[RunRecord]] = {}
    repeats: Counter[tuple[str, int, str | None]] = Counter()
    for run in runs:  # a seed that comes again starts another group
        seed = run.experiment, run.settings["job"]["seed"], run.overrides.get("seed")
        members.setdefault((run.experiment, repeats[seed]), []).append(run)
        repeats[seed] += 1
    labelled = zip(members.values(), _labels([each[0] for each in members.values()]), strict=True)
    return [Group(each, label + " (simulated)" * each[0].is_simulated) for each, label in labelled]


def _labels(runs: list[RunRecord]) -> list[str]:
    """What differs between the runs, in the user's own words if those are enough."""
    for settings in [run.variant for run in runs], [run.summary | run.variant for run in runs]:
        names = dict.fromkeys(name for each in settings for name in each)
        varied = [n for n in names if len({each.get(n) for each in settings}) > 1]
        labels = [", ".join(f"{n}={each[n]}" for n in varied if n in each) for each in settings]
        if all(labels) and len(set(labels)) == len(runs) and max(map(len, labels)) < 120:
            return labels
    return [run.name for run in runs]
