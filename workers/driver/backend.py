"""All that the driver knows of the processes that it supervises."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from parameter_server.protocol.config import Start
from parameter_server.protocol.messages import Control, Report
from workers.worker.slot_state import State


class Joined(NamedTuple):
    worker: str


class Lost(Exception):
    """A server or worker is gone, and the fleet has asked for another."""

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
        """The workers that are up. An address is never used twice."""

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def wait_until_ready(self) -> None:
        """Wait until every server, and enough workers, are up."""

    @abstractmethod
    def begin(self, start: Start) -> None:
        """Have every server begin a generation. May raise `Lost`."""

    @abstractmethod
    def add_worker(self, worker: str, slot_states: dict[int, State]) -> None:
        """Have a worker join the current generation, without waiting for it."""

    @abstractmethod
    def call(self, shard: int, method: str, *arguments: Any) -> Any:
        """Call a method of a shard's `ShardState`, from any thread. May raise `Lost`."""

    @abstractmethod
    def slot_states(self, worker: str, applied: int) -> dict[int, State]:
        """May raise `Lost`."""

    @abstractmethod
    def send(self, orders: Control) -> None: ...

    @abstractmethod
    def wait(self, seconds: float) -> list[Report | Joined | Lost]:
        """What has happened, as soon as anything has."""

    @abstractmethod
    def replace(self, worker: str, cause: str) -> None:
        """End a worker. `wait` then tells of its loss."""

    @abstractmethod
    def processes(self) -> dict[str, list[dict[str, Any]]]:
        """The `pid` and `node` of each of the "workers" and "servers"."""

    def stack(self, address: str) -> str:
        """Where a worker's or server's computation stands, if that can be found out."""
        return ""

    def is_compiling(self, worker: str) -> bool:
        """Whether a worker, or a server that it may be waiting for, is compiling a kernel."""
        return False
