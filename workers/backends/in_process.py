"""The whole protocol in this process and thread, so that a debugger works: `workers=0`."""

import os
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from parameter_server.protocol import serialization
from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import (
    DRIVER,
    LEADER,
    Control,
    Frame,
    PullRows,
    Report,
    server_address,
)
from parameter_server.protocol.serialization import Delivery
from parameter_server.protocol.server import Server
from parameter_server.storage.resharding import ShardState
from tapes.devices import Array, ArrayModule, explaining_errors
from workers.driver.backend import Backend, Joined, Lost
from workers.driver.plan import Plan
from workers.worker.slot_state import State
from workers.worker.worker import Worker


class InProcessBackend(Backend):
    def __init__(self, plan: Plan, device: ArrayModule, workers: int = 1) -> None:
        self._plan, self._device = plan, device
        self._workers = [f"worker-{number}" for number in range(workers)]
        self._parties: dict[str, Server | Worker] = {}
        self._holdings: list[ShardState] = []
        self._generation = 0
        self._queue: deque[tuple[str, Delivery]] = deque()
        self._events: list[Report | Joined | Lost] = []

    @property
    def workers(self) -> list[str]:
        return list(self._workers)

    def now(self) -> float:
        return time.monotonic()

    def wait_until_ready(self) -> None:
        """Everyone is here already."""

    @explaining_errors()
    def begin(self, start: Start) -> None:
        self._generation, self._parties, self._holdings = start.generation, {}, []
        memory = self._allocate(self._plan.layout.nbytes)
        for shard in range(self._plan.layout.shards):
            server = self._parties[server_address(shard)] = Server(
                self._plan.server_config, shard, start, memory
            )
            self._holdings.append(ShardState(server.shard.weights))

    @explaining_errors()
    def add_worker(self, worker: str, slot_states: dict[int, State]) -> None:
        port = _Port(self, worker)
        self._parties[worker] = Worker(
            self._plan, self._generation, self._device, port, slot_states
        )

    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        return getattr(self._holdings[shard], method)(*arguments)

    def slot_states(self, worker: str, applied: int) -> dict[int, State]:
        party = self._parties[worker]
        assert isinstance(party, Worker)
        return party.slot_states(applied)

    def send(self, orders: Control) -> None:
        self._post(LEADER, Frame(DRIVER, self._generation, [orders]))

    def wait(self, seconds: float) -> list[Report | Joined | Lost]:
        deadline = self.now() + seconds
        while self._queue and not self._events and self.now() < deadline:
            self._deliver(*self._queue.popleft())
        events, self._events = self._events, []
        return events

    def replace(self, worker: str, cause: str) -> None:
        """A worker in this thread cannot hang without the driver hanging too."""

    def processes(self) -> dict[str, list[dict[str, Any]]]:
        here = {"pid": os.getpid(), "node": "driver"}
        return {"workers": [here], "servers": [here] * len(self._holdings)}

    def _allocate(self, nbytes: int) -> Array:
        return self._device.zeros(nbytes, np.uint8)

    def _post(self, address: str, frame: Frame) -> None:
        self._queue.append((address, serialization.by_reference(frame)))

    def _deliver(self, address: str, delivery: Delivery) -> None:
        if address != DRIVER:
            self._post_all(address, self._parties[address].step([delivery], self.now()))
        elif delivery.frame.generation == self._generation:
            self._events += delivery.frame.messages

    def _post_all(self, sender: str, outbox: Mapping[str, list[Any]]) -> None:
        for address, messages in outbox.items():
            self._post(address, Frame(sender, self._parties[sender].generation, messages))

    def _ask(self, worker: str, server: str, request: PullRows) -> Delivery:
        question = serialization.by_reference(Frame(worker, self._generation, [request]))
        outbox = self._parties[server].step([question], self.now())
        answer = outbox[worker].pop(0)
        self._post_all(server, {to: messages for to, messages in outbox.items() if messages})
        return serialization.by_reference(Frame(server, self._generation, [answer]))


class _Port:
    is_remote = False

    def __init__(self, backend: InProcessBackend, worker: str) -> None:
        self._backend, self._worker = backend, worker

    def allocate(self, nbytes: int) -> Array:
        return self._backend._allocate(nbytes)

    def ask(self, requests: dict[str, PullRows]) -> dict[str, Delivery]:
        return {to: self._backend._ask(self._worker, to, pull) for to, pull in requests.items()}
