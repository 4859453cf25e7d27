"""What runs in each Ray actor of a run."""

import importlib.util
import os
import platform
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import psutil
import ray

from parameter_server.protocol import errors, pickles
from parameter_server.protocol.messages import Frame, PullRows, Rows, is_relay
from parameter_server.protocol.serialization import Delivery
from parameter_server.storage.row_stores import RowStore
from parameter_server.storage.tables import row_stores
from parameter_server.transport import segments
from parameter_server.transport.actor import (
    Channels,
    EventLoop,
    RelayLoop,
    ServerLoop,
    between_steps,
)
from parameter_server.transport.channel import PeerAddress
from parameter_server.transport.ray_calls import EncodedFrame, RayChannel
from parameter_server.transport.tcp import TcpSettings
from parameter_server.transport.waiting import CpuShare
from tapes.devices import ArrayModule, load_device
from workers.backends.ray.pickling import Payload
from workers.plan import Plan
from workers.worker import arithmetic
from workers.worker.seeding import borrowed_globals
from workers.worker.slot_state import State
from workers.worker.worker import Worker
from workers.worker.worker_io import Superseded, WorkerIO

LIBRARIES = "numpy", "numba"  # whose versions can change bits
_RESEND_SECONDS = 3.0


class ActorConfig(NamedTuple):
    """The settings of every actor of a run."""

    device: str
    shared_bytes: int | None  # the shared memory that a node needs, if it is to be used
    tcp: TcpSettings | None
    dtypes: list[np.dtype[Any]]  # of the model's weights
    search_path: list[str]
    environment: dict[str, str]


class ActorInfo(NamedTuple):
    """What an actor reports once it is up."""

    pid: int
    born: float
    node: str
    host: str
    listeners: dict[str, Any]
    shortage: str | None
    arithmetic: str
    versions: dict[str, str]


class RelayAddress(NamedTuple):
    """How a worker reaches its node's relay. The one with the highest `number` counts."""

    number: int
    generation: int
    address: str
    peer: PeerAddress


def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in LIBRARIES}


class Actor:
    """Ray's side of a server, relay or worker, called on several threads. State: its loop."""

    def start(self, address: str, config: ActorConfig, payload: Payload) -> ActorInfo | bytes:
        """The actor's description, or the packed error that stopped it from starting."""
        try:
            return self._start(address, config, payload)
        except ModuleNotFoundError as error:
            advice = (
                f"The node {platform.node()} has no module {error.name!r}, which the run needs. "
                "Install it on every node or, if it is your own, put it beside the job's file."
            )
            return errors.pack(ModuleNotFoundError(advice))
        except Exception as error:
            error.add_note(f"Raised while an actor was starting on {platform.node()}.")
            return errors.pack(error)

    def exchange(self, *arguments: Any) -> list[EncodedFrame]:
        channel = self._loop.endpoint.fallback
        assert isinstance(channel, RayChannel)
        return channel.exchange(*arguments)

    def find_pickles(self, keys: list[bytes]) -> dict[bytes, bytes]:
        return pickles.find(keys)

    def invoke(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._loop, method)(*arguments)
        if method == "begin" or (method == "call_shard" and arguments[0] == "release"):
            arithmetic.return_free_memory()
        return result

    def _start(self, address: str, config: ActorConfig, payload: Payload) -> ActorInfo:
        os.environ.update(config.environment)
        if config.search_path:  # the driver's own, ahead of the folders that Ray adds
            sys.path[:] = dict.fromkeys([*config.search_path, *sys.path])
        if missing := [name for name in LIBRARIES if not importlib.util.find_spec(name)]:
            raise ModuleNotFoundError(name=missing[0])
        arithmetic.tune_allocator()
        contents = payload.open()
        self._settings = ExitStack()
        self._settings.enter_context(arithmetic.one_thread())  # after the job's imports
        node = ray.get_runtime_context().get_node_id()
        needed = config.shared_bytes
        shortage = None if needed is None else segments.shortage(needed)
        channels = Channels(needed is not None and not shortage, config.tcp)
        place, listeners = (address, node, channels), {}
        versions = library_versions()
        if isinstance(contents, Plan):
            versions |= contents.model.libraries()
            self._loop: EventLoop = WorkerLoop(*place, contents, load_device(config.device))
        else:
            self._loop = (RelayLoop if is_relay(address) else ServerLoop)(*place, contents)
            listeners = self._loop.endpoint.listen()
        self._loop.thread.start()
        born = psutil.Process().create_time()
        about = shortage, arithmetic.signature(config.dtypes), versions
        return ActorInfo(os.getpid(), born, node, platform.node(), listeners, *about)


class WorkerLoop(EventLoop):
    """A worker's loop. Further state: the tables that it reads in place, by server and name; and
    its node's relay, with the generation that this has begun.
    """

    def __init__(
        self, address: str, node: str, channels: Channels, plan: Plan, device: ArrayModule
    ) -> None:
        super().__init__(address, node, channels)
        self._plan, self._device = plan, device
        self._tables: dict[tuple[str, str], RowStore] = {}
        self._relay: RelayAddress | None = None

    @between_steps
    def begin(
        self,
        generation: int,
        servers: dict[str, PeerAddress],
        states: dict[int, State],
        cpus: CpuShare,
    ) -> None:
        if generation > self.endpoint.generation:  # calls can overtake each other
            self._leave()
            self._use(cpus)
            self.endpoint.begin(generation, servers)
            self._connect_relay()
            for server, peer in servers.items():
                if self._shares_memory and peer.node == self.endpoint.node:
                    self._attach_tables(server, peer)
            io = WorkerIO(self._allocate, self._pull, True, self.endpoint.send, self._receive)
            self._machine = Worker(self._plan, generation, self._device, io, states)

    @between_steps
    def use_relay(self, relay: RelayAddress) -> None:
        """This call may come before `begin`, or after a later one of its own kind."""
        if (before := self._relay) and before.number > relay.number:
            return
        if before and before.generation == self.endpoint.generation and self._machine:
            self.endpoint.disconnect(before.address)
        self._relay = relay
        if self._machine:
            self._connect_relay()

    @between_steps
    def leave(self, generation: int) -> None:
        if self.endpoint.generation <= generation:
            self._leave()

    @between_steps
    def slot_states(self, applied: int) -> dict[int, State]:
        assert isinstance(self._machine, Worker)
        return self._machine.slot_states(applied)

    def _pull(self, requests: dict[str, PullRows]) -> dict[str, Delivery]:
        answers: dict[str, Delivery] = {}
        for server, pull in requests.items():
            if (table := self._tables.get((server, pull.table))) is not None:
                try:
                    found = table.look_up(pull.places, pull.training)
                except OSError:  # it has grown and cannot be mapped anew, so its server is asked
                    del self._tables[server, pull.table]
                    continue
                frame = Frame(server, self.endpoint.generation, [Rows(pull.request, found)])
                answers[server] = Delivery(frame, found.nbytes)
        timeout, resend_at = _RESEND_SECONDS, 0.0
        while len(answers) < len(requests):
            if self._callbacks:  # the driver has moved on
                raise Superseded
            if time.monotonic() >= resend_at:
                self.endpoint.send(
                    {to: [each] for to, each in requests.items() if to not in answers}
                )
                resend_at, timeout = time.monotonic() + timeout, 2 * timeout
            for frame, size in self.endpoint.receive(resend_at):
                rows = [each for each in frame.messages if isinstance(each, Rows)]
                if others := [each for each in frame.messages if not isinstance(each, Rows)]:
                    self._deferred.append(
                        Delivery(frame._replace(messages=others), 0 if rows else size)
                    )
                for each in rows:
                    if (asked := requests.get(frame.sender)) and each.request == asked.request:
                        answers[frame.sender] = Delivery(frame._replace(messages=[each]), size)
        return answers

    def _receive(self, seconds: float) -> list[Delivery]:
        until = time.monotonic() + seconds
        deliveries, self._deferred = self._deferred, []
        while not (deliveries or self._callbacks) and time.monotonic() < until:
            deliveries = self.endpoint.receive(until)
        return deliveries

    def _serve(self) -> None:
        # Otherwise a woken worker takes the server's core before that has woken the others.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        with borrowed_globals():
            super()._serve()

    def _after_step(self, sent: Mapping[str, list[Any]]) -> bool:
        assert isinstance(self._machine, Worker)
        self._machine.prefetch()
        return True

    def _leave(self) -> None:
        self._tables = {}
        super()._leave()

    def _connect_relay(self) -> None:
        if (relay := self._relay) and relay.generation == self.endpoint.generation:
            self.endpoint.connect(relay.address, relay.peer)

    def _attach_tables(self, server: str, peer: PeerAddress) -> None:
        """They are read in place, like the dense weights, so only a superseded step sees a tear."""
        stores = row_stores(self._plan.layout)
        for name, names in peer.tables.items():
            with suppress(OSError):  # that server has just died
                stores[name].attach(partial(_attach_all, names))
                self._tables[server, name] = stores[name]


def _attach_all(names: list[segments.Name]) -> list[np.ndarray]:
    return [segments.attach_anew(name) for name in names]
