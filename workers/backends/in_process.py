"""The whole protocol in this process and thread, so that a debugger works: `workers=0`."""

import os
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import DRIVER, LEADER, Control, Frame, PullRows, Report
from parameter_server.protocol.relay import Relay
from parameter_server.protocol.serialization import ByReference, Delivery
from parameter_server.protocol.server import Server
from tapes.devices import Array, ArrayModule, aligned_zeros, explaining_errors
from workers.driver.backend import Backend, Joined, Lost
from workers.plan import Plan
from workers.worker.seeding import borrowed_globals
from workers.worker.slot_state import State
from workers.worker.worker import Worker
from workers.worker.worker_io import Superseded, WorkerIO

_TURN_SECONDS = 0.01


class InProcessBackend(Backend):
    """State: the generation's servers and workers, undelivered frames, and the driver's events."""

    def __init__(self, plan: Plan, device: ArrayModule, workers: int = 1) -> None:
        self._plan, self._device = plan, device
        self._workers = [f"worker-{number}" for number in range(workers)]
        self._machines: dict[str, Server | Relay | Worker] = {}
        self._servers: list[Server] = []
        self._generation = 0
        self._queue: deque[tuple[str, Delivery]] = deque()
        self._events: list[Report | Joined | Lost] = []
        self._by_reference: Callable[[Frame], Delivery] = ByReference()

    @property
    def workers(self) -> list[str]:
        return list(self._workers)

    def now(self) -> float:
        return time.monotonic()

    def wait_until_ready(self) -> None:
        """Nothing has to start."""

    @explaining_errors()
    def begin(self, start: Start) -> None:
        self._generation, self._machines, self._servers = start.generation, {}, []
        memory = self._allocate(self._plan.layout.nbytes)
        for shard in range(self._plan.layout.shards):
            server = Server(self._plan.server_config, shard, start, memory, self._allocate)
            self._machines[server.address] = server
            self._servers.append(server)

    @explaining_errors()
    def add_worker(self, worker: str, slot_states: dict[int, State]) -> None:
        io = self._io(worker)
        self._machines[worker] = Worker(self._plan, self._generation, self._device, io, slot_states)

    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        return getattr(self._servers[shard].shard.state, method)(*arguments)

    def slot_states(self, worker: str, applied: int) -> dict[int, State]:
        machine = self._machines[worker]
        assert isinstance(machine, Worker)
        return machine.slot_states(applied)

    def send(self, control: Control) -> None:
        self._transmit(LEADER, Frame(DRIVER, self._generation, [control]))

    def wait(self, seconds: float) -> list[Report | Joined | Lost]:
        deadline = self.now() + seconds
        while self._queue and not self._events and self.now() < deadline:
            with borrowed_globals():  # for a moment, as a run in another thread waits for them
                pause = self.now() + _TURN_SECONDS
                while self._queue and not self._events and self.now() < pause:
                    self._deliver(*self._queue.popleft())
        events, self._events = self._events, []
        return events

    def replace(self, worker: str, cause: str) -> None:
        """A worker in this thread cannot hang without the driver hanging too."""

    def processes(self) -> dict[str, list[dict[str, Any]]]:
        here = {"pid": os.getpid(), "node": "driver"}
        return {"workers": [here], "servers": [here] * len(self._servers)}

    def _io(self, worker: str) -> WorkerIO:
        return WorkerIO(self._allocate, partial(self._pull, worker), is_remote=False)

    def _allocate(self, nbytes: int) -> Array:
        if self._device is np:
            # Through a memoryview, so that it is the `base` of its slices, as a segment is.
            return np.asarray(aligned_zeros(np.broadcast_to(np.uint8(0), nbytes)).data)
        return self._device.zeros(nbytes, np.uint8)

    def _transmit(self, address: str, frame: Frame) -> None:
        self._queue.append((address, self._by_reference(frame)))

    def _deliver(self, address: str, delivery: Delivery) -> None:
        if address != DRIVER:
            self._post(address, self._machines[address].step([delivery], self.now()))
        elif delivery.frame.generation == self._generation:
            self._events += delivery.frame.messages

    def _post(self, sender: str, outbox: Mapping[str, list[Any]]) -> None:
        for address, messages in outbox.items():
            self._transmit(address, Frame(sender, self._generation, messages))

    def _pull(self, worker: str, requests: dict[str, PullRows]) -> dict[str, Delivery]:
        answers = {}
        for server, request in requests.items():
            if server not in self._machines:  # it has died, in a simulation
                raise Superseded
            delivery = self._by_reference(Frame(worker, self._generation, [request]))
            outbox = self._machines[server].step([delivery], self.now())
            answer = outbox[worker].pop(0) if outbox[worker] else None
            self._post(server, {to: messages for to, messages in outbox.items() if messages})
            if answer is None:  # the shard has failed, and has told the leader why
                raise Superseded
            answers[server] = self._by_reference(Frame(server, self._generation, [answer]))
        return answers
