"""A frame as a ZeroMQ message: its packet, then a part for each large array, which is not copied.

ZeroMQ delivers all the parts of a message or none, so a reset in mid-frame only loses that frame.
"""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from selectors import EVENT_READ
from typing import Any, TypeAlias

import numpy as np
import zmq

from parameter_server.protocol.messages import RECORDS, Frame
from parameter_server.protocol.serialization import Delivery, decode, encoder
from parameter_server.transport.channel import Endpoint
from parameter_server.transport.tcp.settings import TcpSettings

Parts: TypeAlias = list[zmq.Frame]

_INLINE_BYTES = 32 << 10  # below this, a copy costs less than tracking the array
_ALIGNMENT = 8  # ZeroMQ's buffers have no more. NumPy asks only for that of an element
_MESSAGES_A_TURN = 256  # so that a flood does not keep the state machine from stepping
_OPTIONS = {
    zmq.LINGER: 0,
    zmq.SNDHWM: 8192,  # in messages. `Backlog` counts the bytes of large ones
    zmq.RCVHWM: 64,
    zmq.HANDSHAKE_IVL: 3_000,  # ZeroMQ holds a stranger's bytes for that long
    zmq.CONNECT_TIMEOUT: 2_000,
    zmq.RECONNECT_IVL_MAX: 1_000,
    # After a cut, TCP would back off for minutes. A new connection is quicker.
    zmq.TCP_MAXRT: 15_000,
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 5,
    zmq.TCP_KEEPALIVE_INTVL: 2,
}
# As plain integers, since arithmetic on flags takes longer than a send.
_LAST, _MORE, _POLLIN = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE), int(zmq.POLLIN)
_KINDS = frozenset(RECORDS)


class OversizeError(Exception):
    """A frame is larger than the peer accepts."""


class Backlog:
    """State: the large parts that ZeroMQ has yet to send to one peer, and their bytes."""

    def __init__(self) -> None:
        self._unsent: deque[tuple[zmq.MessageTracker, int]] = deque()
        self._nbytes = 0

    @property
    def nbytes(self) -> int:
        while self._unsent and self._unsent[0][0].done:
            self._nbytes -= self._unsent.popleft()[1]
        return self._nbytes

    def add(self, tracker: zmq.MessageTracker, nbytes: int) -> None:
        self._unsent.append((tracker, nbytes))
        self._nbytes += nbytes


class Wire:
    """A ZeroMQ socket in an endpoint's selector.

    State: the arrays of the frame being encoded, and whether a bad frame has been reported.
    """

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        endpoint: Endpoint,
        settings: TcpSettings,
        on_message: Callable[[Parts], Delivery | None],
    ) -> None:
        self.socket = socket
        self._endpoint, self._settings, self._on_message = endpoint, settings, on_message
        self._arrays: list[np.ndarray] = []
        self._has_warned = False
        self._encode = encoder(self._refer)
        for option, value in (_OPTIONS | {zmq.MAXMSGSIZE: settings.frame_bytes}).items():
            socket.set(option, value)
        endpoint.selector.register(socket.fileno(), EVENT_READ, self.serve)
        endpoint.revisit(self.serve)

    def send(self, envelope: Iterable[bytes], frame: Frame, backlog: Backlog) -> None:
        """A frame that finds the peer's queue full is lost."""
        packet = self._encode(frame)
        arrays, self._arrays = self._arrays, []
        size = len(packet) + sum(array.nbytes for array in arrays)
        if size > self._settings.frame_bytes:
            raise OversizeError
        if backlog.nbytes >= self._settings.backlog_bytes:
            return
        if size < _INLINE_BYTES:
            self.send_parts(*envelope, packet)
            return
        *first, final = packet, *arrays
        last = zmq.Frame(final, copy=False, track=True)  # when that has gone, all have
        self.send_parts(*envelope, *map(zmq.Frame, first), last)
        assert last.tracker
        backlog.add(last.tracker, size)

    def send_parts(self, *parts: bytes | zmq.Frame) -> None:
        self._endpoint.revisit(self.serve)  # a send may use up the signal that messages are in
        with suppress(zmq.Again):  # which only a first part gets
            for part in parts[:-1]:
                self.socket.send(part, _MORE)
            self.socket.send(parts[-1], _LAST)

    def unpack(self, parts: Parts) -> Delivery | None:
        """None, and a warning the first time, unless they are a frame within the limit."""
        is_small = sum(map(len, parts)) <= self._settings.frame_bytes
        delivery = _decode(parts) if is_small else None
        if not (delivery or self._has_warned):
            self._has_warned = True
            self._endpoint.warn(
                f"{self._endpoint.address} dropped a TCP frame that it could not read. If the run "
                "stalls, choose transport='ray'."
            )
        return delivery

    def close(self) -> None:
        self._endpoint.selector.unregister(self.socket.fileno())
        self.socket.close()

    def _refer(self, array: Any) -> list[int] | None:
        if array.nbytes < _INLINE_BYTES:
            return None
        self._arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return [len(self._arrays)]

    def serve(self, events: int = EVENT_READ) -> list[Delivery]:
        """The descriptor signals only a change, so read on until no message is left."""
        socket: Any = self.socket
        deliveries: list[Delivery] = []
        for _ in range(_MESSAGES_A_TURN):
            if socket.closed or not socket.get(zmq.EVENTS) & _POLLIN:
                return deliveries
            parts = [socket.recv(copy=False)]
            while parts[-1].more:
                parts.append(socket.recv(copy=False))
            if delivery := self._on_message(parts):
                deliveries.append(delivery)
        self._endpoint.revisit(self.serve)
        return deliveries


def _decode(parts: Parts) -> Delivery | None:
    def resolve(where: list[int], dtype: str, shape: list[int]) -> np.ndarray:
        array = np.frombuffer(parts[where[0]].buffer.toreadonly(), dtype).reshape(shape)
        return array if array.ctypes.data % _ALIGNMENT == 0 else array.copy()

    try:
        delivery = decode(parts[0].bytes, resolve)
        frame = delivery.frame
        is_frame = type(frame) is Frame and _KINDS.issuperset(map(type, frame.messages))
    except Exception:  # msgpack, struct and NumPy each have their own
        return None
    return delivery if is_frame and frame.messages else None
