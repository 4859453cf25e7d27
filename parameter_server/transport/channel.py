"""The channel interface, and the endpoint that picks a channel for each peer."""

import os
import selectors
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery


class PeerAddress(NamedTuple):
    """How to reach a server."""

    actor: Any
    node: str
    listeners: Mapping[str, Any]  # what each channel's `listen` returned, by the channel's name
    tables: Mapping[str, Any] = {}  # the shared-memory segments that hold its rows


class Connection(Protocol):
    def send(self, frame: Frame) -> None: ...

    def close(self) -> None: ...


class Channel(Protocol):
    """One way of carrying frames between clients (workers, the driver, other shards) and servers.

    No method blocks or raises because of a peer. A frame arrives whole, with its arrays aligned
    and in C order, or not at all: the protocol recovers from lost, repeated and reordered frames.

    A channel registers its sockets with `Endpoint.selector`, each with a function from the ready
    events to the deliveries. It tells the endpoint of connections by `route` and `unroute`.
    """

    name: str

    def listen(self) -> Any:
        """Accept clients from now on. They find the result in `PeerAddress.listeners`."""

    def connect(self, server: PeerAddress) -> Connection | None:
        """None leaves that server to the next channel."""


class Fallback(Channel, Protocol):
    """The last channel. It reaches any peer, and calls `Endpoint.wake` when frames arrive."""

    def hold(self, frames: Mapping[str, Frame]) -> None:
        """Keep frames for clients that have no connection, until they ask."""

    def withdraw(self, client: str) -> Iterable[Frame]:
        """Give up the frames held for a client that has connected by another channel."""

    def poll(self, now: float) -> float:
        """Called before each wait. Returns the time by which it must be called again."""

    def receive(self) -> Iterable[Delivery]: ...

    def reset(self) -> None: ...


class Endpoint:
    """A process's end of all its channels. Only `wake` may be called from other threads.

    State: the generation, each peer's connection, and the channels yet to try for each server.
    """

    def __init__(self, address: str, node: str, *kinds: Callable[["Endpoint"], Any]) -> None:
        """`kinds` make the channels, in order of preference. The last makes a `Fallback`."""
        self.address, self.node, self.generation = address, node, 0
        self.selector = selectors.DefaultSelector()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.selector.register(self._wake_reader, selectors.EVENT_READ, self._on_wake)
        self._routes: dict[str, Connection] = {}
        self._untried: dict[str, Iterator[Connection]] = {}
        self._channels: list[Channel] = [kind(self) for kind in kinds[:-1]]
        self.fallback: Fallback = kinds[-1](self)
        self._channels.append(self.fallback)

    def listen(self) -> dict[str, Any]:
        return {channel.name: channel.listen() for channel in self._channels}

    def begin(self, generation: int, servers: Mapping[str, PeerAddress]) -> None:
        """Drop the last generation's connections, and connect to this one's servers."""
        while self._routes:
            self._routes.popitem()[1].close()
        self.fallback.reset()
        self.generation = generation
        self._untried = {to: self._connections(server) for to, server in servers.items()}
        self._routes = {to: next(connections) for to, connections in self._untried.items()}

    def send(self, outbox: Mapping[str, list[Any]]) -> None:
        unrouted = {}
        for address, messages in outbox.items():
            frame = Frame(self.address, self.generation, messages)
            if connection := self._routes.get(address):
                connection.send(frame)
            else:
                unrouted[address] = frame
        if unrouted:
            self.fallback.hold(unrouted)

    def receive(self, until: float, spin_seconds: float = 0.0) -> list[Delivery]:
        """What has arrived, as soon as anything has; or nothing, at `until` or on a `wake`.

        It polls for `spin_seconds` before it sleeps, and meanwhile yields to any other thread.
        """
        now = time.monotonic()
        until = min(until, self.fallback.poll(now), now + 60)
        spin_until, ready = min(now + spin_seconds, until), []
        while now < spin_until and not (ready := self.selector.select(0)):
            os.sched_yield()
            now = time.monotonic()
        deliveries: list[Delivery] = []
        for key, events in ready or self.selector.select(max(until - now, 0)):
            deliveries += key.data(events)
        return deliveries

    def route(self, client: str, connection: Connection) -> None:
        """Send to a client over `connection` from now on, starting with what is held for it."""
        self._routes[client] = connection
        for frame in self.fallback.withdraw(client):
            connection.send(frame)

    def unroute(self, connection: Connection) -> None:
        """`connection` is lost. A server may yet be alive, and reachable by a later channel."""
        for address in [to for to, each in self._routes.items() if each is connection]:
            del self._routes[address]
            if address in self._untried:
                self._routes[address] = next(self._untried[address])

    def wake(self) -> None:
        with suppress(OSError):  # a wake is pending already, or the endpoint is closed
            self._wake_writer.send(b"!")

    def close(self) -> None:
        self.begin(self.generation, {})
        for key in list(self.selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self.selector.close()
        self._wake_writer.close()

    def _connections(self, server: PeerAddress) -> Iterator[Connection]:
        return filter(None, (channel.connect(server) for channel in self._channels))

    def _on_wake(self, events: int) -> Iterable[Delivery]:
        self._wake_reader.recv(4096)
        return self.fallback.receive()
