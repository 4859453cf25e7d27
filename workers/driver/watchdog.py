"""Replaces or reports processes that are alive but late. Silence does not prove a crash."""

from parameter_server.protocol.messages import Overdue, server_address
from parameter_server.protocol.update import describe
from workers.driver.backend import Backend
from workers.system import logger

SILENT_SECONDS = 20.0
SILENT_FACTOR = 20
STALLED_SECONDS = 60.0


class Watchdog:
    """State: when the run last advanced, the last warning's time, and who was seen compiling."""

    def __init__(self, backend: Backend, slot_timeout: float | None, shards: int) -> None:
        self._servers = [server_address(shard) for shard in range(shards)]
        self._moved_at, self._position = backend.now(), (0, 0)
        self._backend, self._slot_timeout = backend, slot_timeout
        self._warned_at = -STALLED_SECONDS
        self._compiled_at: dict[str, float] = {}  # when each late worker was last seen compiling

    def check_overdue(self, overdue: list[Overdue]) -> None:
        for worker, work, slots, seconds, expected, superseded in overdue:
            if worker not in self._backend.workers:
                continue
            where = describe(work, slots)
            allowed = (self._slot_timeout or float("inf")) * len(slots) * max(work.steps, 1)
            hung = max(SILENT_SECONDS, SILENT_FACTOR * expected) if superseded else float("inf")
            working = self._since_compiling(worker, seconds, min(allowed, hung))
            is_stalled = not superseded and seconds > max(STALLED_SECONDS, 3 * expected)
            if working > allowed:
                self._backend.replace(worker, f"outlasted slot_timeout in {where}")
            elif working > hung:
                self._backend.replace(worker, f"hung in {where}, which another worker finished")
            elif is_stalled and self._may_warn(seconds):
                logger.warning(
                    "%s has been in %s for %.0f s. The run waits; slot_timeout sets a limit.\n%s",
                    *(worker, where, seconds, self._backend.stack(worker)),
                )

    def check_progress(self, task: int, step: int) -> None:
        """Warn if the run has stalled although no worker is known to be late."""
        if (task, step) != self._position or not self._backend.workers:
            self._moved_at, self._position = self._backend.now(), (task, step)
        seconds = self._backend.now() - self._moved_at
        if seconds > 2 * STALLED_SECONDS and self._may_warn(seconds):
            stacks = "".join(f"{to}:\n{self._backend.stack(to)}" for to in self._servers)
            logger.warning("Step %d has taken %.0f s so far.\n%s", step + 1, seconds, stacks)

    def _since_compiling(self, worker: str, seconds: float, limit: float) -> float:
        """A lease's age since its worker last compiled. That costs a call, so it is asked late."""
        if seconds > limit / 4 and self._backend.is_compiling(worker):
            self._compiled_at[worker] = self._backend.now()
        return min(seconds, self._backend.now() - self._compiled_at.get(worker, -float("inf")))

    def _may_warn(self, seconds: float) -> bool:
        if is_time := self._backend.now() - self._warned_at > max(STALLED_SECONDS, seconds / 2):
            self._warned_at = self._backend.now()
        return is_time
