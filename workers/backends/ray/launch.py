"""From a plan to a `RayBackend`."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from parameter_server.transport.tcp import TcpSettings, users_ports
from tapes.devices import load_device
from workers.backends.placement import Placement, available_memory, require_memory
from workers.backends.ray import liveness, pickling, shipping
from workers.backends.ray.session import is_private, is_started_here, ray_session
from workers.driver.backend import Backend
from workers.plan import Plan
from workers.system.packages import refuse_shadows
from workers.worker import arithmetic

_SLOWEST_PUT = 10e6  # bytes a second


def prepare_on_ray(plan: Plan, placement: Placement) -> AbstractContextManager[Backend]:
    """Refuses what it can without Ray, which starts only when the result is entered."""
    if is_private(placement.address):
        load_device(placement.device)
        require_memory(plan, {"this machine": (available_memory(), plan.layout.shards)})
    ports = users_ports()
    return _launch(plan, placement, ports, *_pack(plan, placement))


def _pack(plan: Plan, placement: Placement) -> tuple[pickling.Payload, pickling.Payload]:
    pack = partial(pickling.pack, across_nodes=not is_started_here(placement.address))
    try:
        return pack(plan), pack(plan.server_config)
    except Exception as error:
        raise pickling.unpicklable(plan.job, error) from None


@contextmanager
def _launch(
    plan: Plan,
    placement: Placement,
    ports: range,
    for_workers: pickling.Payload,
    for_servers: pickling.Payload,
) -> Iterator[Backend]:
    with ray_session(placement.address), ExitStack() as stack:
        import ray

        from workers.backends.ray import internals
        from workers.backends.ray.actor_pool import SpawnConfig
        from workers.backends.ray.actors import ActorConfig
        from workers.backends.ray.backend import RayBackend
        from workers.backends.ray.capacity import Capacity, live_nodes

        if internals.puts_current_folder_first():
            refuse_shadows(Path.cwd())
        if placement.transport == "tcp" or len(live_nodes()) > 1:
            plan.lay_out_for_network(len(Capacity(placement).worker_nodes()))
            del for_workers, for_servers  # they hold the layout for one machine
            for_workers, for_servers = _pack(plan, placement)
        runtime_env, search_path = None, list(map(os.path.abspath, sys.path))
        if not internals.is_head() or len(live_nodes()) > 1:
            inherited = ray.get_runtime_context().runtime_env.get("py_modules", [])
            shipped = stack.enter_context(shipping.shipped_code())
            runtime_env = {
                "py_modules": [*shipped, *inherited],
                "env_vars": internals.INLINE_FRAMES | arithmetic.ACTOR_VARIABLES,
            }
            search_path = []
        actor_config = ActorConfig(
            placement.device,
            plan.layout.nbytes * (1 + placement.least) if placement.transport == "auto" else None,
            _tcp_settings(plan, placement.transport, ports),
            plan.dtypes,
            search_path,
            {name: value for name, value in os.environ.items() if name.startswith("CUPY_")},
        )
        config = SpawnConfig(actor_config, _put(for_workers), _put(for_servers), runtime_env)
        del for_workers, for_servers  # which may hold contiguous copies of the data
        with closing(RayBackend(plan, placement, config)) as backend:
            backend.start()
            yield backend


def _tcp_settings(plan: Plan, transport: str, ports: range) -> TcpSettings | None:
    from workers.backends.ray import joining, private

    is_forced = transport == "tcp"
    if transport == "ray" or (private.current and not is_forced):  # one node needs no open port
        return None
    if joining.uses_tls():
        if is_forced:
            warnings.warn(
                "Ray's TLS is on and the TCP channel is not encrypted, so the run uses Ray calls.",
                stacklevel=1,
            )
        return None
    limits = TcpSettings.for_model(plan.layout.nbytes, plan.server_config.slots)
    return limits._replace(ports=ports, within_node=is_forced)


def _put(payload: pickling.Payload) -> Any:
    import ray

    size = len(payload.pickled) + sum(array.nbytes for array in payload.arrays)
    seconds = liveness.ANSWER_SECONDS + size / _SLOWEST_PUT
    return liveness.bounded(partial(ray.put, payload), seconds)
