"""The channel within a node: headers cross a Unix socket, and arrays are read in place.

One Ray call costs as much as a small model's whole step. Nothing here blocks, so a frozen peer
stalls no other.
"""

import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Iterable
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
    name = "shared memory"

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def listen(self) -> str:
        name = f"\0tapefleet-{secrets.token_hex(8)}"  # in Linux's abstract namespace: no file
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(name)
        listener.listen(socket.SOMAXCONN)
        self._endpoint.selector.register(listener, EVENT_READ, partial(self._accept, listener))
        return name

    def connect(self, server: PeerAddress) -> "_Connection | None":
        endpoint, name = self._endpoint, server.listeners.get(self.name)
        if not name or server.node != endpoint.node:
            return None
        peer = socket.socket(socket.AF_UNIX)
        try:
            peer.connect(name)
        except OSError:
            peer.close()
            return None
        connection = _Connection(peer, endpoint)
        connection.send(Frame(endpoint.address, endpoint.generation, []))  # names the client
        return connection

    def _accept(self, listener: socket.socket, events: int) -> Iterable[Delivery]:
        peer, _ = listener.accept()
        credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
            _Connection(peer, self._endpoint)
        else:  # another user's process, which falls back to the next channel
            peer.close()
        return ()


class _Connection:
    """Length-prefixed packets. State: unsent bytes, the packet coming in, the peer's segments."""

    def __init__(self, peer: socket.socket, endpoint: Endpoint) -> None:
        self._socket, self._endpoint = peer, endpoint
        self._unsent: deque[memoryview] = deque()
        self._packet, self._filled, self._is_length = bytearray(_LENGTH.size), 0, True
        self._segments: dict[int, np.ndarray] = {}  # the peer's stay mapped while it lasts
        peer.setblocking(False)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        endpoint.selector.register(peer, EVENT_READ, self._serve)

    def send(self, frame: Frame) -> None:
        packet = encode(frame, self._refer)
        self._unsent += memoryview(_LENGTH.pack(len(packet))), memoryview(packet)
        self._flush()
        if self._unsent:
            self._endpoint.selector.modify(self._socket, EVENT_READ | EVENT_WRITE, self._serve)

    def close(self) -> None:
        self._endpoint.selector.unregister(self._socket)
        self._socket.close()

    def _serve(self, events: int) -> Iterable[Delivery]:
        if events & EVENT_WRITE:
            self._flush()
            if not self._unsent:
                self._endpoint.selector.modify(self._socket, EVENT_READ, self._serve)
        try:
            delivery = self._receive()
        except BlockingIOError:  # the rest of the frame is yet to come
            return ()
        except OSError:  # the peer is gone, or its memory out of reach: the next channel takes over
            self.close()
            self._endpoint.unroute(self)
            return ()
        sender, generation, messages = delivery.frame
        if messages:
            return (delivery,)
        if generation == self._endpoint.generation:
            self._endpoint.route(sender, self)
        return ()

    def _flush(self) -> None:
        unsent = self._unsent
        try:
            while unsent:
                sent = self._socket.sendmsg([unsent[0], unsent[1]] if len(unsent) > 1 else unsent)
                while unsent and sent >= len(unsent[0]):
                    sent -= len(unsent.popleft())
                if sent:
                    unsent[0] = unsent[0][sent:]
        except BlockingIOError:
            pass
        except OSError:  # the peer is dead, which the driver detects
            unsent.clear()

    def _receive(self) -> Delivery:
        while count := self._socket.recv_into(memoryview(self._packet)[self._filled :]):
            self._filled += count
            if self._filled == len(self._packet):
                packet, self._is_length = self._packet, not self._is_length
                size = _LENGTH.size if self._is_length else _LENGTH.unpack(packet)[0]
                self._packet, self._filled = bytearray(size), 0
                if self._is_length:
                    return decode(packet, self._resolve)
        raise ConnectionResetError

    @staticmethod
    def _refer(array: np.ndarray) -> list[Any] | None:
        place = segments.locate(array)
        return place and [*place, array.nbytes]

    def _resolve(self, reference: list[Any]) -> np.ndarray:
        name, offset, nbytes = reference
        if (segment := self._segments.get(name[-1])) is None:
            segment = self._segments[name[-1]] = segments.attach(name)
        return segment[offset : offset + nbytes]
