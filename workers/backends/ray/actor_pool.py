"""A run's actors: started, watched from a thread, and replaced when they die or freeze."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from parameter_server.protocol import errors
from parameter_server.protocol.messages import server_address
from parameter_server.transport.actor import PULSE_SECONDS
from workers.backends.ray import liveness, private
from workers.backends.ray.actors import Actor, ActorConfig, ActorInfo
from workers.backends.ray.capacity import Capacity, Resources, live_nodes, require_server_memory
from workers.driver.backend import Joined, Lost
from workers.driver.plan import Plan

_ROUND_SECONDS = 0.5
_SUSPECT_SECONDS = 90.0  # Ray itself takes over a minute to give up on a silent node
_FAR_SILENCE_SECONDS = 12.0
_START_SECONDS = 30.0  # then doubling, as an actor may merely be waiting for room
_PRIVATE_START_SECONDS = 4.0
_FAILED_STARTS = 8
_PING_SECONDS = 5.0
_FAREWELL_SECONDS = 5.0

_RemoteActor: Any = ray.remote(Actor)


@dataclass(eq=False)
class PooledActor:
    address: str
    handle: Any
    pending: Any  # its start, and from then on its pulse
    home: str | None
    patience: float  # the seconds for which it may be silent as it starts
    greeting: Any = None  # a call that it answers even then
    identity: ActorInfo | None = None
    silence: float = 0.0
    lost: Lost | None = None

    @property
    def is_answering(self) -> bool:
        return bool(self.identity) and self.silence < 2 * PULSE_SECONDS

    def process(self) -> psutil.Process | None:
        """Its process, if that is on this machine."""
        with suppress(psutil.Error):
            if self.identity and (found := psutil.Process(self.identity.pid)):
                return found if abs(found.create_time() - self.identity.born) < 0.005 else None
        return None


@dataclass(frozen=True)
class SpawnConfig:
    """What it takes to start an actor."""

    briefing: ActorConfig
    worker_crate: Any
    server_crate: Any
    runtime_env: dict[str, Any] | None


class ActorPool:
    def __init__(
        self,
        plan: Plan,
        capacity: Capacity,
        kit: SpawnConfig,
        size: int,
        tell: Callable[[Joined | Lost | Exception | None], None],
    ) -> None:
        """`tell` hears of workers and errors; None says that the servers have changed."""
        self._servers: dict[int, PooledActor] = {}
        self._workers: dict[str, PooledActor] = {}
        self.has_room_for_snapshots = True
        self._plan, self._capacity, self._size, self._tell = plan, capacity, size, tell
        self._kit, self._briefing = kit, kit.briefing
        self._numbers = itertools.count()
        self._suspects: dict[str, float] = {}
        self._far_silence = _FAR_SILENCE_SECONDS
        self._failed_starts: set[int] = set()  # the moments, as a lost node takes many at once
        self._patience = _PRIVATE_START_SECONDS if private.current else _START_SECONDS
        self._scanned_at = 0.0
        self._lock = threading.RLock()
        self._is_over = False
        self._watcher: futures.Future[None] | None = None

    def start(self) -> None:
        homes: list[str | None] = []
        for _ in range(self._plan.layout.shards):
            homes.append(self._capacity.server_node(filter(None, homes), ()))
        require_server_memory(self._plan, homes)
        try:
            require_server_memory(self._plan, homes * 2)
        except MemoryError:
            self.has_room_for_snapshots = False
        for shard, home in enumerate(homes):
            self._hire_server(shard, home, self._patience)
        for _ in range(self._size):  # those without room wait, which is what an autoscaler sees
            self._hire_worker(self._patience)
        if self._briefing.shared_bytes is not None:  # a successor needs only its own share
            self._briefing = self._briefing._replace(shared_bytes=self._plan.layout.nbytes)
        self._watcher = liveness.in_thread(self._watch)

    def servers(self) -> list[PooledActor]:
        with self._lock:
            return list(self._servers.values())

    def workers(self) -> list[PooledActor]:
        with self._lock:
            return list(self._workers.values())

    def members(self) -> list[PooledActor]:
        return self.servers() + self.workers()

    def find(self, address: str) -> PooledActor | None:
        return next((member for member in self.members() if member.address == address), None)

    def lose(self, member: PooledActor, cause: str) -> Lost:
        """End it if it lives, and ask for another."""
        with self._lock:
            if member.lost:
                return member.lost
            member.lost = Lost(member.address, cause)
            if self._is_over:
                return member.lost
            liveness.bounded(partial(self._dismiss, [member]))
            patience = member.patience * (2 if member.silence > member.patience else 1)
            if was_worker := self._workers.pop(member.address, None):
                self._hire_worker(patience)
            else:
                self._move_server(member, patience)
        if member.identity:
            self._tell(member.lost if was_worker else None)
        return member.lost

    def disband(self) -> None:
        def dismiss_all() -> None:
            members = self.members()  # in here, as the lock's holder may be waiting for Ray
            for member in members:
                self.lose(member, "was stopped")
            # Or the job's data would stay in the object store until the next garbage collection.
            self._kit = replace(self._kit, worker_crate=None, server_crate=None)
            self._dismiss(members)

        self._is_over = True
        with suppress(ConnectionError):  # the actors end with this process's connection
            liveness.bounded(dismiss_all, _FAREWELL_SECONDS)
        if self._watcher:
            futures.wait([self._watcher], _FAREWELL_SECONDS)

    def _hire_worker(self, patience: float) -> None:
        address, needs = f"worker-{next(self._numbers)}", self._capacity.worker_needs
        crate = self._kit.worker_crate
        self._workers[address] = self._hire(address, needs, crate, None, patience, threads=8)

    def _hire_server(self, shard: int, home: str | None, patience: float) -> None:
        # A held call for each client, as many on their way out, and the driver's.
        threads = 2 * (self._size + self._plan.layout.shards) + 8
        needs, crate = self._capacity.server_needs, self._kit.server_crate
        address = server_address(shard)
        self._servers[shard] = self._hire(address, needs, crate, home, patience, threads)

    def _move_server(self, member: PooledActor, patience: float) -> None:
        shard = next(shard for shard, each in self._servers.items() if each is member)
        now = time.monotonic()
        if member.home:
            self._suspects[member.home] = now
        suspects = {
            node for node, since in self._suspects.items() if now - since < _SUSPECT_SECONDS
        }
        taken = [each.home for each in self._servers.values() if each.home and each is not member]
        self._hire_server(shard, self._capacity.server_node(taken, suspects), patience)

    def _hire(
        self,
        address: str,
        needs: Resources,
        crate: Any,
        home: str | None,
        patience: float,
        threads: int,
    ) -> PooledActor:
        custom = dict(needs)
        actor = _RemoteActor.options(
            num_cpus=custom.pop("CPU"),
            num_gpus=custom.pop("GPU", None),
            memory=custom.pop("memory", None),
            resources=custom,
            # Not soft: Ray would put an actor that needs no resource on any node at random.
            scheduling_strategy=NodeAffinitySchedulingStrategy(home, soft=False) if home else None,
            runtime_env=self._kit.runtime_env,
            max_concurrency=threads,
            enable_task_events=False,
        )
        handle = liveness.bounded(actor.remote)
        start = handle.start.remote(address, self._briefing, crate)
        return PooledActor(address, handle, start, home, patience)

    @staticmethod
    def _dismiss(members: list[PooledActor]) -> None:
        for member in members:
            process = member.process()
            ray.kill(member.handle)
            if process and private.is_stopped(process):  # for which Ray would wait five seconds
                with suppress(psutil.Error):
                    process.kill()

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
                # Time in which this process itself stood still is nobody's silence.
                waited = min(time.monotonic() - started, _ROUND_SECONDS)
                for reference in () if self._is_over else ready:
                    self._hear(pending[reference])
                for reference in silent:
                    self._miss(pending[reference], waited)
        except Exception as error:
            self._tell(error)

    def _hear(self, member: PooledActor) -> None:
        try:
            answer = ray.get(member.pending)
        except ray.exceptions.RayError as error:
            if not member.identity and not self._is_over:
                self._count_failed_start(member, error)
            is_starved = isinstance(error, ray.exceptions.OutOfMemoryError)
            self.lose(member, "was killed by Ray for lack of memory" if is_starved else "died")
            return
        if isinstance(answer, bytes):
            raise errors.unpack(answer)
        member.pending, member.silence = member.handle.invoke.remote("pulse"), 0.0
        if answer:
            member.identity, member.home = answer, answer.node
            member.patience = self._patience
            self._failed_starts.clear()
            self._tell(Joined(member.address) if member in self.workers() else None)

    def _count_failed_start(self, member: PooledActor, error: Exception) -> None:
        self._failed_starts.add(int(time.monotonic()))
        if missing := [line for line in str(error).splitlines() if "ModuleNotFoundError" in line]:
            raise ModuleNotFoundError(
                f"A node lacks what Tapefleet needs ({missing[-1].strip()}). Install its "
                "dependencies on every node."
            )
        if len(self._failed_starts) >= _FAILED_STARTS:
            raise RuntimeError(f"Actors keep dying as they start. {member.address} did so: {error}")

    def _miss(self, member: PooledActor, seconds: float) -> None:
        member.silence += seconds
        if member.silence < 2 * PULSE_SECONDS:
            return
        if not member.identity:
            self._miss_start(member)
            return
        if process := member.process():  # one that is merely busy may be holding Python's lock
            if private.is_stopped(process):
                self.lose(member, "froze")
            return
        # From afar, busy and cut off look the same. Wait longer each time, and only where no
        # other worker could take over.
        has_stand_in = member in self.workers() and any(w.is_answering for w in self.workers())
        is_needed = not has_stand_in or self._plan.has_slot_state
        if is_needed and member.silence > self._far_silence:
            cause = f"did not answer for {member.silence:.0f} s"
            self._far_silence *= 1.5
            self.lose(member, cause)

    def _miss_start(self, member: PooledActor) -> None:
        """Its process is not known yet, and may be slow, frozen, dead or not even begun."""
        if member.greeting and ray.wait([member.greeting], timeout=0)[0]:
            member.greeting, member.silence = None, 0.0
            return
        member.greeting = member.greeting or member.handle.__ray_ready__.remote()
        if not (own := private.current):
            if member.silence > member.patience:
                self.lose(member, "did not start")
        elif time.monotonic() - self._scanned_at > PULSE_SECONDS:
            self._scanned_at = time.monotonic()
            self._find_failed_starts(own.actors())

    def _find_failed_starts(self, actors: list[psutil.Process]) -> None:
        """In a private Ray the processes can be seen. Ray would wait a minute for a missing one."""
        members = self.members()
        known = {each.identity.pid for each in members if each.identity}
        for process in actors:
            if process.pid not in known and private.is_stopped(process):
                with suppress(psutil.Error):
                    process.kill()
        for member in members if len(actors) < len(members) else ():
            if not member.identity and member.silence > member.patience:
                self.lose(member, "did not start")
