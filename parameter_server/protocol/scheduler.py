"""Which work may start, and which update is applied next: the modes, as one policy."""

from collections import OrderedDict, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from parameter_server.modes import Async, Mode
from parameter_server.protocol.messages import Work


class Scheduler:
    """State: the next step and slot; the work in flight, and which of it has been restarted; and
    `version`, the updates applied.
    """

    def __init__(self, mode: Mode, slots: int, step: int) -> None:
        self.version = 0
        self._mode, self._slots = mode, slots
        self._step, self._slot = step, 0
        self._started: OrderedDict[Work, int] = OrderedDict()  # -> the version it started from
        self._restarted: set[Work] = set()

    @property
    def next_boundary(self) -> int:
        """The first step at which everything started so far would be over."""
        return self._step + (self._slot > 0)

    def start(self, until: int, workers: int) -> Work | None:
        if self._step >= until or len(self._started) >= workers or self._is_at_bound:
            return None
        steps = min(self._mode.steps_per_update, until - self._step)
        last = self._slot + 1 if self._mode.updates_per_slot else self._slots
        work = Work(self._step, steps, self._slot, last)
        self._step, self._slot = (
            (work.step + steps, 0) if last == self._slots else (work.step, last)
        )
        self._started[work] = self.version
        return work

    def restart(self, workers: int) -> Work | None:
        """Work to begin again from the current version, so that the bound holds nobody up.

        It must have been lapped, which a healthy worker is not. It is restarted only once, as the
        slot itself may be what is slow.
        """
        if not self._is_at_bound:
            return None
        work, version = next(iter(self._started.items()))
        if self.version - version <= workers or work in self._restarted:
            return None
        self._restarted.add(work)
        self._started[work] = self.version
        self._started.move_to_end(work)
        return work

    def choose(self, ready: Collection[Work]) -> Work | None:
        return next(iter(ready), None)

    def finish(self, work: Work) -> None:
        del self._started[work]
        self._restarted.discard(work)
        self.version += 1

    @property
    def _is_at_bound(self) -> bool:
        """At worst the oldest work is applied last, after all the others and a new one."""
        oldest = next(iter(self._started.values()), self.version)
        return self.version - oldest + len(self._started) > self._mode.staleness_bound


@dataclass(frozen=True)
class Recorded(Async):
    """An asynchronous run's updates as they were applied: (step, slot, staleness) each."""

    updates: tuple[tuple[int, int, int], ...] = field(
        default=(), repr=False, metadata={"described": False}
    )


class Replay(Scheduler):
    """Starts each slot from its recorded version, and applies the slots in the recorded order.

    It can pause only where the recorded run did: at a validation, and at the end.
    """

    def __init__(self, mode: Recorded, slots: int, step: int) -> None:
        super().__init__(mode, slots, step)
        updates = mode.updates[step * slots :]
        self._order = [Work(step, 1, slot, slot + 1) for step, slot, _ in updates]
        self._due: defaultdict[int, list[Work]] = defaultdict(list)
        for version, (work, (*_, staleness)) in enumerate(zip(self._order, updates, strict=True)):
            self._due[version - staleness].append(work)
        self._step = step + len(updates) // slots

    def start(self, until: int, workers: int) -> Work | None:
        if not (due := self._due[self.version]) or due[-1].step >= until:
            return None
        work = due.pop()
        self._started[work] = self.version
        return work

    def choose(self, ready: Collection[Work]) -> Work | None:
        # A version stays until all its work is in, as a second attempt would start from the newest.
        if not ready or self._due[self.version] or len(ready) < len(self._started):
            return None
        return self._order[self.version]


def scheduler_for(mode: Mode, slots: int, step: int) -> Scheduler:
    return Replay(mode, slots, step) if isinstance(mode, Recorded) else Scheduler(mode, slots, step)
