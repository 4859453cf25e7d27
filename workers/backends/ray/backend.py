"""The backend whose servers and workers are Ray actors."""

import logging
import time
import warnings
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from operator import itemgetter
from typing import Any

import ray

from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import DRIVER, LEADER, Control, Report
from parameter_server.transport.actor import Channels, open_endpoint
from parameter_server.transport.channel import PeerAddress
from parameter_server.transport.waiting import CpuShare
from workers.backends.placement import Placement
from workers.backends.ray import liveness
from workers.backends.ray.actor_pool import ActorPool, PooledActor, SpawnConfig
from workers.backends.ray.actors import library_versions
from workers.backends.ray.capacity import Capacity
from workers.backends.ray.fetching import fetch_pickles
from workers.backends.ray.relays import Relays
from workers.driver import determinism
from workers.driver.backend import FETCH_SECONDS, Backend, Joined, Lost
from workers.plan import Plan
from workers.worker import arithmetic
from workers.worker.slot_state import State

_CHECK_SECONDS = 0.25
_GRACE_SECONDS = 5.0  # for the relays, and the workers beyond the least that have room
_FIRST_NOTICE_SECONDS = 15.0
_ABANDONED_SECONDS = 60.0  # in which a node may yet be added by hand

logger = logging.getLogger("tapefleet")


class RayBackend(Backend):
    """State: the actor pool and its relays, the driver's endpoint, this generation's servers and
    their addresses, the pool's events, warnings and error that the driver has yet to see, and the
    warnings given.
    """

    steps_ahead = 16

    def __init__(self, plan: Plan, placement: Placement, config: SpawnConfig) -> None:
        self._plan, self._placement, self._capacity = plan, placement, Capacity(placement)
        self._pool = ActorPool(plan, self._capacity, config, placement.most, self._on_pool_event)
        self._relays = Relays(plan, self._pool)
        node = ray.get_runtime_context().get_node_id()
        self._problems: deque[str] = deque()
        channels = Channels(placement.transport == "auto", config.actor_config.tcp)
        self._endpoint = open_endpoint(DRIVER, node, channels, self._problems.append)
        self._events: deque[Joined | Lost] = deque()
        self._error: Exception | None = None
        self._serving: list[PooledActor] = []  # this generation's servers
        self._peers: dict[str, PeerAddress] = {}
        self._worker_wait: Iterator[bool] = iter(())  # the wait for a worker, when all are lost
        self._signature = arithmetic.signature(plan.dtypes)
        self._warned: set[str] = set()
        self._awaits_first_loss = True

    def start(self) -> None:
        self._workers_to_wait_for(self._placement.least, waited=0)
        self._pool.start()
        self.is_concurrent = self._pool.has_room_for_snapshots

    def close(self) -> None:
        self._pool.close()
        self._endpoint.close()

    @property
    def workers(self) -> list[str]:
        up = [(info.node, each.address) for each in self._pool.workers() if (info := each.identity)]
        return [address for _, address in sorted(up, key=itemgetter(0))]

    @property
    def relays(self) -> dict[str, list[str]]:
        return self._relays.usable()

    def now(self) -> float:
        return time.monotonic()

    def wait_until_ready(self) -> None:
        is_first = not self._serving
        for _ in self._waiting(self._placement.least if is_first else 1):
            self._sleep()
        wanted = min(self._placement.most, self._capacity.workers_now()) if is_first else 0
        deadline = self.now() + _GRACE_SECONDS
        while len(self.workers) < wanted and self.now() < deadline:
            self._sleep()
        self._relays.tend()
        while is_first and self._relays.is_starting and self.now() < deadline:
            self._sleep()
        if not self._has(1):  # lost just now
            self.wait_until_ready()

    def begin(self, start: Start) -> None:
        self._relays.end()
        for worker in self._pool.workers() if self._serving else ():
            if worker.identity:
                _invoke(worker, "leave", self._endpoint.generation)
        self._serving = servers = self._pool.servers()
        self._peers, allocators = {}, dict[str, PooledActor]()
        for actor in servers:
            if not (info := actor.identity):
                raise Lost(actor.address, "died")
            self._warn_of_node(actor)
            self._peers[actor.address] = PeerAddress(actor.handle, info.node, info.listeners)
            allocators.setdefault(info.node, actor)
        segments = self._await(_invoke(actor, "allocate") for actor in allocators.values())
        memories = dict(zip(allocators, segments, strict=True))

        for group in servers[:1], servers[1:]:  # the leader first, as the others connect to it
            leader, peers = self._peers[LEADER], [self._peers[actor.address] for actor in group]
            tables = self._await(
                _invoke(actor, "begin", start, leader, memories[peer.node], self._cpu_share(actor))
                for actor, peer in zip(group, peers, strict=True)
            )
            for actor, peer, own in zip(group, peers, tables, strict=True):
                self._peers[actor.address] = peer._replace(tables=own)
        self._endpoint.begin(start.generation, {LEADER: self._peers[LEADER]})
        self._relays.begin(start.generation, self._peers)
        arithmetic.return_free_memory()

    def add_worker(self, worker: str, slot_states: dict[int, State]) -> None:
        if actor := self._pool.find(worker):
            self._warn_of_node(actor)
            generation, cpus = self._endpoint.generation, self._cpu_share(actor)
            _invoke(actor, "begin", generation, self._peers, slot_states, cpus)

    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        return self._await([_invoke(self._serving[shard], "call_shard", method, *arguments)])[0]

    def slot_states(self, worker: str, applied: int) -> dict[int, State]:
        if not (actor := self._pool.find(worker)):
            raise Lost(worker, "died")
        states: dict[int, State] = self._await([_invoke(actor, "slot_states", applied)])[0]
        return states

    def send(self, control: Control) -> None:
        self._endpoint.send({LEADER: [control]})

    def wait(self, seconds: float) -> list[Report | Joined | Lost]:
        deliveries = self._endpoint.receive(0 if self._events else self.now() + seconds)
        events = [message for each in deliveries for message in each.frame.messages]
        self._raise_errors()
        while self._problems:
            self._warn_once(self._problems.popleft())
        for event in events if self._awaits_first_loss else ():
            if isinstance(event, Report) and event.first_loss is not None:
                self._awaits_first_loss = False
                determinism.compare_with_worker(
                    self._plan, event.first_loss, self._placement.device
                )
                break
        while self._events:
            events.append(self._events.popleft())
        self._relays.tend()
        events += [actor.lost for actor in self._serving if actor.lost]
        if not next(self._worker_wait, False) and not self.workers:
            self._worker_wait = self._waiting(1)
        return events

    def replace(self, worker: str, cause: str) -> None:
        if actor := self._pool.find(worker):
            self._pool.lose(actor, cause)

    def processes(self) -> dict[str, list[dict[str, Any]]]:
        pool = self._pool
        kinds = {"workers": pool.workers(), "servers": pool.servers(), "relays": pool.relays()}
        return {
            kind: [
                {"pid": info.pid, "node": info.node, "name": actor.address, "host": info.host}
                for actor in actors
                if (info := actor.identity)
            ]
            for kind, actors in kinds.items()
        }

    def find_pickles(
        self, keys: Collection[bytes], seconds: float = FETCH_SECONDS
    ) -> dict[bytes, bytes]:
        actors = [actor.handle for actor in self._pool.members() if actor.identity]
        return fetch_pickles(actors, keys, seconds)

    def stack(self, address: str) -> str:
        with suppress(ray.exceptions.RayError):
            if actor := self._pool.find(address):
                return str(ray.get(_invoke(actor, "stack")[1], timeout=2))
        return "It does not answer."

    def is_compiling(self, worker: str) -> bool:
        actors = [each for each in (self._pool.find(worker), *self._serving) if each]
        calls = [_invoke(actor, "is_compiling")[1] for actor in actors]
        for answer in ray.wait(calls, num_returns=len(calls), timeout=_CHECK_SECONDS)[0]:
            with suppress(ray.exceptions.RayError):
                if ray.get(answer):
                    return True
        return False

    def _cpu_share(self, actor: PooledActor) -> CpuShare:
        """A node's servers work while its workers wait, so they divide those workers' CPUs."""
        capacity, members = self._capacity, self._pool.servers() + self._pool.workers()
        members = [each for each in members if each.identity]
        near = Counter(each.is_server for each in members if each.node == actor.node)
        workers, servers = near[False], near[True]
        # Ray's calls between nodes need the CPU and Python's lock, which spinning would take.
        may_spin = capacity.has_whole_cpus and workers + servers == len(members)
        if not actor.is_server:
            # Linux puts several servers on a CPU each only if those are idle.
            return CpuShare(capacity.worker_threads, may_spin and servers == 1, stays=may_spin)
        if self._plan.job.mode.staleness_bound:  # nobody waits
            return CpuShare(1)
        return CpuShare(max(capacity.threads_of(workers) // max(servers, 1), 1), may_spin)

    def _has(self, workers: int) -> bool:
        return len(self.workers) >= workers and all(m.identity for m in self._pool.servers())

    def _waiting(self, least: int) -> Iterator[bool]:
        """Yield until the servers and `least` workers are up. Log why it waits, or give up."""
        started = self.now()
        notice_at = _FIRST_NOTICE_SECONDS if self._capacity.workers_now() >= least else 0
        check_at = _ABANDONED_SECONDS if self._serving else 0.0
        while not self._has(least):
            if (waited := self.now() - started) >= check_at:
                least, check_at = self._workers_to_wait_for(least, waited), waited + 1
            if waited >= notice_at:
                notice_at = max(2 * notice_at, _FIRST_NOTICE_SECONDS)
                self._log_waiting(least)
            yield True

    def _on_pool_event(self, event: Joined | Lost | Exception | None) -> None:
        if isinstance(event, Joined | Lost):
            self._events.append(event)
        elif isinstance(event, Warning):
            self._problems.append(str(event))
        elif event:
            self._error = event
        self._endpoint.wake()

    def _raise_errors(self) -> None:
        liveness.check()
        if self._error:
            raise self._error

    def _sleep(self) -> None:
        time.sleep(0.02)
        self._raise_errors()

    def _await(self, calls: Iterable[tuple[PooledActor, Any]]) -> list[Any]:
        """The calls' results. The pool's heartbeats are the liveness check of this wait."""
        results = []
        for actor, reference in list(calls):
            while not ray.wait([reference], timeout=_CHECK_SECONDS)[0]:
                self._raise_errors()
                if actor.lost:
                    raise actor.lost
            try:
                results.append(ray.get(reference))
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError:
                raise self._pool.lose(actor, "died") from None
        return results

    def _workers_to_wait_for(self, least: int, waited: float) -> int:
        if shortfall := self._capacity.shortfall(least, self._plan.layout.shards):
            raise RuntimeError(shortfall)
        # Two runs that each hold some of the room would wait for each other for ever.
        is_crowded_out = 0 < len(self.workers) < least <= self._capacity.workers_now()
        if is_crowded_out and waited > _ABANDONED_SECONDS:
            logger.warning("The cluster is busy, so the run starts with the workers that it has.")
            return 1
        return least

    def _log_waiting(self, least: int) -> None:
        shards = self._plan.layout.shards
        servers = sum(bool(actor.identity) for actor in self._pool.servers())
        needs = {name: amount for name, amount in self._capacity.worker_needs.items() if amount}
        logger.warning(
            "Waiting for the cluster: %d of at least %d workers and %d of %d servers are up.%s",
            *(len(self.workers), least, servers, shards),
            f" Each worker needs {needs}, free or on a new node." if needs else "",
        )

    def _warn_of_node(self, actor: PooledActor) -> None:
        """Warn, once, if an actor's node has other arithmetic or too little shared memory."""
        info, ours = actor.identity, library_versions() | self._plan.model.libraries()
        assert info
        problems = [
            f"{info.host} has {name} {version} and the driver {ours[name]}, so the weights may "
            "differ in their last bits from run to run."
            for name, version in info.versions.items()
            if version != ours[name]
        ]
        if info.arithmetic != self._signature and not problems:
            problems.append(
                f"Arithmetic on {info.host} rounds differently from the driver's (another "
                "processor or BLAS), so the weights may differ in their last bits from run to run."
            )
        if info.shortage and info.host not in self._warned:
            self._warned.add(info.host)
            problems.append(
                f"Too little shared memory on {info.host}, so the run falls back to Ray calls, "
                f"which are slower: {info.shortage}."
            )
        for problem in problems:
            self._warn_once(problem)

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(problem, stacklevel=1)


def _invoke(actor: PooledActor, method: str, *arguments: Any) -> tuple[PooledActor, Any]:
    return actor, actor.handle.invoke.remote(method, *arguments)
