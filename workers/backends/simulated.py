"""The real protocol and the real arithmetic on a virtual clock, with injected faults."""

import heapq
import itertools
import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from parameter_server.checks import require_whole_number
from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import (
    DRIVER,
    Done,
    Frame,
    Lease,
    Outbox,
    Report,
    Weights,
    by_bucket,
    is_relay,
    relay_address,
    server_address,
)
from parameter_server.protocol.relay import Relay, is_worthwhile
from parameter_server.protocol.serialization import Delivery, by_reference
from workers.backends.in_process import InProcessBackend
from workers.backends.pass_timing import FORWARD_SHARE, head_start, seconds_left
from workers.driver.backend import Joined, Lost
from workers.plan import Plan
from workers.worker.slot_state import State
from workers.worker.worker_io import WorkerIO

_CHANCES = "worker_failures", "server_failures", "freezes", "drops", "repeats", "delays"
_NOT_AMOUNTS = "nodes", "stragglers"


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """A virtual cluster. Times are in virtual seconds."""

    seed: int = 0
    nodes: int | None = None  # with None, each server and worker has one to itself
    slot_seconds: float = 0.01
    jitter: float = 0.1  # the standard deviation of a compute time's logarithm
    stragglers: Mapping[int, float] = field(default_factory=dict)  # worker -> times as slow
    latency: float = 1e-4
    bandwidth: float = 1.25e9  # bytes a second, into and out of each node
    worker_failures: float = 0.0  # the chance of dying in a lease; for a relay, whenever it sends
    server_failures: float = 0.0  # the chance of dying whenever it has something to say
    restart_seconds: float = 2.0
    freezes: float = 0.0  # the chance that a worker or relay stands still then, for up to a minute
    drops: float = 0.0  # this and the next two are chances for each frame
    repeats: float = 0.0
    delays: float = 0.0  # by up to ten seconds, so that later frames overtake it

    def __post_init__(self) -> None:
        if self.nodes is not None:
            require_whole_number("nodes", self.nodes, least=1)
        for name in (each.name for each in fields(self) if each.name not in _NOT_AMOUNTS):
            value = getattr(self, name)
            if not isinstance(value, Real) or not float(value) >= 0:
                raise ValueError(f"{name} must be a number, at least 0, not {value!r}")
            if name in _CHANCES and float(value) >= 1:
                raise ValueError(f"{name} is a chance, below 1, not {value!r}")
            if name in ("bandwidth", "slot_seconds") and not value:
                raise ValueError(f"{name} must be more than 0")


class SimulatedBackend(InProcessBackend):
    """Further state: the clock, the heap of timed actions, each machine's node, inbox and alarm,
    when each link is free, the relays that are up, the machines that are busy, when each worker's
    buckets came and the pushes that it has made early, and the server that has died, if any.
    """

    is_simulated = True
    steps_ahead = 16

    def __init__(
        self, plan: Plan, workers: int, conditions: Conditions, most_crashes: float = math.inf
    ) -> None:
        self._lay_out(plan, conditions)
        super().__init__(plan, np, workers)
        self._crashes_left, self._by_reference = most_crashes, by_reference
        self.server_seconds = 0.0  # real processor time
        self._conditions, self._random = conditions, random.Random(conditions.seed)
        self._clock = 0.0
        self._timeline: list[tuple[float, int, Callable[[], None]]] = []
        self._serials, self._numbers = itertools.count(), itertools.count(workers)
        self._relay_numbers = itertools.count()
        self._slowness = {f"worker-{n}": slow for n, slow in conditions.stragglers.items()}
        self._inboxes: defaultdict[str, list[Delivery]] = defaultdict(list)
        self._computing: set[str] = set()
        self._alarms: dict[str, float] = {}
        self._link_free_at: defaultdict[tuple[int | str, str], float] = defaultdict(float)
        self._lease_steps: dict[tuple[int, int], float] = {}
        self._arrivals: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self._early: defaultdict[str, list[Mapping[str, list[Any]]]] = defaultdict(list)
        self._dead_server: str | None = None
        self._nodes: dict[str, int] = {}
        self._relays: list[str] = []
        if conditions.nodes:
            self._place(conditions.nodes)

    @property
    def workers(self) -> list[str]:
        return sorted(self._workers, key=lambda worker: self._nodes.get(worker, 0))

    @property
    def relays(self) -> dict[str, list[str]]:
        near = defaultdict(list)
        for worker in self._workers if self._relays else ():
            near[self._nodes[worker]].append(worker)
        served = {relay: near[self._nodes[relay]] for relay in self._relays}
        return {relay: workers for relay, workers in served.items() if len(workers) > 1}

    def now(self) -> float:
        return self._clock

    def wait_until_ready(self) -> None:
        up_at = self._clock + (self._conditions.restart_seconds if self._dead_server else 0)
        while self._timeline and (self._timeline[0][0] <= up_at or not self._workers):
            self._advance()
        self._clock = max(self._clock, up_at)

    def begin(self, start: Start) -> None:
        super().begin(start)
        self._dead_server = None
        self._events = [event for event in self._events if not isinstance(event, Report)]
        self._computing.clear()
        self._alarms.clear()
        for relay in self._relays:
            self._begin_relay(relay)

    def add_worker(self, worker: str, slot_states: dict[int, State]) -> None:
        super().add_worker(worker, slot_states)
        self._at(self._clock, partial(self._run, worker))

    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        if self._crashes(self._conditions.server_failures / 10):  # a checkpoint makes many calls
            self.replace(self._servers[shard].address, "died")
        if self._dead_server:
            raise Lost(self._dead_server, "died")
        return super().call(shard, method, *arguments)

    def slot_states(self, worker: str, applied: int) -> dict[int, State]:
        if worker not in self._machines:
            raise Lost(worker, "died")
        return super().slot_states(worker, applied)

    def wait(self, seconds: float) -> list[Report | Joined | Lost]:
        deadline = self._clock + seconds
        while not self._events and self._timeline and self._timeline[0][0] <= deadline:
            self._advance()
        if not self._events:
            self._clock = max(self._clock, deadline)
        events, self._events = self._events, []
        return [*events, Lost(self._dead_server, "died")] if self._dead_server else events

    def processes(self) -> dict[str, list[dict[str, Any]]]:
        return {"workers": [], "servers": []}

    def _lay_out(self, plan: Plan, conditions: Conditions) -> None:
        if conditions.nodes != 1:
            plan.lay_out_for_network(conditions.nodes or 1)

    def _io(self, worker: str) -> WorkerIO:
        """A pass runs in one piece once its weights are in, and is then laid out in time."""
        return super()._io(worker)._replace(send=lambda outbox: self._early[worker].append(outbox))

    def _place(self, nodes: int) -> None:
        """Workers fill the nodes in order, and shards go round them."""
        workers, servers = self._workers, list(map(server_address, range(self._plan.layout.shards)))
        self._nodes = {DRIVER: 0} | {server: n % nodes for n, server in enumerate(servers)}
        self._nodes |= {worker: n * nodes // len(workers) for n, worker in enumerate(workers)}
        for node, count in Counter(self._nodes[worker] for worker in workers).items():
            has_remote_shard = any(self._nodes[server] != node for server in servers)
            if count > 1 and has_remote_shard and is_worthwhile(self._plan.server_config):
                self._relays.append(relay_address(next(self._relay_numbers)))
                self._nodes[self._relays[-1]] = node

    def _begin_relay(self, relay: str) -> None:
        config = self._plan.server_config
        self._machines[relay] = Relay(config, relay, self._generation, self._allocate)

    def _happens(self, chance: float) -> bool:
        return chance > 0 and self._random.random() < chance

    def _crashes(self, chance: float) -> bool:
        is_crash = self._crashes_left > 0 and self._happens(chance)
        self._crashes_left -= is_crash
        return is_crash

    def _at(self, when: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timeline, (when, next(self._serials), action))

    def _advance(self) -> None:
        self._clock, _, action = heapq.heappop(self._timeline)
        action()

    # The network

    def _post(self, sender: str, outbox: Mapping[str, list[Any]]) -> None:
        for part in by_bucket(outbox):
            super()._post(sender, part)

    def _transmit(self, address: str, frame: Frame) -> None:
        conditions, delivery = self._conditions, by_reference(frame)
        for message in frame.messages:
            if isinstance(message, Lease):
                steps = (message.work.steps or FORWARD_SHARE) * len(message.slots)
                self._lease_steps[frame.generation, message.lease_id] = steps
        arrival = self._clock + conditions.latency
        source, target = self._node_of(frame.sender), self._node_of(address)
        if source != target:  # within a node, arrays are read in place
            sent = self._occupy((source, "out"), self._clock, delivery.size)
            start = sent - delivery.size / conditions.bandwidth + conditions.latency
            arrival = self._occupy((target, "in"), start, delivery.size)
        for _ in range(1 + self._happens(conditions.repeats)):
            delay = 10 * self._random.random() ** 4 if self._happens(conditions.delays) else 0
            if not self._happens(conditions.drops):
                self._at(arrival + delay, partial(self._deliver, address, delivery))

    def _node_of(self, address: str) -> int | str:
        return self._nodes.get(address, address)

    def _occupy(self, link: tuple[int | str, str], start: float, size: int) -> float:
        """A link carries one frame at a time. Returns when this one is through."""
        end = max(start, self._link_free_at[link]) + size / self._conditions.bandwidth
        self._link_free_at[link] = end
        return end

    def _deliver(self, address: str, delivery: Delivery) -> None:
        if address == DRIVER:
            super()._deliver(address, delivery)
        elif address in self._machines:
            for message in delivery.frame.messages:
                if isinstance(message, Weights | Lease):
                    self._arrivals[address][getattr(message, "bucket", 0)] = self._clock
            self._inboxes[address].append(delivery)
            self._run(address)

    # The servers, relays and workers

    def _run(self, address: str) -> None:
        machine = self._machines.get(address)
        if machine is None or address in self._computing:
            return
        outbox = self._step(address)
        if self._machines.get(address) is not machine:  # it died in `WorkerIO.receive`
            return
        last: list[Any] = next(reversed(outbox.values()), [None])  # it ends a worker's lease
        if address.startswith("server"):
            self._send(address, outbox, self._conditions.server_failures)
        elif is_relay(address) and outbox:
            self._finish_in(self._freeze_seconds(), address, outbox)
        elif isinstance(done := last[-1], Done):
            steps = self._lease_steps.pop((self._generation, done.lease_id))
            seconds, freeze = self._compute_seconds(address, steps), self._freeze_seconds()
            last[-1] = done._replace(seconds=seconds + freeze)
            seconds = self._overlap(address, seconds, seconds / steps)
            self._finish_in(seconds + freeze, address, outbox)
        else:
            self._send(address, outbox, 0)
        alarm = self._alarms.get(address, 0)
        if self._clock < machine.wake_at < (alarm if alarm > self._clock else math.inf):
            self._alarms[address] = machine.wake_at
            self._at(machine.wake_at, partial(self._run, address))

    def _step(self, address: str) -> Outbox:
        started = time.process_time()
        self._early.pop(address, None)  # of a pass that did not end
        outbox = self._machines[address].step(self._inboxes.pop(address, []), self._clock)
        if address.startswith("server"):
            self.server_seconds += time.process_time() - started
        return outbox

    def _compute_seconds(self, worker: str, steps: float) -> float:
        conditions = self._conditions
        seconds = steps * conditions.slot_seconds * self._slowness.get(worker, 1)
        return seconds * self._random.lognormvariate(0, conditions.jitter)

    def _overlap(self, worker: str, seconds: float, slot_seconds: float) -> float:
        """Schedule a lease's early pushes. Returns how many of its seconds are yet to come."""
        layout, machine = self._plan.layout, self._machines[worker]
        if 1 < layout.buckets == len(self._arrivals[worker]):
            seconds -= head_start(layout, slot_seconds, self._arrivals[worker])

        def push(outbox: Mapping[str, list[Any]]) -> None:
            if self._machines.get(worker) is machine:
                self._send(worker, outbox, self._conditions.worker_failures / layout.buckets)

        for outbox in self._early.pop(worker, ()):
            bucket = next(iter(outbox.values()))[-1].bucket
            when = self._clock + seconds - seconds_left(layout, slot_seconds, bucket)
            self._at(when, partial(push, outbox))
        return seconds

    def _freeze_seconds(self) -> float:
        return 60 * self._random.random() ** 3 if self._happens(self._conditions.freezes) else 0

    def _finish_in(self, seconds: float, address: str, outbox: Outbox) -> None:
        """Keep a machine busy for that long, and then send its frames."""
        machine = self._machines[address]

        def finish() -> None:
            if self._machines.get(address) is machine:
                self._computing.discard(address)
                self._arrivals[address][0] = self._clock  # its next pass starts no sooner
                self._send(address, outbox, self._conditions.worker_failures)
                self._run(address)

        self._computing.add(address)
        self._at(self._clock + seconds, finish)

    def _send(self, sender: str, outbox: Mapping[str, Any], failures: float) -> None:
        """A process that dies may have sent any subset of its frames."""
        is_dying = bool(outbox) and self._crashes(failures)
        sent = {to: each for to, each in outbox.items() if not is_dying or self._happens(0.5)}
        self._post(sender, sent)
        if is_dying:
            self.replace(sender, "died")

    def replace(self, address: str, cause: str) -> None:
        self._machines.pop(address, None)
        if address in self._relays:
            self._relays.remove(address)
            successor = relay_address(next(self._relay_numbers))
        elif address in self._workers:
            self._workers.remove(address)
            successor = f"worker-{next(self._numbers)}"
            self._slowness[successor] = self._slowness.get(address, 1)
        else:
            self._dead_server = address
            return
        if self._nodes:
            self._nodes[successor] = self._nodes[address]
        self._events.append(Lost(address, cause))
        self._at(self._clock + self._conditions.restart_seconds, partial(self._join, successor))

    def _join(self, address: str) -> None:
        if is_relay(address):
            self._relays.append(address)
            self._begin_relay(address)
        else:
            self._workers.append(address)
        self._events.append(Joined(address))
