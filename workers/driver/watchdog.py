"""What to do about workers and servers that are alive, but late. Silence alone is not death."""

import logging

from parameter_server.protocol.messages import Overdue, server_address
from parameter_server.protocol.update import describe
from workers.driver.backend import Backend

SILENT_SECONDS = 20.0
SILENT_FACTOR = 20
STALLED_SECONDS = 60.0

logger = logging.getLogger("tapefleet")


class Watchdog:
    def __init__(self, backend: Backend, slot_timeout: float | None, shards: int) -> None:
        self._servers = [server_address(shard) for shard in range(shards)]
        self._moved_at, self._position = backend.now(), (0, 0)
        self._backend, self._slot_timeout = backend, slot_timeout
        self._told_at = -STALLED_SECONDS
        self._compiled_at: dict[str, float] = {}  # when each late worker was last seen compiling

    def review(self, overdue: list[Overdue]) -> None:
        for worker, work, slots, seconds, expected, superseded in overdue:
            if worker not in self._backend.workers:
                continue
            where = describe(work, slots)
            allowed = (self._slot_timeout or float("inf")) * len(slots) * max(work.steps, 1)
            hung = max(SILENT_SECONDS, SILENT_FACTOR * expected) if superseded else float("inf")
            working = self._since_compiling(worker, seconds, min(allowed, hung))
            if working > allowed:
                self._backend.replace(worker, f"outlasted slot_timeout in {where}")
            elif working > hung:
                self._backend.replace(worker, f"hung in {where}, which another worker finished")
            elif not superseded and seconds > max(STALLED_SECONDS, 3 * expected):
                self._tell(worker, where, seconds)

    def mind(self, task: int, step: int) -> None:
        """Report a run that stands still although no worker is known to be late."""
        if (task, step) != self._position or not self._backend.workers:
            self._moved_at, self._position = self._backend.now(), (task, step)
        seconds = self._backend.now() - self._moved_at
        if seconds > 2 * STALLED_SECONDS and self._may_tell(seconds):
            stacks = "".join(f"{to}:\n{self._backend.stack(to)}" for to in self._servers)
            logger.warning("Step %d has taken %.0f s so far.\n%s", step + 1, seconds, stacks)

    def _since_compiling(self, worker: str, seconds: float, limit: float) -> float:
        """How much of a lease's age counts against `limit`. Asking costs a call, so it waits."""
        if seconds > limit / 4 and self._backend.is_compiling(worker):
            self._compiled_at[worker] = self._backend.now()
        return min(seconds, self._backend.now() - self._compiled_at.get(worker, -float("inf")))

    def _may_tell(self, seconds: float) -> bool:
        if is_time := self._backend.now() - self._told_at > max(STALLED_SECONDS, seconds / 2):
            self._told_at = self._backend.now()
        return is_time

    def _tell(self, worker: str, where: str, seconds: float) -> None:
        if self._may_tell(seconds):
            logger.warning(
                "%s has been in %s for %.0f s. The run waits; slot_timeout sets a limit.\n%s",
                *(worker, where, seconds, self._backend.stack(worker)),
            )
