"""Reads runs, groups those that differ only in their seed, and computes what a report shows."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from workers.runs.directory import RunDirectory, runs_in, with_nans
from workers.runs.events import scalars
from workers.runs.history import Row, read_history
from workers.system.urls import Location, filesystem, locate

COSTS = "samples", "seconds", "bytes_pushed"
_SHOWN = (
    *("mode", "compression", "pull_compression"),
    *("optimizer", "ema", "batch_size", "micro_batches"),
)
_MOST_POINTS = 120
_SMOOTHED_POINTS = 30


@dataclass(frozen=True, eq=False)
class RunRecord:
    name: str
    settings: dict[str, Any]
    status: dict[str, Any]
    history: list[Row]

    @cached_property
    def steps(self) -> int:
        return int(max([self.status["step"], *(row["step"] for row in self.history)]))

    @cached_property
    def series(self) -> dict[str, np.ndarray]:
        """By TensorBoard's tag or a cost's name, a value for each step. NaN where it has none."""
        series: dict[str, np.ndarray] = defaultdict(lambda: np.full(self.steps, np.nan))
        before = 0.0
        for row in self.history:
            costs = {name: row[name] for name in COSTS} | {"seconds": row["seconds"] - before}
            before = row["seconds"]
            for tag, value in (scalars(row) | costs).items():
                series[tag][row["step"] - 1] = value
        return dict(series)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """Those of the weights that were kept or, until the run ends, of its last validation."""
        if "result" in self.status:
            return with_nans(self.status["result"]["metrics"])
        return next((row["validation"] for row in self.history[::-1] if "validation" in row), {})

    @property
    def is_finished(self) -> bool:
        return bool(self.status.get("result", {}).get("stop_reason") not in (None, "interrupted"))

    @property
    def seed(self) -> str:
        return self.overrides.get("seed", str(self.settings["job"]["seed"]))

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
        summary = {name: self.settings["job"].get(name) for name in _SHOWN}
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

    def has(self, tag: str) -> bool:
        return any(tag in run.series for run in self.runs)

    def name_of(self, run: RunRecord) -> str:
        return f"{self.label}, seed {run.seed}" if len(self.runs) > 1 else self.label

    def curve(self, tag: str, against: str) -> Curve:
        """One of the runs' series, against the running total of one of `COSTS`."""
        x = np.cumsum(self._by_seed(against).mean(axis=0).filled(0))
        values = self._by_seed(tag)
        if not len(steps := np.flatnonzero(values.count(axis=0))):
            return Curve(*np.empty((4, 0)))
        # A long curve is drawn from the means of bins, which smooths what varies with the batch.
        points = len(steps)
        if not (tag.startswith("validation/") or is_rate(tag)):
            points = min(points, max(points // 10, _SMOOTHED_POINTS))
        bins = np.array_split(steps, min(points, _MOST_POINTS))
        parts = values.filled(0), ~values.mask
        sums, counts = (np.add.reduceat(each, [at[0] for at in bins], axis=1) for each in parts)
        seeds = np.ma.divide(sums, counts)
        spread = (np.asarray(of(seeds, axis=0)) for of in (np.ma.mean, np.ma.min, np.ma.max))
        return Curve(np.array([x[each].mean() for each in bins]), *spread)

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

    def _by_seed(self, tag: str) -> np.ma.MaskedArray:
        """A row for each run and a column for each step, masked where there is no finite value."""
        table = np.full((len(self.runs), max(run.steps for run in self.runs)), np.nan)
        for row, run in zip(table, self.runs, strict=True):
            row[: run.steps] = run.series.get(tag, np.nan)
        return np.ma.MaskedArray(table, ~np.isfinite(table))


def is_rate(tag: str) -> bool:
    return tag == "train/lr" or tag.startswith("lr/")


def names_under(prefix: str, groups: list[Group]) -> list[str]:
    """What follows `prefix` in the runs' tags."""
    tags = dict.fromkeys(tag for group in groups for run in group.runs for tag in run.series)
    return [tag.removeprefix(prefix) for tag in tags if tag.startswith(prefix)]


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
    groups, is_mixed = list(members.values()), len({run.is_simulated for run in runs}) > 1
    return [
        Group(each, label + " (simulated)" * (is_mixed and each[0].is_simulated))
        for each, label in zip(groups, _labels(groups), strict=True)
    ]


def _labels(groups: list[list[RunRecord]]) -> list[str]:
    """What differs between the groups, in the user's own words if those are enough."""
    runs = [each[0] for each in groups]
    for settings in [run.variant for run in runs], [run.summary | run.variant for run in runs]:
        names = dict.fromkeys(name for each in settings for name in each)
        varied = [n for n in names if len({each.get(n) for each in settings}) > 1]
        labels = [", ".join(f"{n}={each[n]}" for n in varied if n in each) for each in settings]
        if all(labels) and len(set(labels)) == len(runs) and max(map(len, labels)) < 80:
            return labels
    labels = [_own_label(each) for each in groups]
    pairs = zip(labels, runs, strict=True)
    return [label if labels.count(label) == 1 else run.name for label, run in pairs]


def _own_label(seeds: list[RunRecord]) -> str:
    """The user named a run's directory, but not a trial's, which ends in a hash."""
    first = seeds[0]
    if "trial" in first.settings:
        settings = ", ".join(f"{name}={text}" for name, text in first.variant.items())
        return settings or os.path.dirname(first.name) or "trials"
    if len(seeds) == 1:
        return first.name
    shared = os.path.commonprefix([run.name for run in seeds])  # noqa: RUF071
    return re.sub(r"[-_./=](seed[-_=]?|s)?\d*$", "", shared) or first.name
