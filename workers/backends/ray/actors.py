"""What runs in each Ray actor of a run."""

import importlib.util
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import psutil
import ray

from parameter_server.protocol import errors
from parameter_server.protocol.messages import Frame, PullRows, Rows
from parameter_server.protocol.serialization import Delivery
from parameter_server.transport import segments
from parameter_server.transport.actor import Host, ServerHost
from parameter_server.transport.endpoint import Endpoint, PeerAddress
from parameter_server.transport.ray_calls import Parcel
from tapes.devices import ArrayModule, load_device
from tapes.kernels import take_rows
from workers.backends.ray.pickling import Payload
from workers.driver.plan import Plan
from workers.worker import arithmetic
from workers.worker.slot_state import State
from workers.worker.worker import Superseded, Worker

LIBRARIES = "numpy", "numba"  # whose versions can change bits
_ASK_AGAIN_SECONDS = 3.0


class ActorConfig(NamedTuple):
    """What every actor of a run is told."""

    device: str
    shared_bytes: int | None  # that the lane needs; None turns it off
    search_path: list[str]
    environment: dict[str, str]


class ActorInfo(NamedTuple):
    """What an actor says of itself once it is up."""

    pid: int
    born: float
    node: str
    host: str
    lane: str | None
    shortage: str | None
    arithmetic: str
    versions: dict[str, str]


def library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in LIBRARIES}


class Actor:
    """Ray's side of a server or a worker. Its calls run on several threads."""

    def start(self, address: str, briefing: ActorConfig, crate: Payload) -> ActorInfo | bytes:
        """Who this is, or why it cannot take part."""
        try:
            return self._start(address, briefing, crate)
        except Exception as error:
            return errors.pack(_on_this_node(error))

    def exchange(self, *arguments: Any) -> list[Parcel]:
        return self._host.endpoint.exchange(*arguments)

    def invoke(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._host, method)(*arguments)
        if method == "begin" or (method == "holdings" and arguments[0] == "release"):
            arithmetic.return_free_memory()
        return result

    def _start(self, address: str, briefing: ActorConfig, crate: Payload) -> ActorInfo:
        os.environ.update(briefing.environment)
        if briefing.search_path:  # the driver's own, ahead of the folders that Ray adds
            sys.path[:] = dict.fromkeys([*briefing.search_path, *sys.path])
        if missing := [name for name in LIBRARIES if not importlib.util.find_spec(name)]:
            raise ModuleNotFoundError(name=missing[0])
        arithmetic.tune_allocator()
        contents = crate.open()
        self._for_life = ExitStack()
        self._for_life.enter_context(arithmetic.one_thread())  # after the job's imports
        node = ray.get_runtime_context().get_node_id()
        shortage = (
            None if briefing.shared_bytes is None else segments.shortage(briefing.shared_bytes)
        )
        has_lane = briefing.shared_bytes is not None and not shortage
        endpoint, lane = Endpoint(address, node, has_lane=has_lane), None
        if isinstance(contents, Plan):
            self._host: Host = WorkerHost(endpoint, contents, load_device(briefing.device))
        else:
            self._host = server = ServerHost(endpoint, contents, int(address.rpartition("-")[2]))
            lane = server.lane
        self._host.start()
        born = psutil.Process().create_time()
        about = shortage, arithmetic.signature(), library_versions()
        return ActorInfo(os.getpid(), born, node, platform.node(), lane, *about)


def _on_this_node(error: Exception) -> Exception:
    if not isinstance(error, ModuleNotFoundError):
        error.add_note(f"Raised while an actor was starting on {platform.node()}.")
        return error
    return ModuleNotFoundError(
        f"The node {platform.node()} has no module {error.name!r}, which the run needs. Install "
        "it on every node or, if it is your own, put it beside the job's file."
    )


class WorkerHost(Host):
    is_remote = True

    def __init__(self, endpoint: Endpoint, plan: Plan, device: ArrayModule) -> None:
        super().__init__(endpoint)
        self._plan, self._device = plan, device
        self._tables: dict[tuple[str, str], np.ndarray] = {}  # by server and name

    def begin(
        self, generation: int, servers: dict[str, PeerAddress], states: dict[int, State]
    ) -> None:
        def chore() -> None:
            if generation > self.endpoint.generation:  # calls can overtake each other
                self._leave()
                self.endpoint.begin(generation, servers)
                self._tables = dict(self._tables_on_this_node(servers))
                self._party = Worker(self._plan, generation, self._device, self, states)

        self._in_turn(chore)

    def leave(self, generation: int) -> None:
        self._in_turn(lambda: self._leave() if self.endpoint.generation <= generation else None)

    def slot_states(self, applied: int) -> dict[int, State]:
        def chore() -> dict[int, State]:
            assert isinstance(self._party, Worker)
            return self._party.slot_states(applied)

        return self._in_turn(chore)

    def allocate(self, nbytes: int) -> np.ndarray:
        return self.endpoint.allocate(nbytes)

    def ask(self, requests: dict[str, PullRows]) -> dict[str, Delivery]:
        answers: dict[str, Delivery] = {}
        for server, pull in requests.items():
            if (table := self._tables.get((server, pull.table))) is not None:
                found = take_rows(table, pull.places)
                frame = Frame(server, self.endpoint.generation, [Rows(pull.request, found)])
                answers[server] = Delivery(frame, found.nbytes)
        patience, again_at = _ASK_AGAIN_SECONDS, 0.0
        while len(answers) < len(requests):
            if self._chores:  # the driver has moved on
                raise Superseded
            if time.monotonic() >= again_at:
                self.endpoint.send(
                    {to: [each] for to, each in requests.items() if to not in answers}
                )
                again_at, patience = time.monotonic() + patience, 2 * patience
            for frame, size in self.endpoint.receive(again_at):
                rows = [each for each in frame.messages if isinstance(each, Rows)]
                if others := [each for each in frame.messages if not isinstance(each, Rows)]:
                    self._set_aside.append(
                        Delivery(frame._replace(messages=others), 0 if rows else size)
                    )
                for each in rows:
                    if each.request == requests[frame.sender].request:
                        answers[frame.sender] = Delivery(frame._replace(messages=[each]), size)
        return answers

    def _serve(self) -> None:
        # Or a worker that a server wakes takes its core, before it has woken the other workers.
        with suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        super()._serve()

    def _leave(self) -> None:
        self._tables = {}
        super()._leave()

    def _tables_on_this_node(
        self, servers: dict[str, PeerAddress]
    ) -> Iterator[tuple[tuple[str, str], np.ndarray]]:
        """Read in place like the dense weights, they can be torn only in a superseded step."""
        for server, card in servers.items():
            for name, segment in card.tables.items() if self.endpoint.is_near(card) else ():
                with suppress(OSError):  # that server has just died
                    spec = self._plan.layout.table_spec(name)
                    yield (server, name), spec.at(segments.attach(segment))
