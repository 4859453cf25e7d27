"""One run: check the job, lock its directory, start the backend, train, and write the result."""

import copy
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
from functools import cache, partial
from importlib import metadata
from typing import Any

from parameter_server.optim.combining import rates_at
from workers.driver import determinism, preflight
from workers.driver.backend import Backend
from workers.driver.first_use import announcing_compilation
from workers.driver.progress import showing_progress
from workers.driver.reporter import Rates, Reporter
from workers.driver.result_writer import ResultWriter
from workers.driver.resume import CheckpointSelector
from workers.driver.supervisor import Controls, Supervisor
from workers.driver.warm_start import WarmStart
from workers.job import Job
from workers.plan import Plan
from workers.result import Result
from workers.runs.captured import optimizers_of
from workers.runs.directory import NO_PROCESSES, RunDirectory, state_after
from workers.runs.events import events_after
from workers.runs.history import check_history
from workers.runs.identity import differences, identity, warn_of_changes, with_corrected_data
from workers.system import logger
from workers.system.signals import Interrupts
from workers.system.streams import forgiving_streams
from workers.system.urls import locate
from workers.worker import arithmetic
from workers.worker.seeding import keeping_spare_normal, seeded_globals


@dataclass(frozen=True)
class Launcher:
    """Where a job runs: how to make its backend."""

    workers: int  # the most there will be
    servers: int | None
    prepare: Callable[[Plan], AbstractContextManager[Backend]]
    """Refuses a plan that it cannot run. Nothing starts until its result is entered."""
    settings: dict[str, Any] = field(default_factory=dict)  # for run.json
    copy: Callable[[Any], Any] = copy.deepcopy  # as an object is copied on its way to an actor
    compile: bool = False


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
    if controls.tensorboard:
        raise ValueError("tensorboard=True needs a run_dir to write the event files in.")
    temporary = RunDirectory(tempfile.mkdtemp(prefix="tapefleet-"), durable=False)
    try:
        result = _run_job(job, launcher, controls, temporary, resume=False)
    except BaseException:
        shutil.rmtree(temporary.path, ignore_errors=True)
        raise
    weakref.finalize(result, shutil.rmtree, temporary.path, ignore_errors=True)
    return result


def _run_job(
    job: Job, launcher: Launcher, controls: Controls, run: RunDirectory, *, resume: bool
) -> Result:
    with ExitStack() as stack:
        stack.enter_context(forgiving_streams(only_closed=True))
        stack.enter_context(announcing_compilation(enabled=controls.progress))
        stack.enter_context(arithmetic.one_thread())
        stack.enter_context(keeping_spare_normal())
        with seeded_globals():
            job.check()
        # A new directory is made only for a job that has passed its checks.
        if existed := run.path.exists():
            stack.enter_context(run.locked())
        stored = _stored_settings(run, resume=resume)
        with seeded_globals():  # a data set is read here, and may draw random numbers
            own = copy.copy(job)
            if controls.on_step:  # which must not reach the optimizers, as it cannot on an actor
                own.optimizer, own.mode = launcher.copy((job.optimizer, job.mode))
            if warm_start := _warm_start(job, run, stored):
                own.model = warm_start.model()
            plan = _plan(own, launcher, stored)
            settings = _settings(plan, launcher, run, stored)
            settings |= {"warm_start": warm_start.record} if warm_start else {}
            settings["tensorboard"] = controls.tensorboard
        preflight.check(plan)
        preflight.check_plateaus(own, launcher.copy(optimizers_of(own)))
        if controls.on_step:
            watched = determinism.warning_of_changes(job, plan, controls.on_step)
            controls = replace(controls, on_step=stack.enter_context(watched))
        launch = launcher.prepare(plan)
        if not existed:
            stack.enter_context(run.locked())
            _stored_settings(run, resume=False)  # another driver may have been quicker
        # A schedule may keep state, so the rates for the history are asked of a copy.
        rates = partial(rates_at, launcher.copy(own.optimizer))
        _supervise(plan, launch, controls, run, settings, warm_start, rates)
        untrained = plan.model
        return Result(run, lambda: untrained)


def _supervise(
    plan: Plan,
    launch: AbstractContextManager[Backend],
    controls: Controls,
    run: RunDirectory,
    settings: dict[str, Any],
    warm_start: WarmStart | None,
    rates: Rates,
) -> None:
    """The result is written before the backend is closed, so a hung shutdown costs no weights."""
    writer = ResultWriter(run, plan, settings)
    selector = CheckpointSelector(run, plan, writer)
    start, checkpoint = selector.start()
    check_history(run, start.step)
    with Interrupts() as interrupts, ExitStack() as stack:
        if reason := start.stop_reason(plan.steps, plan.job.best):  # nothing is left to train
            if controls.tensorboard:
                events_after(start.step, run)
            writer.write(start, reason)
            status = {name: value for name, value in run.status().items() if name != "error"}
            status |= {"state": "finished", "step": start.step, "steps": plan.steps}
            run.write_status(status | NO_PROCESSES)
            return
        if warm_start and not checkpoint:
            warm_start.open()
        stack.enter_context(_advising_to_resume(run, settings))
        backend = stack.enter_context(launch)
        stack.enter_context(forgiving_streams())
        progress = stack.enter_context(showing_progress(plan.steps, enabled=controls.progress))
        events = events_after(start.step, run) if controls.tensorboard else None
        run.write_settings(settings)
        if warm_start:
            warm_start.save_frozen()
        reporter = Reporter(plan, backend, run, rates, progress, controls.on_step, events)

        def request_stop() -> bool:
            reporter.is_interrupted = True
            return run.durable and reporter.step > start.step and bool(backend.workers)

        interrupts.request_stop = request_stop
        try:
            supervisor = Supervisor(plan, backend, run, reporter, controls, warm_start)
            state, reason = supervisor.run(checkpoint, selector)
            # Like any other failure, one of `on_step` leaves an earlier result as it was.
            if not (reporter.failure and reason == "interrupted" and writer.record):
                writer.write(state, reason)
            if reason == "interrupted":
                saved = max(run.checkpoints.steps(), default=0)  # a step that overflowed is not
                logger.warning("Saved step %s. %s", f"{saved:,}", run.how_to_resume(settings))
            if reporter.failure:
                raise reporter.failure
        except BaseException as error:
            with suppress(OSError):  # a full disk is already being reported
                is_failure = isinstance(error, Exception)
                more = {"error": f"{type(error).__name__}: {error}"} if is_failure else {}
                reporter.write_status("failed" if is_failure else "stopped", **more)
            raise
        finally:
            interrupts.request_stop = lambda: False  # nothing is left to save
        reporter.write_status(state_after(reason))


@contextmanager
def _advising_to_resume(run: RunDirectory, settings: dict[str, Any]) -> Iterator[None]:
    """A backend raises a plain `ConnectionError` when Ray itself has died or frozen."""
    try:
        yield
    except ConnectionError as error:
        if type(error) is ConnectionError and run.durable and run.holds_a_run:
            error.args = (f"{str(error).rstrip('.')}. {run.how_to_resume(settings)}",)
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


def _warm_start(job: Job, run: RunDirectory, stored: dict[str, Any]) -> WarmStart | None:
    record = stored.get("warm_start")
    if stored and (record is None) != (job.warm_start is None):
        was, now = record["path"] if record else "absent", job.warm_start or "absent"
        raise _refusal(run, stored, [f"warm_start was {was} and is now {locate(now)}"])
    return None if job.warm_start is None else WarmStart(job, run, record)


def _refusal(run: RunDirectory, stored: dict[str, Any], changed: list[str]) -> ValueError:
    listed, path = "\n".join(f"  - {each}" for each in changed[:10]), str(run.path)
    if "torch" in stored.get("versions", {}) and any(x.count("frozen with") > 1 for x in changed):
        listed += (
            "\nFrozen parameters and large buffers come from the module. If they are random, "
            "torch.manual_seed must come before it is made, as in the first run."
        )
    how = f"--warm-start {shlex.quote(path)}" if "source" in stored else f"Job(warm_start={path!r})"
    return ValueError(
        f"This is not the job that was trained in {path}, so it cannot be resumed:\n{listed}\n"
        f"Change that back, or use a new run directory. To go on there from this run's weights "
        f"and optimizer state, with other data or settings, give {how}."
    )


def _plan(job: Job, launcher: Launcher, stored: dict[str, Any]) -> Plan:
    recorded = stored.get("job", {}).get("micro_batches")
    slots = int(job.micro_batches or recorded or min(max(launcher.workers, 1), job.batch_size))
    if launcher.workers > slots and not job.mode.staleness_bound:
        warnings.warn(
            f"A step has {slots} slot(s) (micro_batches), so {launcher.workers - slots} of the "
            f"{launcher.workers} workers will sit idle.",
            stacklevel=5,
        )
    return Plan(job, slots, launcher.servers, launcher.workers, compile=launcher.compile)


def _settings(
    plan: Plan, launcher: Launcher, run: RunDirectory, stored: dict[str, Any]
) -> dict[str, Any]:
    if stored and ("simulated" in stored) != ("simulated" in launcher.settings):
        kind = "simulated" if "simulated" in stored else "real"
        raise ValueError(
            f"The run in {run.path} was {kind}, and one history cannot mix virtual and real "
            f"seconds. {run.how_to_resume(stored)}"
        )
    given = identity(plan, stored)
    if stored and (changed := differences(with_corrected_data(stored, given, plan.job), given)):
        raise _refusal(run, stored, changed)
    if stored:
        warn_of_changes(stored, given)
    return stored | launcher.settings | given | {"versions": _versions() | plan.model.libraries()}


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in "tapefleet", "numpy", "numba", "ray":
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
