"""How a worker reaches the servers in mid-lease, whichever process it lives in."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from parameter_server.protocol.messages import PullRows
from parameter_server.protocol.serialization import Delivery
from parameter_server.storage.sharding import Allocate


class Superseded(BaseException):
    """The current lease no longer matters. Not an Exception: it must get through a user's loss."""


class WorkerIO(NamedTuple):
    """What a worker needs from the process that it lives in."""

    allocate: Allocate
    pull: Callable[[dict[str, PullRows]], dict[str, Delivery]]  # by server; may raise `Superseded`
    is_remote: bool  # whether the user's exceptions are sent to the driver rather than raised
    # These two work in mid-lease, so that buckets travel while the worker computes. Sending does
    # not wait for the frames to leave.
    send: Callable[[Mapping[str, list[Any]]], None] | None = None
    # What arrives first; nothing after that many seconds, or if the thread is needed elsewhere.
    receive: Callable[[float], list[Delivery]] | None = None
