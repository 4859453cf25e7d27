"""A run from its directory's point of view: open or resume it, supervise, and write the result."""

import logging
import os
import platform
import shlex
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from typing import Any

from parameter_server.storage.checkpoints import Checkpoint
from workers.driver import determinism, preflight
from workers.driver.backend import Backend
from workers.driver.progress import showing_progress
from workers.driver.reporter import Reporter
from workers.driver.result_writer import ResultWriter
from workers.driver.resume import Resumption
from workers.driver.supervisor import Controls, Supervisor
from workers.driver.trainer_state import standing_at
from workers.job import Job
from workers.plan import Plan
from workers.result import Result
from workers.runs.directory import RunDirectory, state_after
from workers.runs.history import check_history
from workers.runs.identity import differences, identity, warn_of_changes, with_corrected_data
from workers.system.signals import Interrupts
from workers.system.streams import forgiving_streams
from workers.worker import arithmetic
from workers.worker.seeding import keeping_spare_normal, seeded_globals

logger = logging.getLogger("tapefleet")


@dataclass(frozen=True)
class Launcher:
    """Where a job runs."""

    workers: int  # the most there will be
    servers: int | None
    prepare: Callable[[Plan], AbstractContextManager[Backend]]
    """Refuses a plan that it cannot run. Nothing starts until its result is entered."""
    settings: dict[str, Any] = field(default_factory=dict)  # for run.json


def run_job(
    job: Job,
    launcher: Launcher,
    controls: Controls,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
) -> Result:
    if not isinstance(job, Job):
        hint = " Call it: train(job())." if callable(job) else ""
        raise TypeError(f"A Job is needed here, not a {type(job).__name__}.{hint}")
    if run_dir is not None:
        return _run_job(job, launcher, controls, RunDirectory(run_dir), resume=resume)
    if resume:
        raise ValueError("resume=True needs the run_dir to resume from.")
    temporary = tempfile.mkdtemp(prefix="tapefleet-")
    try:
        result = _run_job(
            job, launcher, controls, RunDirectory(temporary, durable=False), resume=False
        )
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        raise
    weakref.finalize(result, shutil.rmtree, temporary, ignore_errors=True)
    return result


def _run_job(
    job: Job, launcher: Launcher, controls: Controls, run: RunDirectory, *, resume: bool
) -> Result:
    with ExitStack() as stack:
        stack.enter_context(forgiving_streams(only_closed=True))
        stack.enter_context(arithmetic.one_thread())
        stack.enter_context(keeping_spare_normal())
        with seeded_globals():
            job.check()
        # A new directory is made only for a job that has passed its checks.
        if existed := run.path.exists():
            stack.enter_context(run.locked())
        stored = _stored_settings(run, resume=resume)
        with seeded_globals():  # a data set is read here, and may draw from them
            own = determinism.with_own_optimizers(job) if controls.on_step else job
            plan = _plan(own, launcher, stored)
            settings = _settings(plan, launcher, run, stored)
        preflight.check(plan)
        if controls.on_step:
            noticing = determinism.noticing_changes(job, plan, controls.on_step)
            controls = replace(controls, on_step=stack.enter_context(noticing))
        backend = launcher.prepare(plan)
        if not existed:
            stack.enter_context(run.locked())
            _stored_settings(run, resume=False)  # another driver may have been quicker
        untrained = plan.job.model
        outcome = ResultWriter(run, plan, settings)
        resumption = Resumption(run, plan, outcome)
        standing, checkpoint = resumption.start()
        check_history(run, standing.step)
        with Interrupts() as interrupts:
            if reason := standing.stop_reason(plan.steps, job.best):
                outcome.write(standing, reason)
                _write_final_status(run, standing.step, plan.steps)
            else:
                start = _Start(plan, run, settings, checkpoint, resumption, outcome)
                with _telling_how_to_resume(run, settings):
                    _supervise(start, backend, controls, interrupts)
            if interrupts.received:
                interrupts.raise_received()
        return Result(run, lambda: untrained)


def _write_final_status(run: RunDirectory, step: int, steps: int) -> None:
    status = {name: value for name, value in run.status().items() if name != "error"}
    final = {"state": "finished", "step": step, "steps": steps, "workers": [], "servers": []}
    run.write_status(status | final)


@dataclass(frozen=True)
class _Start:
    plan: Plan
    run: RunDirectory
    settings: dict[str, Any]
    checkpoint: Checkpoint | None
    resumption: Resumption
    outcome: ResultWriter


def _supervise(
    start: _Start,
    opening: AbstractContextManager[Backend],
    controls: Controls,
    interrupts: Interrupts,
) -> None:
    """The result is written before the fleet is closed, so a hung shutdown costs no weights."""
    plan, run = start.plan, start.run
    with (
        opening as backend,
        forgiving_streams(),
        showing_progress(plan.steps, enabled=controls.progress) as progress,
    ):
        run.write_settings(start.settings)
        journal = Reporter(plan, backend, run, progress, controls.on_step)

        def stop_gently() -> bool:
            journal.is_interrupted = True
            has_moved = journal.step > standing_at(start.checkpoint).step
            return run.durable and has_moved and bool(backend.workers)

        interrupts.stop_gently = stop_gently
        try:
            supervisor = Supervisor(plan, backend, run, journal, controls)
            standing, reason = supervisor.run(start.checkpoint, start.resumption)
            # Like any other failure, one of `on_step` leaves an earlier result as it was.
            if not (journal.failure and reason == "interrupted" and start.outcome.record):
                start.outcome.write(standing, reason)
            if reason == "interrupted":
                advice = _resuming(run, start.settings)
                saved = max(run.checkpoints.steps(), default=0)  # a step that overflowed is not
                logger.warning("Saved step %s. %s", f"{saved:,}", advice)
            if journal.failure:
                raise journal.failure
        except BaseException as error:
            with suppress(OSError):  # a full disk has been told of already
                is_failure = isinstance(error, Exception)
                more = {"error": f"{type(error).__name__}: {error}"} if is_failure else {}
                journal.write_status("failed" if is_failure else "stopped", **more)
            raise
        finally:
            interrupts.stop_gently = lambda: False  # nothing is left to save
        journal.write_status(state_after(reason))


@contextmanager
def _telling_how_to_resume(run: RunDirectory, settings: dict[str, Any]) -> Iterator[None]:
    """A fleet raises a plain `ConnectionError` when Ray itself has died or frozen."""
    try:
        yield
    except ConnectionError as error:
        if type(error) is ConnectionError and run.durable and run.holds_a_run:
            error.args = (f"{str(error).rstrip('.')}. {_resuming(run, settings)}",)
        raise


def _stored_settings(run: RunDirectory, *, resume: bool) -> dict[str, Any]:
    if not run.holds_a_run:
        return {}
    if not resume:
        raise FileExistsError(
            f"{run.path} already holds a run, and a new one never overwrites it. Choose another "
            f"directory, or go on with it: resume=True, or `tapefleet resume {run.path}`."
        )
    return run.settings()


def _plan(job: Job, launcher: Launcher, stored: dict[str, Any]) -> Plan:
    recorded = stored.get("job", {}).get("micro_batches")
    slots = int(job.micro_batches or recorded or min(max(launcher.workers, 1), job.batch_size))
    if launcher.workers > slots and not job.mode.staleness_bound:
        warnings.warn(
            f"A step has {slots} slot(s) (micro_batches), so {launcher.workers - slots} of the "
            f"{launcher.workers} workers will sit idle.",
            stacklevel=5,
        )
    return Plan(job, slots, launcher.servers, launcher.workers)


def _settings(
    plan: Plan, launcher: Launcher, run: RunDirectory, stored: dict[str, Any]
) -> dict[str, Any]:
    if stored and ("simulated" in stored) != ("simulated" in launcher.settings):
        kind = "simulated" if "simulated" in stored else "real"
        raise ValueError(
            f"The run in {run.path} was {kind}, and one history cannot mix virtual and real "
            f"seconds. {_resuming(run, stored)}"
        )
    given = identity(plan, stored)
    if stored and (changed := differences(with_corrected_data(stored, given, plan.job), given)):
        listed = "\n".join(f"  - {each}" for each in changed[:10])
        raise ValueError(
            f"This is not the job that was trained in {run.path}, so it cannot be resumed:\n"
            f"{listed}\nChange that back, or use a new run directory."
        )
    if stored:
        warn_of_changes(stored, given)
    return stored | launcher.settings | given | {"versions": _versions()}


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in "tapefleet", "numpy", "numba", "ray":
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _resuming(run: RunDirectory, settings: dict[str, Any]) -> str:
    if "trial" in settings:
        return "Go on by running its sweep again."
    if "simulated" in settings:
        return f"Go on with simulate(job, run_dir={str(run.path)!r}, resume=True, ...)."
    if "source" in settings:
        return f"Go on with: tapefleet resume {shlex.quote(str(run.path))}"
    return f"Go on with train(job, run_dir={str(run.path)!r}, resume=True)."
