"""The interface between the driver and its servers and workers. See `workers.backends`."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, NamedTuple

from parameter_server.protocol import pickles
from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import Control, Report
from workers.worker.slot_state import State

FETCH_SECONDS = 15.0


class Joined(NamedTuple):
    worker: str


class Lost(Exception):
    """A server, relay or worker is gone, and the backend is replacing it."""

    def __init__(self, address: str, cause: str) -> None:
        super().__init__(address, cause)
        self.address, self.cause = address, cause

    def __str__(self) -> str:
        return f"{self.address} {self.cause}"


class Backend(ABC):
    is_concurrent = False
    """Whether training can go on while a checkpoint is written, from a copy."""
    is_simulated = False
    steps_ahead = 1
    """How far training may run ahead of `on_step`."""

    @property
    @abstractmethod
    def workers(self) -> list[str]:
        """The workers that are up, node by node. An address is never used twice."""

    @property
    def relays(self) -> dict[str, list[str]]:
        """The relays that can be used in this generation, each with its node's workers."""
        return {}

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def wait_until_ready(self) -> None:
        """Wait until every server, and enough workers, are up."""

    @abstractmethod
    def begin(self, start: Start) -> None:
        """Start a new generation on every server. May raise `Lost`."""

    @abstractmethod
    def add_worker(self, worker: str, slot_states: dict[int, State]) -> None:
        """Add a worker to the current generation, without waiting for it."""

    @abstractmethod
    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        """Call a method of a shard's `ShardState`, from any thread. May raise `Lost`."""

    @abstractmethod
    def slot_states(self, worker: str, applied: int) -> dict[int, State]:
        """The state of a worker's slots after `applied` updates. May raise `Lost`."""

    @abstractmethod
    def send(self, control: Control) -> None:
        """Send a control message to the leader."""

    @abstractmethod
    def wait(self, seconds: float) -> list[Report | Joined | Lost]:
        """Return the pending events, waiting up to `seconds` for the first."""

    @abstractmethod
    def replace(self, worker: str, cause: str) -> None:
        """Kill a worker and start another. `wait` then reports the loss."""

    @abstractmethod
    def processes(self) -> dict[str, list[dict[str, Any]]]:
        """The `pid` and `node` of each of the "workers" and "servers"."""

    def find_pickles(
        self, keys: Collection[bytes], seconds: float = FETCH_SECONDS
    ) -> dict[bytes, bytes]:
        """Those that a server or a worker has, and hands over in that time."""
        return pickles.find(keys)

    def stack(self, address: str) -> str:
        """A worker's or server's stack trace, if one can be had."""
        return ""

    def is_compiling(self, worker: str) -> bool:
        """Whether a worker, or a server that it may be waiting for, is compiling a kernel."""
        return False
