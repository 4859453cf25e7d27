"""Keeps a relay on each node that has several workers and a shard elsewhere, and connects it."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import ray

from parameter_server.protocol.relay import is_worthwhile
from parameter_server.transport.channel import PeerAddress
from workers.backends.ray.actor_pool import ActorPool, PooledActor
from workers.backends.ray.actors import RelayAddress
from workers.plan import Plan
from workers.system import logger

_BEGIN_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 300.0


@dataclass
class _Joining:
    """A relay's call to join this generation, and the workers that have been told of it since."""

    call: Any
    workers: list[str] = field(default_factory=list)


class Relays:
    """Training never waits for a relay: without one, a node's workers reach the shards directly.

    State: each node's newest relay, how many it has had and when it may have another; and, for
    this generation, the servers and each relay's connections.
    """

    def __init__(self, plan: Plan, pool: ActorPool) -> None:
        self._pool, self._is_wanted = pool, is_worthwhile(plan.server_config)
        self._newest: dict[str, PooledActor] = {}
        self._spawned: Counter[str] = Counter()
        self._next_spawn_at: dict[str, float] = {}
        self._generation, self._numbers = 0, itertools.count()
        self._servers: dict[str, PeerAddress] = {}
        self._joining: dict[PooledActor, _Joining] = {}

    @property
    def is_starting(self) -> bool:
        return any(not (each.identity or each.lost) for each in self._newest.values())

    def usable(self) -> dict[str, list[str]]:
        """Each relay that answers, with its workers."""
        return {
            relay.address: list(joining.workers)
            for relay, joining in self._joining.items()
            if relay.is_answering and not relay.lost and len(joining.workers) > 1
        }

    def end(self) -> None:
        """The generation is over, so its servers must not be given to another relay."""
        self._servers, self._joining = {}, {}

    def begin(self, generation: int, servers: dict[str, PeerAddress]) -> None:
        self._generation, self._servers = generation, servers
        self.tend()

    def tend(self) -> None:
        """Start the relays that are missing, end those without workers, and connect the rest."""
        self._joining = {relay: each for relay, each in self._joining.items() if not relay.lost}
        near = defaultdict(list)
        for worker in self._pool.workers() if self._is_wanted else ():
            if worker.identity:
                near[worker.identity.node].append(worker)
        shard_nodes = {server.node for server in self._pool.servers() if server.node}
        for node, workers in near.items():
            relay = self._newest.get(node)
            if relay and not relay.lost:
                self._connect(relay, workers)
            elif len(workers) > 1 and shard_nodes - {node}:
                self._spawn(node)
        for node in self._newest.keys() - near.keys():  # or an autoscaler would keep the node
            self._pool.retire(self._newest.pop(node))

    def _spawn(self, node: str) -> None:
        """Each time after a longer pause, as that node may have no room for one."""
        if (now := time.monotonic()) >= self._next_spawn_at.get(node, now):
            self._next_spawn_at[node] = now + min(self._spawned[node] ** 2, _LONGEST_PAUSE_SECONDS)
            self._spawned[node] += 1
            if (before := self._newest.get(node)) and not before.identity:
                logger.warning("%s, so its node's workers go on without one.", before.lost)
            self._newest[node] = self._pool.spawn_relay(node, before)

    def _connect(self, relay: PooledActor, workers: Iterable[PooledActor]) -> None:
        if not (self._servers and (info := relay.identity)):
            return
        if is_new := relay not in self._joining:
            call = relay.handle.invoke.remote("begin", self._generation, self._servers)
            self._joining[relay] = _Joining(call)
        joining = self._joining[relay]
        # A relay turns away the workers of a generation that it has not begun.
        if joining.call and not ray.wait([joining.call], timeout=_BEGIN_SECONDS * is_new)[0]:
            return
        joining.call, peer = None, PeerAddress(relay.handle, info.node, info.listeners)
        for worker in workers:
            if worker.address not in joining.workers:
                address = RelayAddress(next(self._numbers), self._generation, relay.address, peer)
                worker.handle.invoke.remote("use_relay", address)
        joining.workers = [worker.address for worker in workers]
