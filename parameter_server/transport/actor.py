"""A state machine in a Ray actor: one thread steps it, and Ray's calls hand work to that thread."""

import gc
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import ray

from parameter_server.protocol import errors
from parameter_server.protocol.config import ServerConfig, Start
from parameter_server.protocol.messages import LEADER, by_bucket, server_address
from parameter_server.protocol.relay import Relay
from parameter_server.protocol.serialization import Delivery
from parameter_server.protocol.server import Server
from parameter_server.transport import segments
from parameter_server.transport.channel import Endpoint, PeerAddress
from parameter_server.transport.ray_calls import RayChannel
from parameter_server.transport.shared_memory import SharedMemoryChannel
from parameter_server.transport.tcp import TcpChannel, TcpSettings
from parameter_server.transport.waiting import CpuShare, Waiter
from tapes.devices.threads import using_threads

HEARTBEAT_SECONDS = 1.5
_COMPILERS = "numba.", "llvmlite.", "cupy.cuda.compiler", "importlib."

T = TypeVar("T")


class Channels(NamedTuple):
    """The channels that a process may use besides Ray calls."""

    shares_memory: bool
    tcp: TcpSettings | None


def open_endpoint(
    address: str, node: str, channels: Channels, warn: Callable[[str], None]
) -> Endpoint:
    kinds: list[Callable[[Endpoint], Any]] = [SharedMemoryChannel] if channels.shares_memory else []
    if channels.tcp:
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        kinds.append(partial(TcpChannel, settings=channels.tcp, host=host))
    return Endpoint(address, node, *kinds, RayChannel, warn=warn)


def between_steps(method: Callable[..., T]) -> Callable[..., T]:
    """Make a method of an `EventLoop` run on the loop's thread, while its caller waits."""

    def call(loop: "EventLoop", *arguments: Any) -> T:
        future: Future[T] = Future()
        loop._callbacks.append((partial(method, loop, *arguments), future))
        loop.endpoint.wake()
        return future.result()

    return call


class StateMachine(Protocol):
    @property
    def wake_at(self) -> float: ...

    def step(self, deliveries: list[Delivery], now: float) -> Mapping[str, list[Any]]: ...


class EventLoop:
    """State: the generation's state machine, the callbacks to run before its next step, the
    deliveries that arrived during its last step, whether another is due, and the news for the
    driver: warnings, and the packed error that ended the thread.
    """

    def __init__(self, address: str, node: str, channels: Channels) -> None:
        self._news: SimpleQueue[str | bytes] = SimpleQueue()
        self.endpoint = open_endpoint(address, node, channels, self._news.put)
        self._shares_memory = shares_memory = channels.shares_memory
        self._allocate = segments.allocate if shares_memory else partial(np.zeros, dtype=np.uint8)
        self._machine: StateMachine | None = None
        self._callbacks: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._settings = ExitStack()  # which last for a generation
        self._waiter = Waiter(self.endpoint, CpuShare(1))
        self._is_frame_due = False
        self._deferred: list[Delivery] = []
        self.thread = threading.Thread(target=self._serve, name=address, daemon=True)

    def heartbeat(self) -> str | bytes | None:
        """The driver keeps one such call open, so it learns of a crash or a death at once."""
        try:
            return self._news.get(timeout=HEARTBEAT_SECONDS)
        except Empty:
            return None

    def stack(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return "".join(traceback.format_stack(frame)[-12:]) if frame else ""

    def is_compiling(self) -> bool:
        """Whether the computation is waiting for a compiler, or for an import."""
        frame = sys._current_frames().get(self.thread.ident or 0)
        frames = traceback.walk_stack(frame) if frame else ()
        return any(str(f.f_globals.get("__name__")).startswith(_COMPILERS) for f, _ in frames)

    def _use(self, cpus: CpuShare) -> None:
        self._settings.enter_context(using_threads(cpus.threads))
        self._waiter = Waiter(self.endpoint, cpus if self._shares_memory else CpuShare(1))

    def _leave(self) -> None:
        """Free the last generation's memory, before the next one's is needed."""
        machine, self._machine = self._machine, None
        self._settings.close()
        self.endpoint.begin(self.endpoint.generation, {})
        if machine:
            del machine
            gc.collect()

    def _serve(self) -> None:
        try:
            while True:
                self._run_once()
        except BaseException as error:
            self._news.put(errors.pack(error))

    def _run_once(self) -> None:
        until = self._machine.wake_at if self._machine else float("inf")
        if self._deferred or self._callbacks:
            arrived = self.endpoint.receive(0)
        else:
            arrived = (self._waiter if self._is_frame_due else self.endpoint).receive(until)
        deliveries, self._deferred = self._deferred + arrived, []
        while self._callbacks:
            callback, future = self._callbacks.popleft()
            future.set_result(callback())
        if self._machine:
            outbox = self._machine.step(deliveries, time.monotonic())
            if outbox:
                self._waiter.note_cpu()
                for part in by_bucket(outbox):
                    self.endpoint.send(part)
            self._is_frame_due = bool(deliveries) and self._after_step(outbox)

    def _after_step(self, sent: Mapping[str, list[Any]]) -> bool:
        """Returns whether the next frame should come soon."""
        raise NotImplementedError


class ServerLoop(EventLoop):
    """A server's loop. Further state: the memory that it has allocated for the node's weights."""

    def __init__(self, address: str, node: str, channels: Channels, config: ServerConfig) -> None:
        super().__init__(address, node, channels)
        self._config, self._index = config, int(address.rpartition("-")[2])
        self._servers = set(map(server_address, range(config.layout.shards)))

    @between_steps
    def allocate(self) -> segments.Name | None:
        """Drop the last generation, and allocate the next one's weights for this node's shards.

        Shards that write to one segment spare the workers from joining their slices.
        """
        self._leave()
        self._memory = self._allocate(self._config.layout.nbytes)
        place = segments.locate(self._memory)
        return place[0] if place else None

    @between_steps
    def begin(
        self, start: Start, leader: PeerAddress, memory: segments.Name | None, cpus: CpuShare
    ) -> dict[str, list[segments.Name]]:
        """Returns where workers on this node can read the shard's rows of each table."""
        self._leave()
        self._use(cpus)
        weights, send = self._join(memory), self.endpoint.send
        server = Server(self._config, self._index, start, weights, self._allocate, send)
        self.endpoint.begin(start.generation, {LEADER: leader} if self._index else {})
        self._machine = server
        shared = {}
        for name, table in server.shard.tables.items() if self._shares_memory else ():
            places = list(map(segments.locate, table.share(segments.GrowingSegment)))
            if all(places):
                shared[name] = [place[0] for place in places if place]
        return shared

    def call_shard(self, method: str, *arguments: Any) -> Any:
        """Runs on Ray's thread: either the shard is paused, or the method reads a snapshot."""
        assert isinstance(self._machine, Server)
        return getattr(self._machine.shard.state, method)(*arguments)

    def _after_step(self, sent: Mapping[str, list[Any]]) -> bool:
        """Once the workers have their weights, they need the CPUs."""
        return sent.keys() <= self._servers

    def _join(self, memory: segments.Name | None) -> np.ndarray:
        if memory and self._shares_memory:
            with suppress(OSError):  # its creator has just died
                return segments.attach(memory, writable=True)
        return self._allocate(self._config.layout.nbytes)


class RelayLoop(EventLoop):
    """A relay's loop: a client of the servers, and a server to its node's workers."""

    def __init__(self, address: str, node: str, channels: Channels, config: ServerConfig) -> None:
        super().__init__(address, node, channels)
        self._config = config

    @between_steps
    def begin(self, generation: int, servers: dict[str, PeerAddress]) -> None:
        if generation > self.endpoint.generation:  # calls can overtake each other
            self._leave()
            self._use(CpuShare(1))
            self.endpoint.begin(generation, servers)
            self._machine = Relay(self._config, self.endpoint.address, generation, self._allocate)

    def _after_step(self, sent: Mapping[str, list[Any]]) -> bool:
        """It never spins, as the workers need the CPUs."""
        return False
