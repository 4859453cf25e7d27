"""The Ray that a run uses: the one already there, a cluster's, or a private one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from workers.backends.ray import liveness
from workers.system.process_state import SharedContext, environment

_session = SharedContext()


def is_private(address: str | None) -> bool:
    """Whether a run would start a Ray of its own. One under `ray job submit` has its cluster's."""
    return not (address or _is_initialised() or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ)


def is_started_here(address: str | None) -> bool:
    """Whether this process will start the run's Ray, or has started it."""
    if not _is_initialised():
        return is_private(address)
    from workers.backends.ray import internals

    return internals.is_head()


@contextmanager
def ray_session(address: str | None = None, cpus: int | None = None) -> Iterator[None]:
    """Runs that overlap share one Ray. One that the user initialised is left running."""
    with _session.use(partial(_opened, address, cpus)):
        from workers.backends.ray.joining import require_same_cluster

        liveness.check()
        require_same_cluster(address)
        yield


@contextmanager
def _opened(address: str | None, cpus: int | None) -> Iterator[None]:
    with environment({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}):  # read at Ray's import
        from workers.backends.ray import internals, joining, private

    internals.require_usable()
    liveness.failure, liveness.is_ray_worker = None, internals.is_worker()
    with internals.no_auto_start():
        if _is_initialised():
            yield
        else:
            is_own = is_private(address)
            with private.private_ray(cpus) if is_own else joining.joined(address or "auto"):
                yield


def _is_initialised() -> bool:
    ray = sys.modules.get("ray")  # which another thread may be importing just now
    return bool(ray and hasattr(ray, "is_initialized") and ray.is_initialized())
