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
import ray

from parameter_server.protocol.messages import Frame
from parameter_server.protocol.serialization import Delivery, decode, encode
from parameter_server.transport.channel import Endpoint, Fallback, PeerAddress

_INLINE_BYTES = 2 << 20  # Ray is quicker with bytes than with arrays, up to about this size
_SHARED_BYTES = 100 << 10
_HOLD_SECONDS = 10.0
_POLL_AFTER_SECONDS = 0.02  # by then a client has usually sent a frame, and needs no empty call
_RETRY_SECONDS = 0.5
_sharing = threading.Lock()

EncodedFrame: TypeAlias = tuple[bytes, list[Any]]  # a packet, and its arrays or their references
_Shared: TypeAlias = dict[int, Any] | None  # the references of arrays in the object store, by id


class RayChannel(Fallback):
    """State: an RPC client for each server; each client's mailbox and node; and the callers
    and frames that the loop has yet to see.
    """

    name = "ray"

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._clients: list[_RpcClient] = []
        self._mailboxes: dict[tuple[str, int], _Mailbox] = {}  # by client and generation
        self._nodes: dict[str, str] = {}
        self._callers: deque[tuple[str, int, str]] = deque()
        self._received: deque[Delivery] = deque()

    def listen(self) -> None:
        """Ray does so for every actor."""

    def connect(self, address: str, server: PeerAddress) -> "_RpcClient":
        self._clients.append(_RpcClient(server.actor, self._endpoint))
        return self._clients[-1]

    def call(self, server: PeerAddress, frame: Frame | None) -> None:
        self._clients.append(client := _RpcClient(server.actor, self._endpoint))
        client.send(frame)
        client.close()

    def hold(self, frames: Mapping[str, Frame]) -> None:
        shared: dict[int, Any] = {}
        for client, frame in frames.items():
            is_shared = self._has_neighbour(client, frames)
            self._mailbox(client, frame.generation).put(frame, shared if is_shared else None)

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
            if generation == self._endpoint.generation:
                self._endpoint.on_call(address, node)
        while self._received:
            yield self._received.popleft()

    def withdraw(self, client: str) -> list[Frame]:
        mailbox = self._mailbox(client, self._endpoint.generation)
        return [frame for frame, _ in mailbox.take(hold=False)]

    def reset(self) -> None:
        self._clients, self._mailboxes = [], {}

    def exchange(
        self, caller: tuple[str, int, str], packet: bytes, *attached: Any
    ) -> list[EncodedFrame]:
        """The server's side of a client's call. It runs on one of Ray's threads."""
        address, generation, node = caller
        mailbox = self._mailbox(address, generation)
        self._nodes[address] = node
        self._callers.append(caller)
        if packet:
            self._received.append(_unpack(packet, list(attached)))
        self._endpoint.wake()
        is_local, replies = node == self._endpoint.node, mailbox.take(hold=True)
        return [_pack(frame, None if is_local else shared) for frame, shared in replies]

    def _has_neighbour(self, address: str, frames: Mapping[str, Frame]) -> bool:
        """Whether another client on the same node gets one of the same messages, or may."""
        node, own = self._nodes.get(address), set(map(id, frames[address].messages))
        return node is None or any(
            other != address and self._nodes.get(other, node) == node
            for other, frame in frames.items()
            if not own.isdisjoint(map(id, frame.messages))
        )

    def _mailbox(self, client: str, generation: int) -> "_Mailbox":
        """A call from another generation waits in one that gets no frames."""
        key = client, generation
        return self._mailboxes.get(key) or self._mailboxes.setdefault(key, _Mailbox())


def _pack(frame: Frame, shared: _Shared = None) -> EncodedFrame:
    """With `shared`, arrays go by the object store, which brings each to a node only once."""
    attached: list[Any] = []

    def refer(array: np.ndarray) -> list[int] | None:
        if shared is not None and array.nbytes > _SHARED_BYTES:
            with _sharing:
                if id(array) not in shared:
                    shared[id(array)] = ray.put(array)
            attached.append(shared[id(array)])
        elif array.nbytes > _INLINE_BYTES:
            attached.append(array)
        else:
            return None
        return [len(attached) - 1]

    return encode(frame, refer), attached


def _unpack(packet: bytes, attached: list[Any]) -> Delivery:
    return decode(packet, lambda at, dtype, shape: attached[at[0]].view(dtype).reshape(shape))


class _RpcClient:
    """Calls to one server. State: those open, replies still being fetched, the time to poll, and
    whether it is closed.
    """

    def __init__(self, server: Any, endpoint: Endpoint) -> None:
        self._server, self._wake = server, endpoint.wake
        self._caller = endpoint.address, endpoint.generation, endpoint.node
        self._calls: list[Future[list[EncodedFrame]]] = []
        self._fetching: deque[tuple[bytes, list[Any]]] = deque()
        self.poll_at, self._is_closed = 0.0, False

    @property
    def is_over(self) -> bool:
        return self._is_closed and not self._calls and not self._fetching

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
            for packet, attached in [] if failed else call.result():
                self._fetching.append((packet, list(map(self._fetch, attached))))
            if not self._calls and not self._is_closed:
                delay = _RETRY_SECONDS if failed else _POLL_AFTER_SECONDS
                self.poll_at = time.monotonic() + delay
        while self._fetching and all(each.done() for each in self._fetching[0][1]):
            packet, arrays = self._fetching.popleft()
            if not any(each.exception() for each in arrays):
                yield _unpack(packet, [each.result() for each in arrays])

    def _fetch(self, attached: Any) -> Future[np.ndarray]:
        if isinstance(attached, ray.ObjectRef):
            return self._watch(attached)
        present: Future[np.ndarray] = Future()
        present.set_result(attached)
        return present

    def _watch(self, reference: Any) -> Future[Any]:
        future: Future[Any] = reference.future()
        future.add_done_callback(lambda _, keep=reference: self._wake())  # type: ignore[misc]
        return future


class _Mailbox:
    """A server's frames for one client. State: those frames, and the number of the newest call."""

    def __init__(self) -> None:
        self._frames: list[tuple[Frame, _Shared]] = []
        self._calls = 0
        self._changed = threading.Condition()

    def put(self, frame: Frame, shared: _Shared) -> None:
        with self._changed:
            self._frames.append((frame, shared))
            self._changed.notify_all()

    def take(self, *, hold: bool) -> list[tuple[Frame, _Shared]]:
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
