"""The channel within a node: headers cross a Unix socket, and arrays are read in place.

One Ray call costs as much as a small model's whole step. Nothing here blocks, so a frozen peer
stalls no other.
"""

import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

import numpy as np

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery, decode, encode
from parameter_server.transport import segments
from parameter_server.transport.channel import Channel, Endpoint, PeerAddress

_LENGTH = struct.Struct("<Q")
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_SOCKET_BUFFER = 4 << 20


class SharedMemoryChannel(Channel):
    """State: the connection to each peer that has named itself in this generation."""

    name = "shared memory"
    shares_memory = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._selector = endpoint, endpoint.selector
        self._connections: dict[str, _Connection] = {}

    def allocate(self, nbytes: int) -> np.ndarray:
        return segments.allocate(nbytes)

    def listen(self) -> str:
        name = f"\0tapefleet-{secrets.token_hex(8)}"  # in Linux's abstract namespace: no file
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        self._selector.register(listener, EVENT_READ, partial(self._accept, listener))
        return name

    def connect(self, address: str, server: PeerAddress) -> bool:
        endpoint, name = self._endpoint, server.listeners.get(self.name)
        if not name or server.node != endpoint.node:
            return False
        peer = socket.socket(socket.AF_UNIX)
        try:
            peer.connect(name)
        except OSError:
            peer.close()
            return False
        self._connections[address] = self._register(peer)
        self.send({address: Frame(endpoint.address, endpoint.generation, [])})  # names the client
        return True

    def send(self, frames: Mapping[str, Frame]) -> None:
        for address, frame in frames.items():
            connection = self._connections[address]
            connection.send(frame)
            if connection.unsent:
                self._watch(connection, EVENT_READ | EVENT_WRITE)

    def reset(self) -> None:
        for connection in list(self._connections.values()):
            self._drop(connection)

    def _accept(self, listener: socket.socket, events: int) -> Iterable[Delivery]:
        peer, _ = listener.accept()
        credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
            self._register(peer)
        else:  # another user's process, which falls back to the next channel
            peer.close()
        return ()

    def _register(self, peer: socket.socket) -> "_Connection":
        connection = _Connection(peer)
        self._selector.register(peer, EVENT_READ, partial(self._serve, connection))
        return connection

    def _watch(self, connection: "_Connection", events: int) -> None:
        self._selector.modify(connection.socket, events, partial(self._serve, connection))

    def _serve(self, connection: "_Connection", events: int) -> Iterable[Delivery]:
        if events & EVENT_WRITE:
            connection.flush()
            if not connection.unsent:
                self._watch(connection, EVENT_READ)
        if delivery := connection.receive():
            sender, generation, messages = delivery.frame
            if messages:
                return (delivery,)
            if generation == self._endpoint.generation:
                self._connections[sender] = connection
                self._endpoint.route(sender, self)
        elif connection.is_closed:
            self._drop(connection)
        return ()

    def _drop(self, connection: "_Connection") -> None:
        self._selector.unregister(connection.socket)
        connection.socket.close()
        for address in [to for to, each in self._connections.items() if each is connection]:
            del self._connections[address]
            self._endpoint.unroute(address, self)


class _Connection:
    """Length-prefixed packets on a non-blocking socket.

    State: the bytes not yet sent, the packet being received, and the peer's mapped segments.
    """

    def __init__(self, peer: socket.socket) -> None:
        self.socket = peer
        self.is_closed = False
        self.unsent: deque[memoryview] = deque()
        self._packet, self._filled, self._is_length = bytearray(_LENGTH.size), 0, True
        self._segments: dict[int, np.ndarray] = {}  # the peer's stay mapped while it lasts
        peer.setblocking(False)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)

    def send(self, frame: Frame) -> None:
        packet = encode(frame, self._refer)
        self.unsent += memoryview(_LENGTH.pack(len(packet))), memoryview(packet)
        self.flush()

    def flush(self) -> None:
        unsent = self.unsent
        try:
            while unsent:
                sent = self.socket.sendmsg([unsent[0], unsent[1]] if len(unsent) > 1 else unsent)
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.popleft())
                if sent:
                    unsent[0] = unsent[0][sent:]
        except BlockingIOError:
            pass
        except OSError:  # the peer is dead, which the driver detects
            unsent.clear()

    def receive(self) -> Delivery | None:
        """The next frame, if the whole of it has arrived."""
        while not self.is_closed:
            try:
                count = self.socket.recv_into(memoryview(self._packet)[self._filled :])
            except BlockingIOError:
                break
            except OSError:
                count = 0
            self.is_closed = not count
            self._filled += count
            if self._filled == len(self._packet):
                packet, self._is_length = self._packet, not self._is_length
                size = _LENGTH.size if self._is_length else _LENGTH.unpack(packet)[0]
                self._packet, self._filled = bytearray(size), 0
                if self._is_length:
                    try:
                        return decode(packet, self._resolve)
                    except OSError:  # its memory is out of reach: the next channel takes over
                        self.is_closed = True
        return None

    @staticmethod
    def _refer(array: np.ndarray) -> list[Any] | None:
        place = segments.locate(array)
        return place and [*place, array.nbytes]

    def _resolve(self, reference: list[Any]) -> np.ndarray:
        name, offset, nbytes = reference
        if (segment := self._segments.get(name[-1])) is None:
            segment = self._segments[name[-1]] = segments.attach(name)
        return segment[offset : offset + nbytes]
