"""`sweep`: a run for each combination of settings, and a table and a report of them all."""

import dataclasses
import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from workers.backends.placement import Placement
from workers.backends.ray.session import ray_session
from workers.backends.simulated import Conditions
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.experiments import results
from workers.experiments.report.page import write_report
from workers.experiments.simulation import virtual_launcher
from workers.experiments.trials import Grid, Trial, labelled, trials_of
from workers.inference.outputs import writing_text
from workers.job import Job
from workers.runs import sources
from workers.runs.directory import FORMAT, RunDirectory, write_json
from workers.runs.settings import make_job
from workers.system import logger
from workers.system.streams import forgiving_streams
from workers.system.urls import locate
from workers.training import launcher_for

_CONTROLS = frozenset(inspect.signature(Controls).parameters)
_PLACEMENT = frozenset(inspect.signature(Placement.of).parameters)
_CONDITIONS = frozenset(each.name for each in dataclasses.fields(Conditions))
_JOB_FIELDS = frozenset(each.name for each in dataclasses.fields(Job))


def sweep(
    job: Job | Callable[..., Job],
    grid: Mapping[str, Iterable[Any]],
    *,
    run_dir: str | os.PathLike[str],
    simulate: bool = False,
    **arguments: Any,
) -> list[dict[str, Any]]:
    """Train every combination of `grid`'s values, and return the rows of results.csv.

    `arguments` are `train`'s, or `simulate`'s. See docs/experiments.md.
    """
    if not (isinstance(job, Job) or callable(job)):
        raise TypeError(f"sweep needs a Job or a function that makes one, not {job!r}")
    if not isinstance(grid, Mapping):
        raise TypeError(f"grid must give values by name, as in {{'lr': [0.1, 0.01]}}, not {grid!r}")
    function = (lambda: job) if isinstance(job, Job) else job
    axes = {name: labelled(name, values) for name, values in grid.items()}
    return Sweep(function, axes, run_dir, arguments, simulate=simulate).run()


class Sweep:
    """A grid's trials. Its progress is kept in their run directories, not in this object."""

    def __init__(
        self,
        function: Callable[..., Job],
        axes: Grid,
        path: str | os.PathLike[str],
        arguments: dict[str, Any],
        *,
        simulate: bool,
        source: sources.Source | None = None,
    ) -> None:
        """With a `source`, the labels in `axes` are texts that `--set` would take."""
        self._function, self._path, self._source = function, locate(path), source
        self._arguments: dict[str, Any] = {"progress": True} | arguments
        self._is_simulated = simulate
        known = _CONTROLS | (_CONDITIONS | {"workers", "servers"} if simulate else _PLACEMENT)
        if unknown := sorted(arguments.keys() - known):
            raise TypeError(
                f"A {'simulated ' * simulate}sweep has no {unknown[0]!r}. Its arguments are "
                f"{', '.join(sorted(known))}; a job's settings go in the grid."
            )
        self._launcher_keys = _launcher_settings(function, axes, known - {"seed", "address"})
        # A virtual cluster is a part of the experiment; a real one may change between reruns.
        conditions = {name: arguments[name] for name in arguments.keys() - _CONTROLS}
        self._trials = trials_of(axes, {"simulated": True, **conditions} if simulate else {})
        self._most_workers = max(self._launcher(trial, seed=0).workers for trial in self._trials)
        self._progress = self._controls(self._trials[0]).progress

    def run(self) -> list[dict[str, Any]]:
        """Run what is unfinished. A row has each setting's value, or with a `source` its text."""
        directory = RunDirectory(self._path)
        if directory.holds_a_run:
            raise FileExistsError(f"{self._path} holds a run. Give the sweep another directory.")
        runs = [RunDirectory(self._path / trial.name) for trial in self._trials]
        with forgiving_streams(only_closed=True), directory.locked(), ExitStack() as ray:
            slots, has_ray = self._slots(), False
            outcomes = [results.outcome(run) for run in runs]
            for place, (trial, run) in enumerate(zip(self._trials, runs, strict=True)):
                self._write(outcomes)
                heading = f"Trial {place + 1} of {len(runs)}: {trial.title}"
                if results.is_finished(run):
                    self._skip(run, heading)
                    continue
                self._print(heading)
                if not has_ray and not self._is_simulated and self._launcher(trial, seed=0).workers:
                    has_ray = True
                    ray.enter_context(ray_session(self._arguments.get("address")))
                outcomes[place] = self._run_trial(trial, run, slots)
            self._write(outcomes)
            if begun := [run.path for run in runs if results.readable_settings(run)]:
                write_report(begun, self._path / "report.html")
        settings = (trial.labels if self._source else trial.values for trial in self._trials)
        return list(map(results.table_row, settings, outcomes))

    def _run_trial(self, trial: Trial, run: RunDirectory, slots: int) -> dict[str, Any]:
        (error_path := run.path / "error.txt").unlink(missing_ok=True)
        try:
            source = self._source_of(trial)
            values = {k: v for k, v in trial.values.items() if k not in self._launcher_keys}
            # Import the file again, so that no trial sees another's changes to its globals.
            job = sources.build(source) if source else make_job(self._function, values)
            if job.micro_batches is None and not run.holds_a_run:
                job = dataclasses.replace(job, micro_batches=min(slots, job.batch_size))
            launcher = self._launcher(trial, seed=int(job.seed))
            run_job(job, launcher, self._controls(trial), run.path, resume=True)
        except Exception as error:
            with writing_text(error_path) as text:
                text.writelines(traceback.format_exception(error))
            cause = f"{type(error).__name__}: {error}"
            logger.warning("The trial %s failed: %s\nSee %s", trial.title, cause, error_path)
            return results.outcome(run, error=cause)
        return results.outcome(run)

    def _arguments_of(self, trial: Trial) -> dict[str, Any]:
        return self._arguments | {name: trial.values[name] for name in self._launcher_keys}

    def _controls(self, trial: Trial) -> Controls:
        return Controls(**{k: v for k, v in self._arguments_of(trial).items() if k in _CONTROLS})

    def _launcher(self, trial: Trial, seed: int) -> Launcher:
        where = {k: v for k, v in self._arguments_of(trial).items() if k not in _CONTROLS}
        recorded: dict[str, Any] = {"trial": trial.labels}
        if source := self._source_of(trial):
            recorded["source"] = source
        if not self._is_simulated:
            return launcher_for(Placement.of(**where), **recorded)
        if "workers" not in where:
            raise ValueError("A simulated sweep must be told the number of workers.")
        workers, servers = where.pop("workers"), where.pop("servers", None)
        return virtual_launcher(workers, servers, {"seed": seed} | where, **recorded)

    def _source_of(self, trial: Trial) -> sources.Source | None:
        settings = {k: text for k, text in trial.labels.items() if k not in self._launcher_keys}
        return self._source and self._source | {"settings": settings}

    def _slots(self) -> int:
        """One `micro_batches` for the whole sweep, and for its reruns on other clusters."""
        if not (path := self._path / "sweep.json").exists():
            content = {"format": FORMAT, "micro_batches": max(self._most_workers, 1)}
            write_json(path, content, durable=True)
        return int(json.loads(path.read_bytes())["micro_batches"])

    def _skip(self, run: RunDirectory, heading: str) -> None:
        self._print(f"{heading} is finished already")
        was = run.settings().get("source", {}).get("sha256")
        if self._source and was != self._source.get("sha256"):
            logger.warning("%s is from another version of the job file, and is kept.", run.path)

    def _write(self, outcomes: list[dict[str, Any]]) -> None:
        rows = map(results.table_row, (trial.labels for trial in self._trials), outcomes)
        results.write_table(list(rows), self._path / "results.csv")

    def _print(self, text: str) -> None:
        if self._progress:
            with forgiving_streams():
                print(text, file=sys.stderr)


def _launcher_settings(function: Callable[..., Job], axes: Grid, known: frozenset[str]) -> set[str]:
    """The settings that go to `train` or `simulate`, as they are no parameters of the function."""
    parameters = inspect.signature(function).parameters
    others = axes.keys() - parameters.keys() - _JOB_FIELDS
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    if not takes_any and (unknown := sorted(others - known)):
        hint = " It is a condition of a simulated sweep." if unknown[0] in _CONDITIONS else ""
        raise ValueError(
            f"Cannot vary {unknown[0]!r}: it is no parameter of the job's function "
            f"({', '.join(parameters) or 'none'}), no field of Job, and none of "
            f"{', '.join(sorted(known))}.{hint}"
        )
    return others & known
