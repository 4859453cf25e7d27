"""The way that always works: a client's Ray call carries its frame, and returns with the answers.

A server keeps a call until it has something for that client, so a step is one round trip.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeAlias

import numpy as np
import ray

from parameter_server.protocol import serialization
from parameter_server.protocol.messages import Frame

INLINE_BYTES = 2 << 20  # Ray is quicker with bytes than with arrays, until the copies tell
_SHARED_BYTES = 100 << 10
_HOLD_SECONDS = 10.0
_POLL_AFTER_SECONDS = 0.02  # by when a frame of its own has usually saved a client the empty call
_RETRY_SECONDS = 0.5
_sharing = threading.Lock()

Parcel: TypeAlias = tuple[bytes, list[Any]]  # a packet, and the arrays or references beside it


def pack(frame: Frame, shared: dict[int, Any] | None = None) -> Parcel:
    """With `shared`, arrays go by the object store, which brings each to a node only once."""
    attached: list[Any] = []

    def refer(array: np.ndarray) -> list[int] | None:
        if shared is not None and array.nbytes > _SHARED_BYTES:
            with _sharing:
                if id(array) not in shared:
                    shared[id(array)] = ray.put(array)
            attached.append(shared[id(array)])
        elif array.nbytes > INLINE_BYTES:
            attached.append(array)
        else:
            return None
        return [len(attached) - 1]

    return serialization.encode(frame, refer), attached


def unpack(packet: bytes, attached: list[Any]) -> serialization.Delivery:
    return serialization.decode(packet, lambda reference: attached[reference[0]])


class RpcClient:
    """A client's calls to one server. Whatever fails is a lost frame, which the protocol mends."""

    def __init__(self, server: Any, caller: tuple[str, int, str], wake: Callable[[], None]) -> None:
        """`caller` is the client's address, generation and node."""
        self._server, self._caller, self._wake = server, caller, wake
        self._calls: list[Future[list[Parcel]]] = []
        self._fetching: deque[tuple[bytes, list[Any]]] = deque()
        self.poll_at = 0.0

    def send(self, frame: Frame | None) -> None:
        packet, attached = pack(frame) if frame else (b"", [])
        self._calls.append(
            self._watch(self._server.exchange.remote(self._caller, packet, *attached))
        )
        self.poll_at = float("inf")

    def receive(self) -> Iterator[serialization.Delivery]:
        for call in [call for call in self._calls if call.done()]:
            self._calls.remove(call)
            failed = call.exception() is not None
            for packet, attached in [] if failed else call.result():
                self._fetching.append((packet, list(map(self._fetch, attached))))
            if not self._calls:
                self.poll_at = time.monotonic() + (
                    _RETRY_SECONDS if failed else _POLL_AFTER_SECONDS
                )
        while self._fetching and all(each.done() for each in self._fetching[0][1]):
            packet, arrays = self._fetching.popleft()
            if not any(each.exception() for each in arrays):
                yield unpack(packet, [each.result() for each in arrays])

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


class Mailbox:
    """What a server has for one client that is not on the lane, or not yet."""

    def __init__(self) -> None:
        self._letters: list[tuple[Frame, dict[int, Any] | None]] = []
        self._calls = 0
        self._changed = threading.Condition()

    def put(self, frame: Frame, shared: dict[int, Any] | None) -> None:
        with self._changed:
            self._letters.append((frame, shared))
            self._changed.notify_all()

    def take(self, *, hold: bool) -> list[tuple[Frame, dict[int, Any] | None]]:
        """With `hold`, wait for mail, or for the client's next call to take over."""
        with self._changed:
            self._calls = call = self._calls + 1
            self._changed.notify_all()
            if hold:
                self._changed.wait_for(lambda: self._letters or self._calls != call, _HOLD_SECONDS)
            if self._calls != call:
                return []
            letters, self._letters = self._letters, []
            return letters
