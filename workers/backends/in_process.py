"""The whole protocol in this process and thread, so that a debugger works: `workers=0`."""

import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import DRIVER, LEADER, Control, Frame, PullRows, Report
from parameter_server.protocol.serialization import Delivery, by_reference
from parameter_server.protocol.server import Server
from parameter_server.storage.resharding import ShardState
from parameter_server.transport.in_process import InProcessChannel
from tapes.devices import Array, ArrayModule, explaining_errors
from workers.driver.backend import Backend, Joined, Lost
from workers.plan import Plan
from workers.worker.slot_state import State
from workers.worker.worker import Worker


class InProcessBackend(Backend):
    """State: the generation's servers and workers, undelivered frames, and the driver's events."""

    def __init__(self, plan: Plan, device: ArrayModule, workers: int = 1) -> None:
        self._plan, self._device = plan, device
        self._workers = [f"worker-{number}" for number in range(workers)]
        self._machines: dict[str, Server | Worker] = {}
        self._shard_states: list[ShardState] = []
        self._generation = 0
        self._channel = InProcessChannel()
        self._events: list[Report | Joined | Lost] = []

    @property
    def workers(self) -> list[str]:
        return list(self._workers)

    def now(self) -> float:
        return time.monotonic()

    def wait_until_ready(self) -> None:
        """Nothing has to start."""

    @explaining_errors()
    def begin(self, start: Start) -> None:
        self._generation, self._machines, self._shard_states = start.generation, {}, []
        memory = self._allocate(self._plan.layout.nbytes)
        for shard in range(self._plan.layout.shards):
            server = Server(self._plan.server_config, shard, start, memory)
            self._machines[server.address] = server
            self._shard_states.append(ShardState(server.shard.weights))

    @explaining_errors()
    def add_worker(self, worker: str, slot_states: dict[int, State]) -> None:
        io = _LocalIO(self, worker)
        self._machines[worker] = Worker(self._plan, self._generation, self._device, io, slot_states)

    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        return getattr(self._shard_states[shard], method)(*arguments)

    def slot_states(self, worker: str, applied: int) -> dict[int, State]:
        machine = self._machines[worker]
        assert isinstance(machine, Worker)
        return machine.slot_states(applied)

    def send(self, control: Control) -> None:
        self._post({LEADER: Frame(DRIVER, self._generation, [control])})

    def wait(self, seconds: float) -> list[Report | Joined | Lost]:
        deadline = self.now() + seconds
        while self._channel.queue and not self._events and self.now() < deadline:
            self._deliver(*self._channel.queue.popleft())
        events, self._events = self._events, []
        return events

    def replace(self, worker: str, cause: str) -> None:
        """A worker in this thread cannot hang without the driver hanging too."""

    def processes(self) -> dict[str, list[dict[str, Any]]]:
        here = {"pid": os.getpid(), "node": "driver"}
        return {"workers": [here], "servers": [here] * len(self._shard_states)}

    def _allocate(self, nbytes: int) -> Array:
        return self._device.zeros(nbytes, np.uint8)

    def _post(self, frames: Mapping[str, Frame]) -> None:
        self._channel.send(frames)

    def _deliver(self, address: str, delivery: Delivery) -> None:
        if address != DRIVER:
            self._post_all(address, self._machines[address].step([delivery], self.now()))
        elif delivery.frame.generation == self._generation:
            self._events += delivery.frame.messages

    def _post_all(self, sender: str, outbox: Mapping[str, list[Any]]) -> None:
        generation = self._machines[sender].generation
        self._post({to: Frame(sender, generation, messages) for to, messages in outbox.items()})

    def _pull(self, worker: str, server: str, request: PullRows) -> Delivery:
        delivery = by_reference(Frame(worker, self._generation, [request]))
        outbox = self._machines[server].step([delivery], self.now())
        answer = outbox[worker].pop(0)
        self._post_all(server, {to: messages for to, messages in outbox.items() if messages})
        return by_reference(Frame(server, self._generation, [answer]))


class _LocalIO:
    is_remote = False

    def __init__(self, backend: InProcessBackend, worker: str) -> None:
        self._backend, self._worker = backend, worker

    def allocate(self, nbytes: int) -> Array:
        return self._backend._allocate(nbytes)

    def pull(self, requests: dict[str, PullRows]) -> dict[str, Delivery]:
        return {to: self._backend._pull(self._worker, to, pull) for to, pull in requests.items()}
