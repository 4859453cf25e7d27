"""The channel that always works: a client's Ray call carries a frame, and returns the replies.

A server holds a call open until it has a frame for that client, so a step is one round trip.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery, decode, encode
from parameter_server.transport.channel import Endpoint, Fallback, PeerAddress

_INLINE_BYTES = 2 << 20  # Ray is quicker with bytes than with arrays, up to about this size
_HOLD_SECONDS = 10.0
_POLL_AFTER_SECONDS = 0.02  # by then a client has usually sent a frame, and needs no empty call
_RETRY_SECONDS = 0.5

# A client's address, generation and node. A single call has no node: it changes no route.
Caller: TypeAlias = tuple[str, int, str | None]
EncodedFrame: TypeAlias = tuple[bytes, list[np.ndarray]]  # a packet, and its large arrays


class RayChannel(Fallback):
    """State: an RPC client for each server; each client's mailbox; and the callers and frames
    that the loop has yet to see.
    """

    name = "ray"

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._clients: list[_RpcClient] = []
        self._mailboxes: dict[tuple[str, int], _Mailbox] = {}  # by client and generation
        self._callers: deque[Caller] = deque()
        self._received: deque[Delivery] = deque()

    def listen(self) -> None:
        """Ray does so for every actor."""

    def connect(self, address: str, server: PeerAddress) -> "_RpcClient":
        self._clients.append(_RpcClient(server.actor, self._endpoint, self._endpoint.node))
        return self._clients[-1]

    def call(self, server: PeerAddress, frame: Frame | None) -> None:
        self._clients.append(client := _RpcClient(server.actor, self._endpoint, None))
        client.send(frame)
        client.close()

    def hold(self, frames: Mapping[str, Frame]) -> None:
        for client, frame in frames.items():
            self._mailbox(client, frame.generation).put(frame)

    def poll(self, now: float) -> float:
        until = float("inf")
        for client in self._clients:
            if client.poll_at <= now:
                client.send(None)
            until = min(until, client.poll_at)
        return until

    def receive(self) -> Iterator[Delivery]:
        for client in self._clients:
            yield from client.receive()
        self._clients = [client for client in self._clients if not client.is_over]
        while self._callers:
            address, generation, node = self._callers.popleft()
            if node and generation == self._endpoint.generation:
                self._endpoint.on_call(address, node)
        while self._received:
            yield self._received.popleft()

    def withdraw(self, client: str) -> list[Frame]:
        return self._mailbox(client, self._endpoint.generation).take(hold=False)

    def reset(self) -> None:
        self._clients, self._mailboxes = [], {}

    def exchange(self, caller: Caller, packet: bytes, *attached: Any) -> list[EncodedFrame]:
        """The server's side of a client's call. It runs on one of Ray's threads."""
        address, generation, _ = caller
        mailbox = self._mailbox(address, generation)
        self._callers.append(caller)
        if packet:
            self._received.append(_unpack(packet, list(attached)))
        self._endpoint.wake()
        return list(map(_pack, mailbox.take(hold=True)))

    def _mailbox(self, client: str, generation: int) -> "_Mailbox":
        """A call from another generation waits in one that gets no frames."""
        key = client, generation
        return self._mailboxes.get(key) or self._mailboxes.setdefault(key, _Mailbox())


def _pack(frame: Frame) -> EncodedFrame:
    attached: list[np.ndarray] = []

    def refer(array: np.ndarray) -> list[int] | None:
        if array.nbytes <= _INLINE_BYTES:
            return None
        attached.append(array)
        return [len(attached) - 1]

    return encode(frame, refer), attached


def _unpack(packet: bytes, attached: list[Any]) -> Delivery:
    return decode(packet, lambda at, dtype, shape: attached[at[0]].view(dtype).reshape(shape))


class _RpcClient:
    """Calls to one server. State: those open, the time to poll, and whether it is closed."""

    def __init__(self, server: Any, endpoint: Endpoint, node: str | None) -> None:
        self._server, self._wake = server, endpoint.wake
        self._caller = endpoint.address, endpoint.generation, node
        self._calls: list[Future[list[EncodedFrame]]] = []
        self.poll_at, self._is_closed = 0.0, False

    @property
    def is_over(self) -> bool:
        return self._is_closed and not self._calls

    def send(self, frame: Frame | None) -> None:
        packet, attached = _pack(frame) if frame else (b"", [])
        call = self._server.exchange.remote(self._caller, packet, *attached)
        self._calls.append(self._watch(call))
        self.poll_at = float("inf")

    def close(self) -> None:
        """Its open calls end by themselves, and their replies still count."""
        self.poll_at, self._is_closed = float("inf"), True

    def receive(self) -> Iterator[Delivery]:
        for call in [call for call in self._calls if call.done()]:
            self._calls.remove(call)
            failed = call.exception() is not None  # a lost frame, which the protocol repairs
            if not self._calls and not self._is_closed:
                delay = _RETRY_SECONDS if failed else _POLL_AFTER_SECONDS
                self.poll_at = time.monotonic() + delay
            for packet, attached in [] if failed else call.result():
                yield _unpack(packet, attached)

    def _watch(self, reference: Any) -> Future[Any]:
        future: Future[Any] = reference.future()
        future.add_done_callback(lambda _, keep=reference: self._wake())  # type: ignore[misc]
        return future


class _Mailbox:
    """A server's frames for one client. State: those frames, and the number of the newest call."""

    def __init__(self) -> None:
        self._frames: list[Frame] = []
        self._calls = 0
        self._changed = threading.Condition()

    def put(self, frame: Frame) -> None:
        with self._changed:
            self._frames.append(frame)
            self._changed.notify_all()

    def take(self, *, hold: bool) -> list[Frame]:
        """With `hold`, wait for a frame, or for the client's next call to take over."""
        with self._changed:
            self._calls = call = self._calls + 1
            self._changed.notify_all()
            if hold:
                self._changed.wait_for(lambda: self._frames or self._calls != call, _HOLD_SECONDS)
            if self._calls != call:
                return []
            frames, self._frames = self._frames, []
            return frames
