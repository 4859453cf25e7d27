"""A run's actors: started, watched from a thread, and replaced when they die or freeze."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from parameter_server.protocol import errors
from parameter_server.protocol.messages import is_relay, relay_address, server_address
from parameter_server.transport.actor import HEARTBEAT_SECONDS
from workers.backends.ray import internals, liveness, private
from workers.backends.ray.actors import Actor, ActorConfig, ActorInfo
from workers.backends.ray.capacity import Capacity, live_nodes, require_server_memory
from workers.backends.ray.fetching import fetch_pickles
from workers.driver.backend import Joined, Lost
from workers.plan import Plan

_ROUND_SECONDS = 0.5
_SUSPECT_SECONDS = 90.0  # Ray itself takes over a minute to give up on a silent node
_REMOTE_SILENCE_SECONDS = 12.0
_START_SECONDS = 30.0  # then doubling, as an actor may merely be waiting for room
_PRIVATE_START_SECONDS = 4.0
_FAILED_STARTS = 8
_PING_SECONDS = 5.0
_SHUTDOWN_SECONDS = 5.0

_RemoteActor: Any = ray.remote(Actor)


@dataclass(eq=False)
class PooledActor:
    """The driver's record of one actor. `silence` is the seconds since it last answered."""

    address: str
    is_server: bool
    handle: Any
    pending: Any  # the call to await: its start, and from then on a heartbeat
    node: str | None
    start_timeout: float  # the seconds for which it may be silent as it starts
    ping: Any = None  # a call that it answers even then
    identity: ActorInfo | None = None
    silence: float = 0.0
    lost: Lost | None = None

    @property
    def is_relay(self) -> bool:
        return is_relay(self.address)

    @property
    def is_answering(self) -> bool:
        return bool(self.identity) and self.silence < 2 * HEARTBEAT_SECONDS

    @property
    def successors_timeout(self) -> float:
        return self.start_timeout * (2 if self.silence > self.start_timeout else 1)

    def process(self) -> psutil.Process | None:
        """Its process, if that is on this machine."""
        with suppress(psutil.Error):
            if self.identity and (found := psutil.Process(self.identity.pid)):
                return found if abs(found.create_time() - self.identity.born) < 0.005 else None
        return None


@dataclass
class SpawnConfig:
    """What it takes to start an actor."""

    actor_config: ActorConfig
    worker_payload: Any
    server_payload: Any
    runtime_env: dict[str, Any] | None


class ActorPool:
    """State: the actors, under `_lock`; `_suspects`, the nodes that lately lost a server;
    `_failed_starts` since the last good one; and `_remote_timeout`, which grows at each use.
    """

    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        config: SpawnConfig,
        size: int,
        notify: Callable[[Joined | Lost | Exception | None], None],
    ) -> None:
        """`notify` gets the arrivals and losses of workers and relays, errors, warnings, and None
        when a server changes.
        """
        self._actors: dict[str, PooledActor] = {}  # by address, the servers first
        self.has_room_for_snapshots = True
        self._plan, self._capacity, self._size, self._notify = plan, capacity, size, notify
        self._config = config
        self._numbers, self._relay_numbers = itertools.count(), itertools.count()
        self._suspects: dict[str, float] = {}
        self._remote_timeout = _REMOTE_SILENCE_SECONDS
        self._failed_starts: set[int] = set()  # the moments, as a lost node takes many at once
        self._start_timeout = _PRIVATE_START_SECONDS if private.current else _START_SECONDS
        self._scanned_at = 0.0
        self._lock = threading.RLock()
        self._is_over = False
        self._watcher: futures.Future[None] | None = None

    def start(self) -> None:
        nodes: list[str | None] = []
        for _ in range(self._plan.layout.shards):
            nodes.append(
                self._capacity.server_node(filter(None, nodes), (), self._plan.layout.shards)
            )
        require_server_memory(self._plan, nodes)
        try:
            require_server_memory(self._plan, nodes * 2)
        except MemoryError:
            self.has_room_for_snapshots = False
        for shard, node in enumerate(nodes):
            self._spawn(self._start_timeout, server_address(shard), node)
        for _ in range(self._size):  # those without room wait, which is what an autoscaler sees
            self._spawn(self._start_timeout)
        if (own := self._config.actor_config).shared_bytes is not None:
            # A successor needs only its own share.
            self._config.actor_config = own._replace(shared_bytes=self._plan.layout.nbytes)
        self._watcher = liveness.in_thread(self._watch)

    def members(self) -> list[PooledActor]:
        with self._lock:
            return list(self._actors.values())

    def servers(self) -> list[PooledActor]:
        return [member for member in self.members() if member.is_server]

    def workers(self) -> list[PooledActor]:
        return [member for member in self.members() if not (member.is_server or member.is_relay)]

    def relays(self) -> list[PooledActor]:
        return [member for member in self.members() if member.is_relay]

    def spawn_relay(self, node: str, before: PooledActor | None) -> PooledActor:
        """`before` is the one that it replaces."""
        timeout = before.successors_timeout if before else self._start_timeout
        with self._lock:
            return self._spawn(timeout, relay_address(next(self._relay_numbers)), node)

    def retire(self, relay: PooledActor) -> None:
        """End a relay that has no more use, which is no loss to report."""
        self.lose(relay, "was retired", is_news=False)

    def find(self, address: str) -> PooledActor | None:
        return next((member for member in self.members() if member.address == address), None)

    def lose(self, member: PooledActor, cause: str, *, is_news: bool = True) -> Lost:
        """Kill the actor if it is alive, and spawn a replacement for any but a relay."""
        with self._lock:
            if member.lost:
                return member.lost
            member.lost = Lost(member.address, cause)
            if self._is_over:
                return member.lost
            liveness.bounded(partial(self._kill, [member]))
            timeout = member.successors_timeout
            if member.is_server:
                self._spawn(timeout, member.address, self._node_for_successor(member))
            else:
                del self._actors[member.address]
                if not member.is_relay:
                    self._spawn(timeout)
        if member.identity and is_news:
            self._notify(None if member.is_server else member.lost)
        return member.lost

    def close(self) -> None:
        def kill_all() -> None:
            members = self.members()  # in here, as the lock's holder may be waiting for Ray
            for member in members:
                self.lose(member, "was stopped")
            # Or the job's data would stay in the object store until the next garbage collection.
            self._config.worker_payload = self._config.server_payload = None
            self._kill(members)

        self._is_over = True
        with suppress(ConnectionError):  # the actors end with this process's connection
            liveness.bounded(kill_all, _SHUTDOWN_SECONDS)
        if self._watcher:
            futures.wait([self._watcher], _SHUTDOWN_SECONDS)

    def _node_for_successor(self, member: PooledActor) -> str | None:
        now = time.monotonic()
        if member.node:
            self._suspects[member.node] = now
        suspects = {node for node, at in self._suspects.items() if now - at < _SUSPECT_SECONDS}
        taken = [each.node for each in self.servers() if each.node and each is not member]
        return self._capacity.server_node(taken, suspects, self._plan.layout.shards)

    def _spawn(
        self, timeout: float, address: str | None = None, node: str | None = None
    ) -> PooledActor:
        """Start the server or relay of that address, or else a new worker."""
        is_server = False
        if address:
            is_server = not is_relay(address)
            custom = dict(self._capacity.server_needs) if is_server else {"CPU": 0.0}
            payload = self._config.server_payload
            # A call for each client and relay, as many on their way out, and the driver's.
            threads = 8 + 2 * (self._size + self._size // 2 + self._plan.layout.shards)
        else:
            address, custom = f"worker-{next(self._numbers)}", dict(self._capacity.worker_needs)
            payload, threads = self._config.worker_payload, 8
        actor = _RemoteActor.options(
            num_cpus=custom.pop("CPU"),
            num_gpus=custom.pop("GPU", None),
            memory=custom.pop("memory", None),
            resources=custom,
            # Not soft: Ray would put an actor that needs no resource on any node at random.
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False) if node else None,
            runtime_env=self._config.runtime_env,
            max_concurrency=threads,
            enable_task_events=False,
        )
        handle = liveness.bounded(actor.remote)
        start = handle.start.remote(address, self._config.actor_config, payload)
        self._actors[address] = PooledActor(address, is_server, handle, start, node, timeout)
        return self._actors[address]

    @staticmethod
    def _kill(members: list[PooledActor]) -> None:
        for member in members:
            process = member.process()
            ray.kill(member.handle)
            if process:
                private.kill_if_stopped(process)  # for which Ray would wait five seconds

    def _watch(self) -> None:
        pinged_at = time.monotonic()
        try:
            while not self._is_over:
                liveness.check()
                if not private.current and time.monotonic() - pinged_at > _PING_SECONDS:
                    live_nodes()  # which raises if the head or this node's raylet is gone
                    pinged_at = time.monotonic()
                    continue
                pending = {member.pending: member for member in self.members()}
                started = time.monotonic()
                ready, silent = ray.wait(list(pending), timeout=_ROUND_SECONDS)
                # Time in which this process was suspended does not count as silence.
                waited = min(time.monotonic() - started, _ROUND_SECONDS)
                for reference in () if self._is_over else ready:
                    self._on_answer(pending[reference])
                for reference in silent:
                    self._on_silence(pending[reference], waited)
        except Exception as error:
            self._notify(error)

    def _on_answer(self, member: PooledActor) -> None:
        try:
            answer = ray.get(member.pending)
        except ray.exceptions.RayError as error:
            if not (member.identity or member.is_relay or self._is_over):
                self._count_failed_start(member, error)
            is_starved = isinstance(error, ray.exceptions.OutOfMemoryError)
            self.lose(member, "was killed by Ray for lack of memory" if is_starved else "died")
            return
        if isinstance(answer, bytes):
            raise errors.unpack(answer, partial(fetch_pickles, [member.handle]))
        member.pending, member.silence = member.handle.invoke.remote("heartbeat"), 0.0
        if isinstance(answer, str):
            self._notify(UserWarning(answer))
        elif answer:
            member.identity, member.node = answer, answer.node
            member.start_timeout = self._start_timeout
            self._failed_starts.clear()
            self._notify(None if member.is_server or member.lost else Joined(member.address))

    def _count_failed_start(self, member: PooledActor, error: Exception) -> None:
        self._failed_starts.add(int(time.monotonic()))
        if missing := [line for line in str(error).splitlines() if "ModuleNotFoundError" in line]:
            raise ModuleNotFoundError(
                f"A node lacks what Tapefleet needs ({missing[-1].strip()}). Install its "
                "dependencies on every node."
            )
        if len(self._failed_starts) >= _FAILED_STARTS:
            raise RuntimeError(f"Actors keep dying as they start. {member.address} did so: {error}")

    def _on_silence(self, member: PooledActor, seconds: float) -> None:
        member.silence += seconds
        if member.silence < 2 * HEARTBEAT_SECONDS:
            return
        if not member.identity:
            self._on_slow_start(member)
            return
        if process := member.process():  # one that is merely busy may be holding Python's lock
            if private.is_stopped(process):
                self.lose(member, "froze")
            return
        # On another node, busy and cut off look the same. So give up only where no other worker
        # could take over, and wait longer each time.
        answering = [worker for worker in self.workers() if worker.is_answering]
        if member.is_relay:  # of no use while its whole node is silent
            is_needed = any(worker.node == member.node for worker in answering)
        else:
            is_needed = member.is_server or not answering or self._plan.has_slot_state
        if is_needed and member.silence > self._remote_timeout:
            cause = f"did not answer for {member.silence:.0f} s"
            self._remote_timeout *= 1.5
            self.lose(member, cause)

    def _on_slow_start(self, member: PooledActor) -> None:
        """Its process is not known yet, and may be slow, frozen, dead or not even begun."""
        if member.ping and ray.wait([member.ping], timeout=0)[0]:
            member.ping, member.silence = None, 0.0
            return
        member.ping = member.ping or internals.ping(member.handle)
        if not (own := private.current):
            if member.silence > member.start_timeout:
                self.lose(member, "did not start")
        elif time.monotonic() - self._scanned_at > HEARTBEAT_SECONDS:
            self._scanned_at = time.monotonic()
            self._find_failed_starts(own.actors())

    def _find_failed_starts(self, actors: list[psutil.Process]) -> None:
        """In a private Ray the processes can be seen. Ray would wait a minute for a missing one."""
        members = self.members()
        known = {each.identity.pid for each in members if each.identity}
        for process in actors:
            if process.pid not in known:
                private.kill_if_stopped(process)
        for member in members if len(actors) < len(members) else ():
            if not member.identity and member.silence > member.start_timeout:
                self.lose(member, "did not start")
