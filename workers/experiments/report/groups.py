"""Reads runs, groups those that differ only in their seed, and labels the groups."""

import json
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.runs.directory import RunDirectory, local_path
from workers.runs.history import Row, read_history

_SHOWN = "mode", "compression", "optimizer", "batch_size", "micro_batches"


@dataclass(frozen=True, eq=False)
class RunRecord:
    name: str
    settings: dict[str, Any]
    status: dict[str, Any]
    history: list[Row]

    @property
    def step_indices(self) -> list[int]:
        """Each row's step, from 0. A damaged history has gaps."""
        return [row.get("step", place) - 1 for place, row in enumerate(self.history, 1)]

    @property
    def steps(self) -> int:
        return int(max(self.status.get("step", 0), max(self.step_indices, default=-1) + 1))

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


@dataclass(frozen=True, eq=False)
class Group:
    runs: list[RunRecord]
    label: str = ""

    @property
    def is_simulated(self) -> bool:
        return self.runs[0].is_simulated


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """A directory of runs, such as a sweep's, stands for all of them."""
    found: list[Path] = []
    for path in (local_path(each).resolve() for each in paths):
        inside = [] if (path / "run.json").exists() else sorted(path.glob("*/run.json"))
        found += [each.parent for each in inside] or [path]
    return list(dict.fromkeys(found))


def read_runs(paths: Iterable[str | os.PathLike[str]]) -> list[RunRecord]:
    directories = [RunDirectory(path) for path in find_runs(paths)]
    root = os.path.commonpath([each.path.parent for each in directories])
    return [_read(each, str(each.path.relative_to(root))) for each in directories]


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
