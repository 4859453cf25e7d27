"""`train`: where a job runs, and how it is watched. None of it changes a weight."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from numbers import Real
from typing import Any

from parameter_server.checks import require_whole_number
from tapes.devices import load_device
from workers.backends.in_process import InProcessBackend
from workers.backends.placement import Placement, available_memory, require_memory
from workers.driver.backend import Backend
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.job import Job
from workers.plan import Plan
from workers.result import Result
from workers.worker import arithmetic


def train(
    job: Job,
    *,
    workers: int | tuple[int, int] | None = None,
    servers: int | None = None,
    device: str = "cpu",
    address: str | None = None,
    transport: str = "auto",
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
    worker_resources: Mapping[str, float] | None = None,
    server_resources: Mapping[str, float] | None = None,
    slot_timeout: float | None = None,
) -> Result:
    """Train `job`, which is left as it was. See docs/reference.md for each argument."""
    placement = Placement.of(
        workers, servers, device, address, transport, worker_resources, server_resources
    )
    controls = checked_controls(on_step, checkpoint_every, slot_timeout, progress)
    return run_job(job, launcher_for(placement), controls, run_dir, resume=resume)


def checked_controls(
    on_step: Callable[[dict[str, Any]], object] | None = None,
    checkpoint_every: int | None = None,
    slot_timeout: float | None = None,
    progress: bool = True,
) -> Controls:
    if on_step is not None and not callable(on_step):
        raise TypeError(f"on_step must be a function, not {on_step!r}")
    if checkpoint_every is not None:
        require_whole_number("checkpoint_every", checkpoint_every, least=1)
    if slot_timeout is not None and not (isinstance(slot_timeout, Real) and slot_timeout > 0):
        raise ValueError(f"slot_timeout must be a positive number of seconds, not {slot_timeout!r}")
    return Controls(on_step, checkpoint_every, slot_timeout, progress)


def launcher_for(placement: Placement, **settings: Any) -> Launcher:
    def prepare(plan: Plan) -> AbstractContextManager[Backend]:
        if placement.most:
            from workers.backends.ray.launch import prepare_on_ray

            return prepare_on_ray(plan, placement)
        require_memory(plan, {"this machine": (available_memory(), plan.layout.shards)})
        arithmetic.tune_allocator()
        return nullcontext(InProcessBackend(plan, load_device(placement.device)))

    recorded = asdict(placement)
    return Launcher(placement.most, placement.servers, prepare, {"placement": recorded, **settings})
