"""`train`: picks the backend and hands the job to the driver. No argument changes a weight."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from typing import Any

from tapes.devices import load_device
from tapes.devices.threads import using_threads
from workers.backends.in_process import InProcessBackend
from workers.backends.placement import Placement, available_memory, require_memory
from workers.backends.ray import pickling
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
    compile: bool = False,
    threads: int | None = None,
    tensorboard: bool = False,
) -> Result:
    """Train `job`, which is left as it was. See docs/reference.md for each argument."""
    resources = worker_resources, server_resources
    placement = Placement.of(
        workers, servers, device, address, transport, *resources, compile, threads
    )
    controls = Controls(on_step, checkpoint_every, slot_timeout, progress, tensorboard)
    return run_job(job, launcher_for(placement), controls, run_dir, resume=resume)


def launcher_for(placement: Placement, **settings: Any) -> Launcher:
    """Ray, or this process if there are no workers. `settings` go into run.json."""

    def prepare(plan: Plan) -> AbstractContextManager[Backend]:
        if placement.most:
            from workers.backends.ray.launch import prepare_on_ray

            return prepare_on_ray(plan, placement)
        require_memory(plan, {"this machine": (available_memory(), plan.layout.shards)})
        arithmetic.tune_allocator()
        return _in_process(InProcessBackend(plan, load_device(placement.device)), placement)

    recorded = {"placement": asdict(placement), **settings}
    return Launcher(
        placement.most, placement.servers, prepare, recorded, pickling.copied, placement.compile
    )


@contextmanager
def _in_process(backend: Backend, placement: Placement) -> Iterator[Backend]:
    with using_threads(placement.worker_threads(reserved=None)):
        yield backend
