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
from parameter_server.protocol.serialization import Delivery, decode, encoder, packet_size
from parameter_server.transport import segments
from parameter_server.transport.channel import Channel, Endpoint, PeerAddress

_HEAD = 512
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

    def connect(self, address: str, server: PeerAddress) -> "_Connection | None":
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
    """Packets, each padded to `_HEAD` bytes, so that a step's packets take one read.

    State: unsent bytes, the packet coming in, and the peer's segments.
    """

    def __init__(self, peer: socket.socket, endpoint: Endpoint) -> None:
        self._socket, self._endpoint = peer, endpoint
        self._encode = encoder(segments.locate)
        self._unsent: deque[bytes | memoryview] = deque()
        self._packet, self._filled = bytearray(_HEAD), 0
        self._segments: dict[int, np.ndarray] = {}  # the peer's stay mapped while it lasts
        peer.setblocking(False)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        endpoint.selector.register(peer, EVENT_READ, self._serve)

    def send(self, frame: Frame) -> None:
        self._unsent.append(self._encode(frame).ljust(_HEAD))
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
                if (sent := self._socket.send(unsent[0])) < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[sent:]
                else:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except OSError:  # the peer is dead, which the driver detects
            unsent.clear()

    def _receive(self) -> Delivery:
        while count := self._socket.recv_into(memoryview(self._packet)[self._filled :]):
            self._filled += count
            if self._filled < len(packet := self._packet):
                continue
            if (size := packet_size(packet)) <= len(packet):
                self._packet, self._filled = bytearray(_HEAD), 0
                return decode(packet, self._resolve)
            self._packet = bytearray(size)
            self._packet[:_HEAD] = packet
        raise ConnectionResetError

    def _resolve(self, place: list[Any], dtype: str, shape: list[int]) -> np.ndarray:
        name, offset = place
        if (segment := self._segments.get(name[-1])) is None:
            segment = self._segments[name[-1]] = segments.attach(name)
        return np.ndarray(shape, dtype, segment, offset)
