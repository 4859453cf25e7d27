"""`simulate`: any number of virtual workers, in one process."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, fields
from numbers import Real
from typing import Any

from parameter_server.checks import require_whole_number
from workers.backends.ray import pickling
from workers.backends.simulated import Conditions, SimulatedBackend
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.job import Job
from workers.result import Result


def simulate(
    job: Job,
    *,
    workers: int,
    servers: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_step: Callable[[dict[str, Any]], object] | None = None,
    checkpoint_every: int | None = None,
    progress: bool = False,
    tensorboard: bool = False,
    **conditions: Any,
) -> Result:
    """Train `job` for real, on a virtual cluster. docs/experiments.md lists the `conditions`."""
    controls = Controls(on_step, checkpoint_every, None, progress, tensorboard)
    launcher = virtual_launcher(workers, servers, conditions)
    return run_job(job, launcher, controls, run_dir, resume=resume)


def virtual_launcher(
    workers: int, servers: int | None, conditions: dict[str, Any], **settings: Any
) -> Launcher:
    require_whole_number("workers", workers, least=1)
    if servers is not None:
        require_whole_number("servers", servers, least=1)
    known = [each.name for each in fields(Conditions)]
    if unknown := conditions.keys() - known:
        raise TypeError(
            f"simulate has no {unknown.pop()!r}. Its conditions are {', '.join(known)}."
        )
    cluster = Conditions(**conditions)
    if not isinstance(cluster.stragglers, dict) or not all(
        worker in range(workers) and isinstance(factor, Real) and float(factor) > 0
        for worker, factor in cluster.stragglers.items()
    ):
        raise ValueError(
            f"stragglers says how many times as slow workers 0 to {workers - 1} are, as in "
            f"{{0: 5}}, not {cluster.stragglers!r}"
        )
    return Launcher(
        workers,
        servers,
        lambda plan: nullcontext(SimulatedBackend(plan, workers, cluster)),
        {"simulated": {"workers": workers, "servers": servers, **asdict(cluster)}, **settings},
        pickling.copied,
    )
