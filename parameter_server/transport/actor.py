"""A state machine in a Ray actor: one thread steps it, and Ray's calls hand work to that thread."""

import gc
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import numpy as np

from parameter_server.protocol import errors
from parameter_server.protocol.config import ServerConfig, Start
from parameter_server.protocol.messages import LEADER
from parameter_server.protocol.serialization import Delivery
from parameter_server.protocol.server import Server
from parameter_server.storage.resharding import ShardState
from parameter_server.transport import segments
from parameter_server.transport.endpoint import Endpoint, PeerAddress

PULSE_SECONDS = 1.5
_COMPILERS = "numba.", "llvmlite.", "cupy.cuda.compiler", "importlib."

T = TypeVar("T")


class StateMachine(Protocol):
    @property
    def wake_at(self) -> float: ...

    def step(self, deliveries: list[Delivery], now: float) -> Mapping[str, list[Any]]: ...


class Host:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._party: StateMachine | None = None
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._set_aside: list[Delivery] = []  # arrived in mid-step, for the next
        self._crash: Future[bytes] = Future()
        self._thread = threading.Thread(target=self._serve, name=endpoint.address, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def pulse(self) -> bytes | None:
        """The driver always has one of these pending, and so learns of a death at once."""
        try:
            return self._crash.result(PULSE_SECONDS)
        except TimeoutError:
            return None

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return "".join(traceback.format_stack(frame)[-12:]) if frame else ""

    def is_compiling(self) -> bool:
        """Whether the computation is waiting for a compiler, or for an import."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        frames = traceback.walk_stack(frame) if frame else ()
        return any(str(f.f_globals.get("__name__")).startswith(_COMPILERS) for f, _ in frames)

    def _in_turn(self, chore: Callable[[], T]) -> T:
        """Run `chore` between two steps."""
        future: Future[T] = Future()
        self._chores.append((chore, future))
        self.endpoint.wake()
        return future.result()

    def _leave(self) -> None:
        """Let go of the last generation's memory, before the next one's is needed."""
        party, self._party = self._party, None
        self.endpoint.begin(self.endpoint.generation, {})
        if party:
            del party
            gc.collect()

    def _serve(self) -> None:
        try:
            while True:
                self._turn()
        except BaseException as error:
            self._crash.set_result(errors.pack(error))

    def _turn(self) -> None:
        until = self._party.wake_at if self._party else float("inf")
        arrived = self.endpoint.receive(0 if self._set_aside or self._chores else until)
        deliveries, self._set_aside = self._set_aside + arrived, []
        while self._chores:
            chore, future = self._chores.popleft()
            future.set_result(chore())
        if self._party:
            self.endpoint.send(self._party.step(deliveries, time.monotonic()))


class ServerHost(Host):
    def __init__(self, endpoint: Endpoint, config: ServerConfig, index: int) -> None:
        super().__init__(endpoint)
        self.lane = endpoint.listen()
        self._config, self._index = config, index
        self._holdings: ShardState | None = None
        self._memory = np.empty(0, np.uint8)

    def allocate(self) -> segments.Name | None:
        """Drop the last generation, and make room for the next one's weights, for all on this node.

        Shards that write to one segment spare the workers from joining their stretches.
        """

        def chore() -> segments.Name | None:
            self._leave()
            self._memory = self.endpoint.allocate(self._config.layout.nbytes)
            place = segments.locate(self._memory)
            return place[0] if place else None

        return self._in_turn(chore)

    def begin(
        self, start: Start, leader: PeerAddress, memory: segments.Name | None
    ) -> dict[str, segments.Name]:
        """Returns where workers on this node can read the shard's rows of each table."""

        def chore() -> dict[str, segments.Name]:
            self._leave()
            layout = self._config.layout
            specs = {name: layout.table_spec(name) for name in layout.tables}
            tables = {
                name: each.at(self.endpoint.allocate(each.nbytes)) for name, each in specs.items()
            }
            server = Server(
                self._config,
                self._index,
                start,
                self._join(memory),
                tables,
                self.endpoint.send,
            )
            self.endpoint.begin(start.generation, {LEADER: leader} if self._index else {})
            self._party, self._holdings = server, ShardState(server.shard.weights)
            return {name: at[0] for name, rows in tables.items() if (at := segments.locate(rows))}

        return self._in_turn(chore)

    def holdings(self, method: str, *arguments: Any) -> Any:
        """Not in turn: the shard is at rest, or these read a snapshot."""
        return getattr(self._holdings, method)(*arguments)

    def _leave(self) -> None:
        self._holdings = None
        super()._leave()

    def _join(self, memory: segments.Name | None) -> np.ndarray:
        if memory and self.endpoint.has_lane:
            with suppress(OSError):  # its maker has just died
                return segments.attach(memory, writable=True)
        return self.endpoint.allocate(self._config.layout.nbytes)
