"""A fleet of Ray actors."""

import logging
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import ray

from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import DRIVER, LEADER, Control, Report
from parameter_server.transport.endpoint import Endpoint, PeerAddress
from workers.backends.placement import Placement
from workers.backends.ray import liveness
from workers.backends.ray.actor_pool import ActorPool, PooledActor, SpawnConfig
from workers.backends.ray.actors import library_versions
from workers.backends.ray.capacity import Capacity
from workers.driver import determinism
from workers.driver.backend import Backend, Joined, Lost
from workers.driver.plan import Plan
from workers.worker import arithmetic
from workers.worker.slot_state import State

_CHECK_SECONDS = 0.25
_GRACE_SECONDS = 5.0  # for the workers beyond the least, where there is room for them
_FIRST_NOTICE_SECONDS = 15.0
_ABANDONED_SECONDS = 60.0  # in which a node may yet be added by hand

logger = logging.getLogger("tapefleet")


class RayBackend(Backend):
    steps_ahead = 16

    def __init__(self, plan: Plan, placement: Placement, kit: SpawnConfig) -> None:
        self._plan, self._placement, self._capacity = plan, placement, Capacity(placement)
        self._crew = ActorPool(plan, self._capacity, kit, placement.most, self._tell)
        node = ray.get_runtime_context().get_node_id()
        self._endpoint = Endpoint(DRIVER, node, has_lane=kit.briefing.shared_bytes is not None)
        self._news: deque[Joined | Lost] = deque()
        self._error: Exception | None = None
        self._serving: list[PooledActor] = []  # this generation's servers
        self._cards: dict[str, PeerAddress] = {}
        self._drought: Iterator[bool] = iter(())  # the wait for a worker, when all are lost
        self._signature = arithmetic.signature()
        self._warned: set[str] = set()
        self._awaits_first_loss = True

    def __enter__(self) -> "RayBackend":
        try:
            self._worth_waiting_for(self._placement.least, waited=0)
            self._crew.start()
        except BaseException:
            self.__exit__()
            raise
        self.is_concurrent = self._crew.has_room_for_snapshots
        return self

    def __exit__(self, *_: object) -> None:
        self._crew.disband()
        self._endpoint.close()

    @property
    def workers(self) -> list[str]:
        return [member.address for member in self._crew.workers() if member.identity]

    def now(self) -> float:
        return time.monotonic()

    def wait_until_ready(self) -> None:
        is_first = not self._serving
        for _ in self._waiting(self._placement.least if is_first else 1):
            self._pause()
        wanted = min(self._placement.most, self._capacity.workers_now()) if is_first else 0
        deadline = self.now() + _GRACE_SECONDS
        while len(self.workers) < wanted and self.now() < deadline:
            self._pause()
        if not self._has(1):  # lost just now
            self.wait_until_ready()

    def begin(self, start: Start) -> None:
        for worker in self._crew.workers() if self._serving else ():
            if worker.identity:
                _invoke(worker, "leave", self._endpoint.generation)
        self._serving = servers = self._crew.servers()
        self._cards, makers = {}, dict[str, PooledActor]()
        for member in servers:
            if not member.identity:
                raise Lost(member.address, "died")
            self._review(member)
            self._cards[member.address] = PeerAddress(
                member.handle, member.identity.node, member.identity.lane
            )
            makers.setdefault(member.identity.node, member)
        memories = dict(
            zip(makers, self._await(_invoke(m, "allocate") for m in makers.values()), strict=True)
        )

        for group in servers[:1], servers[1:]:  # the leader first, as the others connect to it
            cards = [self._cards[member.address] for member in group]
            tables = self._await(
                _invoke(member, "begin", start, self._cards[LEADER], memories[card.node])
                for member, card in zip(group, cards, strict=True)
            )
            for member, card, own in zip(group, cards, tables, strict=True):
                self._cards[member.address] = card._replace(tables=own)
        self._endpoint.begin(start.generation, {LEADER: self._cards[LEADER]})
        arithmetic.return_free_memory()

    def add_worker(self, worker: str, slot_states: dict[int, State]) -> None:
        if member := self._crew.find(worker):
            self._review(member)
            _invoke(member, "begin", self._endpoint.generation, self._cards, slot_states)

    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        return self._await([_invoke(self._serving[shard], "holdings", method, *arguments)])[0]

    def slot_states(self, worker: str, applied: int) -> dict[int, State]:
        if not (member := self._crew.find(worker)):
            raise Lost(worker, "died")
        states: dict[int, State] = self._await([_invoke(member, "slot_states", applied)])[0]
        return states

    def send(self, orders: Control) -> None:
        self._endpoint.send({LEADER: [orders]})

    def wait(self, seconds: float) -> list[Report | Joined | Lost]:
        deliveries = self._endpoint.receive(0 if self._news else self.now() + seconds)
        events: list[Report | Joined | Lost] = [
            m for each in deliveries for m in each.frame.messages
        ]
        self._raise_errors()
        for event in events if self._awaits_first_loss else ():
            if isinstance(event, Report) and event.first_loss is not None:
                self._awaits_first_loss = False
                determinism.compare_with_worker(
                    self._plan, event.first_loss, self._placement.device
                )
                break
        while self._news:
            events.append(self._news.popleft())
        events += [member.lost for member in self._serving if member.lost]
        if not next(self._drought, False) and not self.workers:
            self._drought = self._waiting(1)
        return events

    def replace(self, worker: str, cause: str) -> None:
        if member := self._crew.find(worker):
            self._crew.lose(member, cause)

    def processes(self) -> dict[str, list[dict[str, Any]]]:
        kinds = {"workers": self._crew.workers(), "servers": self._crew.servers()}
        return {
            kind: [
                {"pid": who.pid, "node": who.node, "name": member.address, "host": who.host}
                for member in members
                if (who := member.identity)
            ]
            for kind, members in kinds.items()
        }

    def stack(self, address: str) -> str:
        with suppress(ray.exceptions.RayError):
            if member := self._crew.find(address):
                return str(ray.get(_invoke(member, "stack")[1], timeout=2))
        return "It does not answer."

    def is_compiling(self, worker: str) -> bool:
        members = [each for each in (self._crew.find(worker), *self._serving) if each]
        calls = [_invoke(member, "is_compiling")[1] for member in members]
        for answer in ray.wait(calls, num_returns=len(calls), timeout=_CHECK_SECONDS)[0]:
            with suppress(ray.exceptions.RayError):
                if ray.get(answer):
                    return True
        return False

    def _has(self, workers: int) -> bool:
        return len(self.workers) >= workers and all(m.identity for m in self._crew.servers())

    def _waiting(self, least: int) -> Iterator[bool]:
        """Yields until the servers and `least` workers are up, and says why, or gives up."""
        started = self.now()
        notice_at = _FIRST_NOTICE_SECONDS if self._capacity.workers_now() >= least else 0
        reckon_at = _ABANDONED_SECONDS if self._serving else 0.0
        while not self._has(least):
            if (waited := self.now() - started) >= reckon_at:
                least, reckon_at = self._worth_waiting_for(least, waited), waited + 1
            if waited >= notice_at:
                notice_at = max(2 * notice_at, _FIRST_NOTICE_SECONDS)
                self._tell_of_waiting(least)
            yield True

    def _tell(self, news: Joined | Lost | Exception | None) -> None:
        if isinstance(news, Joined | Lost):
            self._news.append(news)
        elif news:
            self._error = news
        self._endpoint.wake()

    def _raise_errors(self) -> None:
        liveness.check()
        if self._error:
            raise self._error

    def _pause(self) -> None:
        time.sleep(0.02)
        self._raise_errors()

    def _await(self, calls: Iterable[tuple[PooledActor, Any]]) -> list[Any]:
        """The calls' results. The crew's watch is the liveness check of this wait."""
        results = []
        for member, reference in list(calls):
            while not ray.wait([reference], timeout=_CHECK_SECONDS)[0]:
                self._raise_errors()
                if member.lost:
                    raise member.lost
            try:
                results.append(ray.get(reference))
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError:
                raise self._crew.lose(member, "died") from None
        return results

    def _worth_waiting_for(self, least: int, waited: float) -> int:
        if shortfall := self._capacity.shortfall(least, self._plan.layout.shards):
            raise RuntimeError(shortfall)
        # Two runs that each hold some of the room would wait for each other for ever.
        is_crowded_out = 0 < len(self.workers) < least <= self._capacity.workers_now()
        if is_crowded_out and waited > _ABANDONED_SECONDS:
            logger.warning("The cluster is busy, so the run starts with the workers that it has.")
            return 1
        return least

    def _tell_of_waiting(self, least: int) -> None:
        shards = self._plan.layout.shards
        servers = sum(bool(member.identity) for member in self._crew.servers())
        needs = {name: amount for name, amount in self._capacity.worker_needs.items() if amount}
        logger.warning(
            "Waiting for the cluster: %d of at least %d workers and %d of %d servers are up.%s",
            *(len(self.workers), least, servers, shards),
            f" Each worker needs {needs}, free or on a new node." if needs else "",
        )

    def _review(self, member: PooledActor) -> None:
        """Say how a newcomer's node falls short, once."""
        who, ours = member.identity, library_versions()
        assert who
        remarks = [
            f"{who.host} has {name} {version} and the driver {ours[name]}, so the weights may "
            "differ in their last bits from run to run."
            for name, version in who.versions.items()
            if version != ours[name]
        ]
        if who.arithmetic != self._signature and not remarks:
            remarks.append(
                f"Arithmetic on {who.host} rounds differently from the driver's (another processor "
                "or BLAS), so the weights may differ in their last bits from run to run."
            )
        if who.shortage and who.host not in self._warned:
            self._warned.add(who.host)
            remarks.append(
                f"Too little shared memory on {who.host}, so the run falls back to Ray calls, "
                f"which are slower: {who.shortage}."
            )
        for remark in set(remarks) - self._warned:
            self._warned.add(remark)
            warnings.warn(remark, stacklevel=1)


def _invoke(member: PooledActor, method: str, *arguments: Any) -> tuple[PooledActor, Any]:
    return member, member.handle.invoke.remote(method, *arguments)
