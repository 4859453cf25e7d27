"""One process's end of both transports. Its owner need not know which is in use."""

import selectors
import socket
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery
from parameter_server.transport import segments
from parameter_server.transport.ray_calls import Mailbox, Parcel, RpcClient, pack, unpack
from parameter_server.transport.shared_memory import Connection, Listener

_READ, _BOTH = selectors.EVENT_READ, selectors.EVENT_READ | selectors.EVENT_WRITE


class PeerAddress(NamedTuple):
    """How to reach a server."""

    actor: Any
    node: str
    lane: str | None
    tables: Mapping[str, segments.Name] = {}  # its parts of them, in shared memory


class Endpoint:
    """Only `exchange` and `wake` may be called from other threads than the owner's."""

    def __init__(self, address: str, node: str, *, has_lane: bool) -> None:
        self.address, self.node, self.has_lane = address, node, has_lane
        self.generation = 0
        self._selector = selectors.DefaultSelector()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._alarm, _READ)
        self._connections: dict[str, Connection] = {}
        self._servers: Mapping[str, PeerAddress] = {}
        self._lines: dict[str, RpcClient] = {}
        self._mailboxes: dict[str, Mailbox] = {}
        self._nodes: dict[str, str] = {}  # each caller's
        self._called_in: deque[Delivery] = deque()

    def is_near(self, card: PeerAddress) -> bool:
        return self.has_lane and card.node == self.node

    def allocate(self, nbytes: int) -> np.ndarray:
        """Zeroed bytes that processes on the lane can read in place."""
        return segments.allocate(nbytes) if self.has_lane else np.zeros(nbytes, np.uint8)

    def listen(self) -> str | None:
        if not self.has_lane:
            return None
        listener = Listener()
        self._selector.register(listener.socket, _READ, listener)
        return listener.name

    def begin(self, generation: int, servers: Mapping[str, PeerAddress]) -> None:
        """Hang up on the last generation, and connect to this one's servers."""
        self._servers = {}
        for connection in list(self._connections.values()):
            self._drop(connection)
        self.generation, self._servers, self._lines, self._mailboxes = generation, servers, {}, {}
        for address, card in servers.items():
            if self.is_near(card) and card.lane and (dialled := Connection.dial(card.lane)):
                self._selector.register(dialled.socket, _READ, dialled)
                self._connections[address] = dialled
                dialled.send(Frame(self.address, generation, []))  # to say who is calling
            else:
                self._open_line(address)

    def send(self, outbox: Mapping[str, list[Any]]) -> None:
        shared: dict[int, Any] = {}
        for address, messages in outbox.items():
            frame = Frame(self.address, self.generation, messages)
            if connection := self._connections.get(address):
                connection.send(frame)
                self._watch_writes(connection)
            elif line := self._lines.get(address):
                line.send(frame)
            else:
                is_shared = self._has_neighbour(address, outbox)
                self._mailbox(address).put(frame, shared if is_shared else None)

    def receive(self, until: float) -> list[Delivery]:
        """What has arrived, as soon as anything has; or nothing, at `until` or a `wake`."""
        now = time.monotonic()
        for line in self._lines.values():
            if line.poll_at <= now:
                line.send(None)
            until = min(until, line.poll_at)
        deliveries: list[Delivery] = []
        for key, events in self._selector.select(min(max(until - now, 0), 60)):
            if isinstance(key.data, Connection):
                deliveries += self._serve(key.data, events)
            elif key.data is None:
                self._alarm.recv(4096)
            elif accepted := key.data.accept():
                self._selector.register(accepted.socket, _READ, accepted)
        for line in self._lines.values():
            deliveries += line.receive()
        while self._called_in:
            deliveries.append(self._called_in.popleft())
        return deliveries

    def exchange(self, caller: tuple[str, int, str], packet: bytes, *attached: Any) -> list[Parcel]:
        """The server's side of a `RpcClient`'s call."""
        address, generation, node = caller
        mailbox = self._mailbox(address) if generation == self.generation else Mailbox()
        self._nodes[address] = node
        if packet:
            self._called_in.append(unpack(packet, list(attached)))
            self.wake()
        letters = mailbox.take(hold=True)
        return [pack(frame, None if node == self.node else shared) for frame, shared in letters]

    def wake(self) -> None:
        with suppress(OSError):  # it is ringing already, or closed
            self._bell.send(b"!")

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            if isinstance(key.fileobj, socket.socket):
                key.fileobj.close()
        self._selector.close()
        self._bell.close()
        self._lines = {}

    def _has_neighbour(self, address: str, outbox: Mapping[str, list[Any]]) -> bool:
        """Whether another client on its node gets one of the same messages, or may."""
        node, own = self._nodes.get(address), set(map(id, outbox[address]))
        return node is None or any(
            other != address and self._nodes.get(other, node) == node
            for other, messages in outbox.items()
            if other not in self._connections and not own.isdisjoint(map(id, messages))
        )

    def _mailbox(self, address: str) -> Mailbox:
        return self._mailboxes.get(address) or self._mailboxes.setdefault(address, Mailbox())

    def _serve(self, connection: Connection, events: int) -> list[Delivery]:
        if events & selectors.EVENT_WRITE:
            connection.flush()
            if not connection.unsent:
                self._selector.modify(connection.socket, _READ, connection)
        deliveries = []
        for delivery in connection.receive():
            sender, generation, messages = delivery.frame
            if messages:
                deliveries.append(delivery)
            elif generation == self.generation:
                self._connections[sender] = connection
                for frame, _ in self._mailbox(sender).take(hold=False):
                    connection.send(frame)
                self._watch_writes(connection)
        if connection.is_closed:
            self._drop(connection)
        return deliveries

    def _watch_writes(self, connection: Connection) -> None:
        if connection.unsent:
            self._selector.modify(connection.socket, _BOTH, connection)

    def _drop(self, connection: Connection) -> None:
        self._selector.unregister(connection.socket)
        connection.socket.close()
        for address in [to for to, each in self._connections.items() if each is connection]:
            del self._connections[address]
            if address in self._servers:  # it may be alive, and run by another user
                self._open_line(address)

    def _open_line(self, address: str) -> None:
        caller = self.address, self.generation, self.node
        self._lines[address] = RpcClient(self._servers[address].actor, caller, self.wake)
