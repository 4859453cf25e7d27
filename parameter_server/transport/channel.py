"""The channel interface, and the endpoint that picks a channel for each peer."""

import itertools
import math
import os
import selectors
import socket
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeAlias

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery

Handler: TypeAlias = Callable[[int], Iterable[Delivery]]  # from a socket's ready events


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

    Large arrays are read after `send` returns. So write to one only when what it holds no longer
    counts: its update is closed, or its version superseded.

    A channel registers its sockets with `Endpoint.selector`, each with a `Handler`. It tells the
    endpoint of connections by `route` and `unroute`.
    """

    name: str

    def listen(self) -> Any:
        """Accept clients from now on. They find the result in `PeerAddress.listeners`."""

    def connect(self, address: str, server: PeerAddress) -> Connection | None:
        """None leaves that server to the next channel."""

    def poll(self, now: float) -> float:
        """Called before each wait. Returns the time by which it must be called again."""
        return math.inf

    def on_call(self, client: str, node: str) -> None:
        """That client has come by the fallback."""
        return

    def reset(self) -> None:
        """The generation is over."""
        return

    def shut_down(self) -> None:
        """Free whatever is not a socket in the selector."""
        return


class Fallback(Channel, Protocol):
    """The last channel. It reaches any peer, and calls `Endpoint.wake` when frames arrive."""

    def hold(self, frames: Mapping[str, Frame]) -> None:
        """Keep frames for clients that have no connection, until they ask."""

    def withdraw(self, client: str) -> Iterable[Frame]:
        """Give up the frames held for a client that has connected by another channel."""

    def call(self, server: PeerAddress, frame: Frame | None) -> None:
        """Carry one frame, if any, and fetch what the server holds, without a connection."""

    def receive(self) -> Iterable[Delivery]: ...


class Endpoint:
    """A process's end of all its channels. Only `wake` may be called from other threads.

    State: the generation, its servers with the channels yet to try for each, each peer's
    connection, and the handlers to run before the next wait.
    """

    def __init__(
        self,
        address: str,
        node: str,
        *kinds: Callable[["Endpoint"], Any],
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        """`kinds` make the channels, in order of preference. The last makes a `Fallback`."""
        self.address, self.node, self.generation = address, node, 0
        self.warn = warn  # the user
        self.selector = selectors.DefaultSelector()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.selector.register(self._wake_reader, selectors.EVENT_READ, self._on_wake)
        self._routes: dict[str, Connection] = {}
        self._servers: dict[str, PeerAddress] = {}
        self._untried: dict[str, Iterator[Connection]] = {}
        self._revisits: dict[Handler, None] = {}
        self._channels: list[Channel] = [kind(self) for kind in kinds[:-1]]
        self.fallback: Fallback = kinds[-1](self)
        self._channels.append(self.fallback)

    def listen(self) -> dict[str, Any]:
        return {channel.name: channel.listen() for channel in self._channels}

    def begin(self, generation: int, servers: Mapping[str, PeerAddress]) -> None:
        """Drop the last generation's connections, and connect to this one's servers."""
        while self._routes:
            self._routes.popitem()[1].close()
        for channel in self._channels:
            channel.reset()
        self.generation, self._servers, self._untried = generation, {}, {}
        for address, server in servers.items():
            self.connect(address, server)

    def connect(self, address: str, server: PeerAddress) -> None:
        """Add a server to this generation's."""
        self._servers[address], self._untried[address] = server, self._connections(address, server)
        self.route(address, next(self._untried[address]))

    def disconnect(self, address: str) -> None:
        """Stop calling a server that is gone for good."""
        del self._servers[address], self._untried[address]
        self._routes.pop(address).close()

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
        until = min(until, now + 60, *[channel.poll(now) for channel in self._channels])
        deliveries: list[Delivery] = []
        handlers, self._revisits = self._revisits, {}
        for handler in handlers:
            deliveries += handler(selectors.EVENT_READ)
        if deliveries or self._revisits:
            until = now
        spin_until, ready = min(now + spin_seconds, until), []
        while now < spin_until and not (ready := self.selector.select(0)):
            os.sched_yield()
            now = time.monotonic()
        for key, events in ready or self.selector.select(max(until - now, 0)):
            deliveries += key.data(events)
        return deliveries

    def revisit(self, handler: Handler) -> None:
        """Run `handler` before the next wait, whether or not its socket is ready."""
        self._revisits[handler] = None

    def route(self, peer: str, connection: Connection) -> None:
        """Send to a peer over `connection` from now on, starting with what is held for it."""
        if (before := self._routes.get(peer)) is connection:
            return
        if before and peer in self._servers:
            before.close()
        self._routes[peer] = connection
        for frame in self.fallback.withdraw(peer):
            connection.send(frame)

    def unroute(self, connection: Connection) -> None:
        """`connection` is lost. A server may yet be alive, and reachable by a later channel."""
        for address in [to for to, each in self._routes.items() if each is connection]:
            del self._routes[address]
            if address in self._untried:
                self._routes[address] = next(self._untried[address])

    def call(self, server: str, frame: Frame | None) -> None:
        """Use the fallback once, for a frame that the server's connection cannot carry."""
        self.fallback.call(self._servers[server], frame)

    def on_call(self, client: str, node: str) -> None:
        for channel in self._channels[:-1]:
            channel.on_call(client, node)

    def wake(self) -> None:
        with suppress(OSError):  # a wake is pending already, or the endpoint is closed
            self._wake_writer.send(b"!")

    def close(self) -> None:
        self.begin(self.generation, {})
        for channel in self._channels[:-1]:
            channel.shut_down()
        for key in list(self.selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self.selector.close()
        self._wake_writer.close()

    def _connections(self, address: str, server: PeerAddress) -> Iterator[Connection]:
        channels = itertools.chain(self._channels, itertools.repeat(self.fallback))
        return filter(None, (channel.connect(address, server) for channel in channels))

    def _on_wake(self, events: int) -> Iterable[Delivery]:
        self._wake_reader.recv(4096)
        return self.fallback.receive()
