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
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

from parameter_server.checkpoints.store import Checkpoint
from parameter_server.checkpoints.transfer import WEIGHTS
from workers import arithmetic, preflight
from workers.driver.journal import Journal
from workers.driver.progress import showing_progress
from workers.driver.saver import BUFFERS, latest_checkpoint, standing_at
from workers.driver.signals import Interrupts
from workers.driver.standing import Standing
from workers.driver.supervisor import Controls, Supervisor
from workers.fleets.fleet import Fleet
from workers.job import Job
from workers.plan import Plan
from workers.result import Result
from workers.runs.directory import RunDirectory, replacing
from workers.runs.identity import differences, identity
from workers.runs.weights_file import write_weights

logger = logging.getLogger("tapefleet")


@dataclass(frozen=True)
class Venue:
    """Where a job runs."""

    workers: int  # the most there will be
    servers: int | None
    prepare: Callable[[Plan], AbstractContextManager[Fleet]]
    """Refuses a plan that it cannot run. Nothing starts until its result is entered."""
    settings: dict[str, Any] = field(default_factory=dict)  # for run.json


def conduct(
    job: Job,
    venue: Venue,
    controls: Controls,
    run_dir: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
) -> Result:
    if not isinstance(job, Job):
        hint = " Call it: train(job())." if callable(job) else ""
        raise TypeError(f"A Job is needed here, not a {type(job).__name__}.{hint}")
    job.check()
    if run_dir is not None:
        return _conduct(job, venue, controls, RunDirectory(run_dir), resume=resume)
    if resume:
        raise ValueError("resume=True needs the run_dir to resume from.")
    temporary = tempfile.mkdtemp(prefix="tapefleet-")
    try:
        result = _conduct(
            job, venue, controls, RunDirectory(temporary, durable=False), resume=False
        )
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        raise
    weakref.finalize(result, shutil.rmtree, temporary, ignore_errors=True)
    return result


def _conduct(
    job: Job, venue: Venue, controls: Controls, run: RunDirectory, *, resume: bool
) -> Result:
    with ExitStack() as stack:
        stack.enter_context(arithmetic.one_thread())
        # A new directory is made only for a job that has passed its checks.
        if existed := run.path.exists():
            stack.enter_context(run.locked())
        stored = _stored_settings(run, resume=resume)
        plan = _plan(job, venue, stored)
        settings = _settings(plan, venue, run, stored)
        preflight.check(plan)
        fleet = venue.prepare(plan)
        if not existed:
            stack.enter_context(run.locked())
            _stored_settings(run, resume=False)  # another driver may have been quicker
        checkpoint = latest_checkpoint(run, plan)
        standing = standing_at(checkpoint)
        with Interrupts() as interrupts:
            if reason := standing.stop_reason(plan.steps, job.best):
                run.write_status(run.status() | {"state": "finished", "workers": [], "servers": []})
                _write_result(run, plan, settings, standing, reason)
            else:
                with _telling_how_to_resume(run, settings):
                    _supervise(_Start(plan, run, settings, checkpoint), fleet, controls, interrupts)
            if interrupts.received:
                interrupts.raise_received()
        return Result(run, lambda: job.model)


@dataclass(frozen=True)
class _Start:
    plan: Plan
    run: RunDirectory
    settings: dict[str, Any]
    checkpoint: Checkpoint | None


def _supervise(
    start: _Start,
    opening: AbstractContextManager[Fleet],
    controls: Controls,
    interrupts: Interrupts,
) -> None:
    """The result is written before the fleet is closed, so a hung shutdown costs no weights."""
    plan, run = start.plan, start.run
    with opening as fleet, showing_progress(plan.steps, enabled=controls.progress) as progress:
        interrupts.install()
        run.write_settings(start.settings)
        journal = Journal(plan, fleet, run, progress, controls.on_step)

        def stop_gently() -> bool:
            journal.is_interrupted = True
            has_moved = journal.step > standing_at(start.checkpoint).step
            return run.durable and has_moved and bool(fleet.workers)

        interrupts.stop_gently = stop_gently
        try:
            standing, reason = Supervisor(plan, fleet, run, journal, controls).run(start.checkpoint)
            _write_result(run, plan, start.settings, standing, reason)
        except BaseException as error:
            with suppress(OSError):  # a full disk has been told of already
                is_failure = isinstance(error, Exception)
                more = {"error": f"{type(error).__name__}: {error}"} if is_failure else {}
                journal.write_status("failed" if is_failure else "stopped", **more)
            raise
        finally:
            interrupts.stop_gently = lambda: False  # nothing is left to save
        journal.write_status("stopped" if reason in ("on_step", "interrupted") else "finished")
        if reason == "interrupted":
            logger.warning(
                "Saved step %s. %s", f"{standing.step:,}", _resuming(run, start.settings)
            )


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


def _plan(job: Job, venue: Venue, stored: dict[str, Any]) -> Plan:
    recorded = stored.get("job", {}).get("micro_batches")
    slots = int(job.micro_batches or recorded or min(max(venue.workers, 1), job.batch_size))
    if venue.workers > slots and not job.mode.staleness_bound:
        warnings.warn(
            f"A step has {slots} slot(s) (micro_batches), so {venue.workers - slots} of the "
            f"{venue.workers} workers will sit idle.",
            stacklevel=5,
        )
    return Plan(job, slots, venue.servers, venue.workers)


def _settings(
    plan: Plan, venue: Venue, run: RunDirectory, stored: dict[str, Any]
) -> dict[str, Any]:
    if stored and ("simulated" in stored) != ("simulated" in venue.settings):
        kind = "simulated" if "simulated" in stored else "real"
        raise ValueError(
            f"The run in {run.path} was {kind}, and one history cannot mix virtual and real "
            f"seconds. {_resuming(run, stored)}"
        )
    job = identity(plan)
    if stored and (changed := differences(stored["job"], job)):
        listed = "\n".join(f"  - {each}" for each in changed[:10])
        raise ValueError(
            f"This is not the job that was trained in {run.path}, so it cannot be resumed:\n"
            f"{listed}\nChange that back, or use a new run directory."
        )
    return stored | venue.settings | {"job": job, "steps": plan.steps, "versions": _versions()}


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in "tapefleet", "numpy", "numba", "ray":
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _write_result(
    run: RunDirectory, plan: Plan, settings: dict[str, Any], standing: Standing, reason: str
) -> None:
    step = standing.best_step or standing.step
    checkpoint, model = Checkpoint(run.checkpoints.path(step)), plan.job.model
    keys = {name: WEIGHTS + name for name in model.named_weights()}
    keys |= {alias: keys[name] for alias, name in model.weight_aliases().items()}
    # The names of `state_dict`, without the copies that it would make of every table.
    persistent = set(model.load_state_dict({}, strict=False).missing_keys)
    keys |= {name: BUFFERS + name for name in model.named_buffers() if name in persistent}
    with replacing(run.weights_path, durable=run.durable) as partial:
        fingerprint = write_weights(partial, checkpoint, keys)
    result = {
        "fingerprint": fingerprint,
        "steps": standing.step,
        "weights_step": step,
        "stop_reason": reason,
        "metrics": standing.best_metrics or standing.metrics or {},
    }
    run.write_settings(settings | {"result": result})


def _resuming(run: RunDirectory, settings: dict[str, Any]) -> str:
    if "trial" in settings:
        return "Go on by running its sweep again."
    if "simulated" in settings:
        return f"Go on with simulate(job, run_dir={str(run.path)!r}, resume=True, ...)."
    if "source" in settings:
        return f"Go on with: tapefleet resume {shlex.quote(str(run.path))}"
    return f"Go on with train(job, run_dir={str(run.path)!r}, resume=True)."
