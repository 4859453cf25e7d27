"""The channel interface, and the endpoint that picks a channel for each peer."""

import selectors
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery


class PeerAddress(NamedTuple):
    """How to reach a server."""

    actor: Any
    node: str
    listeners: Mapping[str, Any]  # what each channel's `listen` returned, by the channel's name
    tables: Mapping[str, Any] = {}  # the shared-memory segments that hold its rows


class Channel(ABC):
    """One way of carrying frames between this process and any number of peers.

    No method blocks or raises because of a peer. A frame arrives whole, with its arrays aligned
    and in C order, or not at all: the protocol recovers from lost, repeated and reordered frames.

    Clients (workers, the driver, the other shards) connect to servers. A channel that waits on
    sockets registers each with `Endpoint.selector`; the key's data is a function from the ready
    events to the deliveries that they yield. It calls `Endpoint.route` when a client has
    connected, and `Endpoint.unroute` when a connection is lost.
    """

    name: str
    shares_memory = False  # whether peers read the arrays from `allocate` in place

    @abstractmethod
    def send(self, frames: Mapping[str, Frame]) -> None:
        """Send each frame to its address, in order."""

    def allocate(self, nbytes: int) -> np.ndarray:
        """Zeroed bytes that this channel sends as cheaply as it can."""
        return np.zeros(nbytes, np.uint8)

    def listen(self) -> Any:
        """Accept clients from now on. They find the result in `PeerAddress.listeners`."""
        return None

    def connect(self, address: str, server: PeerAddress) -> bool:
        """Connect to a server, or return False to leave it to the next channel."""
        return False

    def poll(self, now: float) -> float:
        """Called before each wait. Returns the time by which it must be called again."""
        return float("inf")

    def receive(self) -> Iterable[Delivery]:
        """Called after each wait: what arrived other than through the selector."""
        return ()

    def withdraw(self, address: str) -> Iterable[Frame]:
        """Give up the frames queued for a client that has connected by another channel."""
        return ()

    def reset(self) -> None:  # noqa: B027 (a channel may have no connections)
        """Drop every connection, as a generation ends."""


class Endpoint:
    """A process's end of all its channels. Only `wake` may be called from other threads.

    State: the generation, its servers, and the channel that each peer is routed over.
    """

    def __init__(
        self, address: str, node: str, kinds: Sequence[Callable[["Endpoint"], Channel]]
    ) -> None:
        """`kinds` are in order of preference. The last must reach any peer, connected or not."""
        self.address, self.node, self.generation = address, node, 0
        self.selector = selectors.DefaultSelector()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.selector.register(self._wake_reader, selectors.EVENT_READ, self._on_wake)
        self._servers: Mapping[str, PeerAddress] = {}
        self._routes: dict[str, Channel] = {}
        self._channels = [kind(self) for kind in kinds]
        self.fallback, self.allocate = self._channels[-1], self._channels[0].allocate
        self.shares_memory = self._channels[0].shares_memory

    def listen(self) -> dict[str, Any]:
        return {channel.name: channel.listen() for channel in self._channels}

    def begin(self, generation: int, servers: Mapping[str, PeerAddress]) -> None:
        """Drop the last generation's connections, and connect to this one's servers."""
        self.generation, self._servers = generation, {}
        for channel in self._channels:
            channel.reset()
        self._servers, self._routes = servers, {}
        for address in servers:
            self._connect(address, self._channels)

    def send(self, outbox: Mapping[str, list[Any]]) -> None:
        batches: dict[Channel, dict[str, Frame]] = {}
        for address, messages in outbox.items():
            channel = self._routes.get(address, self.fallback)
            frames = batches[channel] = batches.pop(channel, {})  # so the last frame leaves last
            frames[address] = Frame(self.address, self.generation, messages)
        for channel, frames in batches.items():
            channel.send(frames)

    def receive(self, until: float) -> list[Delivery]:
        """What has arrived, as soon as anything has; or nothing, at `until` or on a `wake`."""
        now = time.monotonic()
        for channel in self._channels:
            until = min(until, channel.poll(now))
        deliveries: list[Delivery] = []
        for key, events in self.selector.select(min(max(until - now, 0), 60)):
            deliveries += key.data(events)
        for channel in self._channels:
            deliveries += channel.receive()
        return deliveries

    def route(self, address: str, channel: Channel) -> None:
        """Send to a client over `channel` from now on, starting with what is queued for it."""
        self._routes[address] = channel
        for frame in self.fallback.withdraw(address):
            channel.send({address: frame})

    def unroute(self, address: str, channel: Channel) -> None:
        """`channel` has lost a peer. A server may yet be alive, and reachable by a later one."""
        self._routes.pop(address, None)
        if address in self._servers:
            self._connect(address, self._channels[self._channels.index(channel) + 1 :])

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

    def _connect(self, address: str, channels: list[Channel]) -> None:
        server = self._servers[address]
        self._routes[address] = next(each for each in channels if each.connect(address, server))

    def _on_wake(self, events: int) -> Iterable[Delivery]:
        self._wake_reader.recv(4096)
        return ()
