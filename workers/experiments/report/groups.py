"""Reading runs, putting those together that differ only in their seed, and naming the groups."""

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


@dataclass(eq=False)
class Run:
    name: str
    settings: dict[str, Any]
    status: dict[str, Any]
    history: list[Row]

    @property
    def places(self) -> list[int]:
        """Each row's step, from 0. A damaged history has gaps."""
        return [row.get("step", place) - 1 for place, row in enumerate(self.history, 1)]

    @property
    def steps(self) -> int:
        return int(max(self.status.get("step", 0), max(self.places, default=-1) + 1))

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
    def typed(self) -> dict[str, str]:
        """The settings that the user spelled out."""
        source = self.settings.get("source", {})
        return {**source.get("settings", {}), **self.settings.get("trial", {})}

    @property
    def chosen(self) -> dict[str, str]:
        return {name: text for name, text in self.typed.items() if name != "seed"}

    @property
    def facts(self) -> dict[str, str]:
        cluster = self.settings.get("simulated") or self.settings.get("placement", {})
        facts = {name: self.settings["job"][name] for name in _SHOWN}
        facts |= {"steps": self.settings["steps"], "workers": self.workers}
        facts |= {k: v for k, v in cluster.items() if k not in ("seed", "least", "most")}
        return {name: str(value) for name, value in facts.items()}

    @property
    def kind(self) -> str:
        """Equal for runs of one experiment. Its data may depend on the seed, but not its size."""
        job, source = self.settings["job"], self.settings.get("source", {})
        rows = job["training data"].split()[0]
        model = job["model"], job["model layers"]
        return json.dumps(
            [self.chosen, self.facts, model, rows, source.get("path")], sort_keys=True
        )


@dataclass(eq=False)
class Group:
    runs: list[Run]
    label: str = ""

    @property
    def is_simulated(self) -> bool:
        return self.runs[0].is_simulated


def read_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """A directory of runs, such as a sweep's, stands for all of them."""
    found: list[Path] = []
    for path in (local_path(each).resolve() for each in paths):
        inside = [] if (path / "run.json").exists() else sorted(path.glob("*/run.json"))
        found += [each.parent for each in inside] or [path]
    directories = [RunDirectory(path) for path in dict.fromkeys(found)]
    root = os.path.commonpath([each.path.parent for each in directories])
    return [_read(each, str(each.path.relative_to(root))) for each in directories]


def _read(directory: RunDirectory, name: str) -> Run:
    settings, status = directory.settings(), directory.current_status()
    has_result = status["state"] in ("finished", "stopped") and "result" in settings
    steps = max(status["step"], settings["result"]["steps"]) if has_result else None
    return Run(name, settings, status, read_history(directory, steps))


def group_seeds(runs: list[Run]) -> list[Group]:
    members: dict[tuple[str, int], list[Run]] = {}
    repeats: Counter[tuple[str, int, str | None]] = Counter()
    for run in runs:  # a seed that comes again starts another group
        seed = run.kind, run.settings["job"]["seed"], run.typed.get("seed")
        members.setdefault((run.kind, repeats[seed]), []).append(run)
        repeats[seed] += 1
    groups = [Group(each) for each in members.values()]
    for group, label in zip(groups, _labels([each.runs[0] for each in groups]), strict=True):
        group.label = label + " (simulated)" * group.is_simulated
    return groups


def _labels(runs: list[Run]) -> list[str]:
    """What differs between the runs, in the user's own words if those are enough."""
    for settings in [run.chosen for run in runs], [run.facts | run.chosen for run in runs]:
        names = dict.fromkeys(name for each in settings for name in each)
        varied = [n for n in names if len({each.get(n) for each in settings}) > 1]
        labels = [", ".join(f"{n}={each[n]}" for n in varied if n in each) for each in settings]
        if all(labels) and len(set(labels)) == len(runs) and max(map(len, labels)) < 120:
            return labels
    return [run.name for run in runs]
