"""The processes that a run asks for, and what each needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
import psutil

from parameter_server.checks import require_whole_number
from parameter_server.storage.weights import state_copies
from tapes.devices import cgroups, load_device
from tapes.devices.threads import allowed_cpus, available_cpus
from workers.plan import Plan
from workers.worker import arithmetic

MOST_DEFAULT_WORKERS = 8


@dataclass(frozen=True)
class Placement:
    least: int
    most: int
    servers: int | None
    device: str
    address: str | None
    transport: str
    worker_resources: dict[str, float]
    server_resources: dict[str, float]
    compile: bool
    threads: int | None

    @classmethod
    def of(
        cls,
        workers: int | tuple[int, int] | None = None,
        servers: int | None = None,
        device: str = "cpu",
        address: str | None = None,
        transport: str = "auto",
        worker_resources: Mapping[str, float] | None = None,
        server_resources: Mapping[str, float] | None = None,
        compile: bool = False,
        threads: int | None = None,
    ) -> Self:
        """Check `train`'s arguments, and fill in their defaults."""
        if device != "cuda":  # which the driver itself need not have
            load_device(device)
        if workers is None:
            workers = 1 if device == "cuda" else min(available_cpus(), MOST_DEFAULT_WORKERS)
        if isinstance(workers, tuple | list):
            if len(workers) != 2:
                raise ValueError(f"workers must be a number or (least, most), not {workers!r}")
            least, most = workers
            require_whole_number("The least number of workers", least, least=1)
            require_whole_number("The most workers", most, least=least)
        else:
            require_whole_number("workers", workers, least=0)
            least = most = workers
        if servers is not None:
            require_whole_number("servers", servers, least=1)
        if threads is not None:
            require_whole_number("threads", threads, least=1)
        if not isinstance(compile, bool | np.bool_):
            raise TypeError(f"compile must be True or False, not {compile!r}")
        if transport not in ("auto", "tcp", "ray"):
            raise ValueError(f"transport must be 'auto', 'tcp' or 'ray', not {transport!r}")
        if address is not None and not (isinstance(address, str) and address):
            raise ValueError(f"address must be 'auto' or HOST:PORT, not {address!r}")
        if address is not None and not most:
            raise ValueError("workers=0 runs in this process, so it cannot be given an address.")
        return cls(
            int(least),
            int(most),
            None if servers is None else int(servers),
            device,
            address,
            transport,
            _resources("worker_resources", worker_resources),
            _resources("server_resources", server_resources),
            bool(compile),
            None if threads is None else int(threads),
        )

    def worker_threads(self, reserved: float | None) -> int:
        """`reserved` is a worker's CPUs on a cluster. With None, the workers share this machine."""
        share = available_cpus() // max(self.most, 1) if reserved is None else reserved
        return self.threads or max(int(min(share, arithmetic.users_thread_limit())), 1)


def _resources(argument: str, given: Mapping[str, float] | None) -> dict[str, float]:
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(amount, Real) and amount >= 0
        for name, amount in given.items()
    ):
        raise ValueError(
            f"{argument} must give an amount for each name, as in {{'CPU': 2, 'GPU': 0.5}}, "
            f"not {given!r}"
        )
    return {name: float(amount) for name, amount in given.items()}


def has_cpu_quota() -> bool:
    """Whether this process can use up its CPU time while some of its CPUs are idle."""
    return cgroups.cpu_limit() < allowed_cpus()


def available_memory() -> int:
    return int(min(psutil.virtual_memory().available, cgroups.memory_limit()))


def require_memory(plan: Plan, nodes: Mapping[str, tuple[int, int]]) -> None:
    """`nodes` has each node's free bytes and number of shards."""
    layout, optimizer = plan.layout, plan.server_config.optimizer

    def copies(name: str) -> int:
        return state_copies(optimizer, name) + bool(plan.job.ema)

    sizes = {
        # The state of a float16 weight is float32.
        name: spec.nbytes + spec.size * max(spec.dtype.itemsize, 4) * copies(name)
        for name, spec in (layout.dense | layout.tables).items()
    }
    for node, (available, shards) in nodes.items():
        if (needed := sum(sizes.values()) * shards // layout.shards) > available:
            largest = max(sizes, key=sizes.__getitem__)
            raise MemoryError(
                f"The weights do not fit: {shards} of {layout.shards} server shard(s) need "
                f"{needed / 1e9:,.1f} GB on {node}, which has {available / 1e9:,.1f} GB free. The "
                f"largest is {largest!r}, {sizes[largest] / 1e9:,.1f} GB with its optimizer state. "
                "Use more servers on more nodes, a smaller table, or an optimizer with less state."
            )
