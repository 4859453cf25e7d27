"""The way between processes of one node: headers on a Unix socket, arrays left where they are.

One Ray call costs as much as a small model's whole step. Nothing here blocks, so a frozen peer
holds nobody up.
"""

import os
import secrets
import socket
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from parameter_server.protocol import serialization
from parameter_server.protocol.messages import Frame
from parameter_server.transport import segments

_LENGTH = struct.Struct("<Q")
_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_SOCKET_BUFFER = 4 << 20


class Listener:
    """Its name is in Linux's abstract namespace, so it leaves no file behind."""

    def __init__(self) -> None:
        self.name = f"\0tapefleet-{secrets.token_hex(8)}"
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.bind(self.name)
        self.socket.listen(socket.SOMAXCONN)

    def accept(self) -> "Connection | None":
        peer, _ = self.socket.accept()
        credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(credentials)[1] == os.geteuid():
            return Connection(peer)
        peer.close()
        return None


class Connection:
    def __init__(self, peer: socket.socket) -> None:
        self.socket = peer
        self.is_closed = False
        self.unsent: deque[memoryview] = deque()
        self._packet, self._filled, self._is_length = bytearray(_LENGTH.size), 0, True
        self._segments: dict[int, np.ndarray] = {}  # the peer's stay mapped while it lasts
        peer.setblocking(False)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)

    @classmethod
    def dial(cls, name: str) -> Self | None:
        peer = socket.socket(socket.AF_UNIX)
        try:
            peer.connect(name)
        except OSError:
            peer.close()
            return None
        return cls(peer)

    def send(self, frame: Frame) -> None:
        packet = serialization.encode(frame, self._refer)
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
        except OSError:  # the peer is dead, which is the driver's business
            unsent.clear()

    def receive(self) -> Iterator[serialization.Delivery]:
        """The next frame, if the whole of it has arrived."""
        while not self.is_closed:
            try:
                count = self.socket.recv_into(memoryview(self._packet)[self._filled :])
            except BlockingIOError:
                return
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
                        yield serialization.decode(packet, self._resolve)
                    except OSError:  # its memory is gone or out of reach: Ray calls take over
                        self.is_closed = True
                    return

    @staticmethod
    def _refer(array: np.ndarray) -> list[Any] | None:
        place = segments.locate(array)
        return place and [*place, array.nbytes]

    def _resolve(self, reference: list[Any]) -> np.ndarray:
        name, offset, nbytes = reference
        if (segment := self._segments.get(name[-1])) is None:
            segment = self._segments[name[-1]] = segments.attach(name)
        return segment[offset : offset + nbytes]
