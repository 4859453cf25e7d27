"""What a cluster has room for, now and at its largest."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

import ray

from tapes.devices.threads import available_cpus
from workers.backends.placement import (
    Placement,
    available_memory,
    has_cpu_quota,
    require_memory,
)
from workers.backends.ray import internals, liveness, private
from workers.backends.ray.internals import Growth
from workers.plan import Plan

Resources: TypeAlias = Mapping[str, float]

_UNLIMITED = 1 << 20
_AUTOSCALER_SECONDS = 20.0  # four of its rounds: if it has begun no node by then, it never will


def live_nodes() -> dict[str, dict[str, Any]]:
    """The driver's node comes first: it is the least likely to be taken away."""
    own = ray.get_runtime_context().get_node_id()
    known = liveness.bounded(ray.nodes)
    nodes = sorted((node for node in known if node["Alive"]), key=lambda n: n["NodeID"] != own)
    if not nodes or nodes[0]["NodeID"] != own:
        raise ConnectionError(
            "The raylet of this node has died, and the run cannot go on without it."
        )
    return {node["NodeID"]: node for node in nodes}


class Capacity:
    """What each actor needs. State: when the autoscaler was asked, and how long to wait for it."""

    def __init__(self, placement: Placement) -> None:
        # A server works while the workers wait for it, so it takes no CPU of its own.
        self.server_needs = {"CPU": 0, **placement.server_resources}
        self.worker_needs = {"CPU": placement.threads or 1, **_gpu_share(placement)}
        self.worker_needs |= placement.worker_resources
        reserved = None if private.current else self.worker_needs["CPU"]
        self.worker_threads = placement.worker_threads(reserved)
        self._worker_cpus = available_cpus() / placement.most if reserved is None else reserved
        if private.current:  # it has room for any number, as runs in other threads may share it
            self.server_needs["CPU"] = self.worker_needs["CPU"] = 0
        self._least = placement.least
        self._first_asked_at = time.monotonic()
        self._asked_at = self._wait_until = -math.inf

    @property
    def has_whole_cpus(self) -> bool:
        """Whether each of a worker's threads has a CPU, whose idle time is of no use to others."""
        return self._worker_cpus >= self.worker_threads and not has_cpu_quota()

    def threads_of(self, workers: int) -> int:
        """How many threads of that many workers can run at once."""
        return int(workers * min(self.worker_threads, self._worker_cpus) + 1e-9)

    def workers_now(self, servers: int = 0) -> int:
        """How many fit on today's nodes beside that many servers, were no other run there."""
        offers = [dict(offer) for offer in _offers()]
        for _ in range(servers if offers else 0):
            roomiest = max(offers, key=lambda offer: _fitting(self.server_needs, offer))
            for name, amount in self.server_needs.items():
                roomiest[name] = max(roomiest.get(name, 0) - amount, 0)
        return sum(_fitting(self.worker_needs, offer) for offer in offers)

    def shortfall(self, workers: int, servers: int) -> str | None:
        """What is needed and what is there, if that is too little and the cluster cannot grow.

        An autoscaler answers only to actors that wait for room, so ask again while they do.
        """
        offers = _offers()
        room = sum(_fitting(self.server_needs, offer) for offer in offers)
        kind, count, needs = "server", servers, self.server_needs
        if room >= servers:
            room = self.workers_now(servers)
            kind, count, needs = "worker", workers, self.worker_needs
        if room >= count or self._may_grow():
            return None
        needs = {name: amount for name, amount in needs.items() if amount}
        total = {name: sum(offer.get(name, 0) for offer in offers) for name in needs}
        if total.get("GPU") == 0:
            fix = "Add a node with a GPU, or use device='cpu'."
        elif not room:
            also = " or threads" * (kind == "worker" and self.worker_threads > 1)
            fix = f"Ask for less in {kind}_resources{also}, or add a node that has it."
        elif kind == "worker":
            fix = f"Ask for fewer (workers=(1, {workers}) takes what there is), or add nodes."
        else:
            fix = "Ask for fewer, or add nodes."
        return (
            f"{count} {kind}(s) need {_listed(needs, count)}, but the cluster has {_listed(total)} "
            f"on {len(offers)} node(s), which leaves room for {room}, and cannot grow to that. "
            f"{fix}"
        )

    def _may_grow(self) -> bool:
        state, now = _growth(), time.monotonic()
        is_new_question = now - self._asked_at > _AUTOSCALER_SECONDS
        is_starting = state is Growth.UNKNOWN and now - self._first_asked_at < _AUTOSCALER_SECONDS
        if state is Growth.UNDER_WAY or is_new_question or is_starting:
            self._wait_until = now + _AUTOSCALER_SECONDS
        self._asked_at = now
        return state is not Growth.NEVER and now < self._wait_until

    def worker_nodes(self) -> list[str]:
        """The fewest nodes that hold the least workers, without those that can take no shard."""
        nodes = {} if _trial_resources() is not None else live_nodes()
        room = {node: _fitting(self.worker_needs, nodes[node]["Resources"]) for node in nodes}
        found, left = [], self._least
        for node in sorted(room, key=lambda node: -room[node]):
            if left > 0 and room[node] and _fitting(self.server_needs, nodes[node]["Resources"]):
                found.append(node)
            left -= room[node]
        return found

    def server_node(self, taken: Iterable[str], suspects: Collection[str], of: int) -> str | None:
        """For one `of` that many shards: the node with the fewest, of those that can take one.

        Shards that are spread go beside the workers, whose links then carry pushes both ways. A
        lone shard stays on the driver's node.
        """
        shards, nodes = Counter(taken), live_nodes()
        beside = self.worker_nodes() if of > 1 else []
        able = [n for n in nodes if _fitting(self.server_needs, nodes[n]["Resources"]) > shards[n]]
        if len(beside) > 1:
            able.sort(key=lambda node: node not in beside)
        return min(able, key=lambda node: (node in suspects, shards[node]), default=None)


def require_server_memory(plan: Plan, server_nodes: list[str | None]) -> None:
    nodes, own = live_nodes(), ray.get_runtime_context().get_node_id()
    room = {
        f"node {nodes[node]['NodeManagerAddress']} ({node[:8]})": (
            available_memory() if node == own else int(nodes[node]["Resources"].get("memory", 0)),
            shards,
        )
        for node, shards in Counter(server_nodes).items()
        if node in nodes
    }
    require_memory(plan, room)


def _gpu_share(placement: Placement) -> dict[str, float]:
    if placement.device != "cuda":
        return {}
    gpus = int(sum(offer.get("GPU", 0) for offer in _offers()))
    sharers = math.ceil(placement.least / gpus) if gpus and _growth() is Growth.NEVER else 1
    return {"GPU": math.floor(1e4 / sharers) / 1e4}


def _trial_resources() -> list[Resources] | None:
    """In a Ray Tune trial, what its actors may use: each placement-group bundle but the first."""
    group = ray.util.get_current_placement_group()
    if group and ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
        return list(group.bundle_specs[1:])
    return None


def _offers() -> list[Resources]:
    trial = _trial_resources()
    return [node["Resources"] for node in live_nodes().values()] if trial is None else trial


def _growth() -> Growth:
    is_fixed = _trial_resources() is not None or internals.is_head()
    return Growth.NEVER if is_fixed else liveness.bounded(internals.growth)


def _fitting(needs: Resources, offer: Resources) -> int:
    counts = (int(offer.get(name, 0) / amount + 1e-9) for name, amount in needs.items() if amount)
    return min(counts, default=_UNLIMITED)


def _listed(resources: Resources, times: int = 1) -> str:
    return " and ".join(f"{amount * times:g} {name}" for name, amount in resources.items())
