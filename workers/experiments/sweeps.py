"""`sweep`: a run for each combination of settings, and a table and a report of them all."""

import dataclasses
import inspect
import json
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from workers.backends.placement import Placement
from workers.backends.simulated import Conditions
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.experiments.report.page import write_report
from workers.experiments.results import is_finished, is_readable, outcome, table_row, write_results
from workers.experiments.simulation import virtual_launcher
from workers.experiments.trials import Axes, Trial, labelled, trials_of
from workers.job import Job
from workers.runs import sources
from workers.runs.directory import FORMAT, RunDirectory, local_path, replacing
from workers.runs.settings import make_job
from workers.system.streams import forgiving_streams
from workers.training import checked_controls, launcher_for

_CONTROLS = frozenset(inspect.signature(checked_controls).parameters)
_PLACEMENT = frozenset(inspect.signature(Placement.of).parameters)
_CONDITIONS = frozenset(each.name for each in dataclasses.fields(Conditions))
_JOB_FIELDS = frozenset(each.name for each in dataclasses.fields(Job))

logger = logging.getLogger("tapefleet")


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
    def __init__(
        self,
        function: Callable[..., Job],
        axes: Axes,
        path: str | os.PathLike[str],
        arguments: dict[str, Any],
        *,
        simulate: bool,
        source: sources.Source | None = None,
    ) -> None:
        """With a `source`, the labels in `axes` are texts that `--set` would take."""
        self._function, self._path, self._source = function, local_path(path), source
        self._arguments, self._is_simulated = arguments, simulate
        known = _CONTROLS | (_CONDITIONS | {"workers", "servers"} if simulate else _PLACEMENT)
        if unknown := sorted(arguments.keys() - known):
            raise TypeError(
                f"A {'simulated ' * simulate}sweep has no {unknown[0]!r}. Its arguments are "
                f"{', '.join(sorted(known))}; a job's settings go in the grid."
            )
        self._for_launcher = _launcher_settings(function, axes, known - {"seed", "address"})
        # A virtual cluster is a part of the experiment; a real one may change between reruns.
        conditions = {name: arguments[name] for name in arguments.keys() - _CONTROLS}
        self._trials = trials_of(axes, {"simulated": True, **conditions} if simulate else {})
        venues = [self._launcher(trial, seed=0) for trial in self._trials]
        self._most_workers = max(launcher.workers for launcher in venues)
        self._progress = self._controls(self._trials[0]).progress

    def run(self, *, with_labels: bool = False) -> list[dict[str, Any]]:
        """The table's rows, with each setting's value or else its label."""
        directory = RunDirectory(self._path)
        if directory.holds_a_run:
            raise FileExistsError(f"{self._path} holds a run. Give the sweep another directory.")
        runs = [RunDirectory(self._path / trial.name) for trial in self._trials]
        with forgiving_streams(only_closed=True), directory.locked(), ExitStack() as ray:
            slots, has_ray = self._slots(), False
            outcomes = [outcome(run) for run in runs]
            for place, (trial, run) in enumerate(zip(self._trials, runs, strict=True)):
                self._write(outcomes)
                heading = f"Trial {place + 1} of {len(runs)}: {_words(trial)}"
                if is_finished(run):
                    self._skip(run, heading)
                    continue
                self._say(heading)
                if not has_ray and not self._is_simulated and self._launcher(trial, seed=0).workers:
                    has_ray = True
                    self._start_ray(ray)
                outcomes[place] = self._attempt(trial, run, slots)
            self._write(outcomes)
            if begun := [run.path for run in runs if is_readable(run)]:
                write_report(begun, self._path / "report.html")
        return self._rows(outcomes, with_labels=with_labels)

    def _attempt(self, trial: Trial, run: RunDirectory, slots: int) -> dict[str, Any]:
        (error_path := run.path / "error.txt").unlink(missing_ok=True)
        try:
            source = self._source_of(trial)
            values = {k: v for k, v in trial.values.items() if k not in self._for_launcher}
            # From the source afresh, so that no trial sees what another did to the file's globals.
            job = sources.build(source) if source else make_job(self._function, values)
            if job.micro_batches is None and not run.holds_a_run:
                job = dataclasses.replace(job, micro_batches=min(slots, job.batch_size))
            launcher = self._launcher(trial, seed=int(job.seed))
            run_job(job, launcher, self._controls(trial), run.path, resume=True)
        except Exception as error:
            run.path.mkdir(exist_ok=True)
            error_path.write_text("".join(traceback.format_exception(error)), "utf-8")
            cause = f"{type(error).__name__}: {error}"
            logger.warning("The trial %s failed: %s\nSee %s", _words(trial), cause, error_path)
            return outcome(run, error=cause)
        return outcome(run)

    def _arguments_of(self, trial: Trial) -> dict[str, Any]:
        return self._arguments | {name: trial.values[name] for name in self._for_launcher}

    def _controls(self, trial: Trial) -> Controls:
        arguments = self._arguments_of(trial)
        return checked_controls(**{name: arguments[name] for name in _CONTROLS & arguments.keys()})

    def _where(self, trial: Trial) -> dict[str, Any]:
        return {k: v for k, v in self._arguments_of(trial).items() if k not in _CONTROLS}

    def _launcher(self, trial: Trial, seed: int) -> Launcher:
        where = self._where(trial)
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
        settings = {k: text for k, text in trial.labels.items() if k not in self._for_launcher}
        return self._source and self._source | {"settings": settings}

    def _slots(self) -> int:
        """One `micro_batches` for the whole sweep, and for its reruns on other clusters."""
        if not (path := self._path / "sweep.json").exists():
            with replacing(path, durable=True) as partial:
                slots = max(self._most_workers, 1)
                partial.write_text(json.dumps({"format": FORMAT, "micro_batches": slots}))
        return int(json.loads(path.read_text())["micro_batches"])

    def _start_ray(self, stack: ExitStack) -> None:
        from workers.backends.ray.session import ray_session

        stack.enter_context(ray_session(self._arguments.get("address")))

    def _skip(self, run: RunDirectory, heading: str) -> None:
        self._say(f"{heading} is finished already")
        was = run.settings().get("source", {}).get("sha256")
        if self._source and was != self._source.get("sha256"):
            logger.warning("%s is from another version of the job file, and is kept.", run.path)

    def _write(self, outcomes: list[dict[str, Any]]) -> None:
        write_results(self._rows(outcomes, with_labels=True), self._path / "results.csv")

    def _rows(self, outcomes: list[dict[str, Any]], *, with_labels: bool) -> list[dict[str, Any]]:
        settings = (trial.labels if with_labels else trial.values for trial in self._trials)
        return list(map(table_row, settings, outcomes))

    def _say(self, text: str) -> None:
        if self._progress:
            with forgiving_streams():
                print(text, file=sys.stderr)


def _launcher_settings(function: Callable[..., Job], axes: Axes, known: frozenset[str]) -> set[str]:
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


def _words(trial: Trial) -> str:
    return " ".join(f"{name}={text}" for name, text in trial.labels.items())
