"""The leader: it leases slots, and decides which update every shard applies next.

Invariants:

- An update is committed once, and only when every slot has a result and every shard has voted, so
  a step is applied on every shard or on none. No shard writes before that.
- Shards carry out one log in one order, so all pass through the same versions, and the weights
  published to a worker are those of one version.
- A slot's first result counts. Whatever arrives for a closed update is dropped, errors included:
  that worker may have read the weights in mid-update.
- Whatever goes missing (a frame, a worker, time), the cure is the same: lease the slot again.
- A pause is reported only when nothing is in flight, so a checkpoint needs no more than a step.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from parameter_server.protocol import errors
from parameter_server.protocol.command_log import Log
from parameter_server.protocol.config import ServerConfig, Start
from parameter_server.protocol.membership import Member, Membership
from parameter_server.protocol.messages import (
    DRIVER,
    Ack,
    Commit,
    Control,
    Done,
    Failed,
    Idle,
    Lease,
    Outbox,
    Overdue,
    Pause,
    Publish,
    Report,
    Task,
    Vote,
    Work,
)
from parameter_server.protocol.scheduler import agenda_for
from parameter_server.protocol.step_log import StepLog
from parameter_server.protocol.update import Update, describe
from parameter_server.storage.weights import rounds

STRAGGLER_FACTOR = 2.5  # a lease this many times as old as usual is offered to idle workers
STRAGGLER_SECONDS = 0.1  # but never a younger one: that is the scheduler's noise
LOSS_SECONDS = 3.0  # how long a frame may take before it is presumed lost
FATAL_DEATHS = 4


class Leader:
    def __init__(self, config: ServerConfig, start: Start, outbox: Outbox) -> None:
        self.wake_at = 0.0
        self._config, self._outbox = config, outbox
        self._shards, self._rounds = config.layout.shards, rounds(config.optimizer)
        self._agenda = agenda_for(config.mode, config.slots, start.step)
        self._roster = Membership(start.owners)
        self._ledger = StepLog(config, start)
        self._log = Log(self._shards, outbox)
        self._orders = Control(0, Task(0, start.step), False, [], start.step, None, 0.0, False)
        self._until = self._reported = start.step
        self._now = self._origin = 0.0

        self._numbers = itertools.count(1)
        self._updates: dict[int, Update] = {}  # the open ones
        self._attempts: dict[Work, list[Update]] = {}
        self._offered: dict[int, Update] = {}  # those with slots to lease
        self._ready: dict[Work, Update] = {}  # those that could be committed
        self._applying: Update | None = None  # between the rounds of its commit
        self._results: list[bytes] = []
        self._nonfinite: str | None = None
        self._error: bytes | None = None
        self._paused = 0  # the last task whose end was reported unasked

    def handle(self, sender: str, message: Any, now: float) -> None:
        self._now = now
        match message:
            case Done():
                self._on_done(sender, message)
            case Vote():
                self._on_vote(message)
            case Ack():
                self._log.hear(message.shard, message.heard, now)
            case Control():
                self._on_orders(message)
            case Idle():
                self._on_idle(sender)
            case Failed():
                self._on_failed(message)

    def tick(self, now: float) -> None:
        """Act on what is late."""
        self._now = now
        self.wake_at = now + min(max(self._roster.slot_seconds / 4, STRAGGLER_SECONDS / 2), 1.0)
        for _, holding in self._roster.holdings():
            update, expected = holding.update, self._roster.expected(holding)
            if holding.is_doubled or not (self._roster.free and self._roster.can_move(update)):
                continue
            limit = LOSS_SECONDS * 10 if expected is None else STRAGGLER_FACTOR * expected
            if now - holding.since > max(limit, STRAGGLER_SECONDS) * update.backoff:
                holding.is_doubled = True
                self._offer(update, update.missing(holding.slots))
        for update in self._updates.values():
            is_unvoted = (
                update.is_computed and not update.round and len(update.votes) < self._shards
            )
            if is_unvoted and now - update.moved_at > self._patience(update):
                self._offer(update, update.work.slots)
        if (self._applying or not self._log.is_heard) and now - self._log.moved_at > LOSS_SECONDS:
            self._log.repeat(now)

    def act(self) -> None:
        """Do whatever the messages so far allow."""
        while not self._is_stopped and (work := self._agenda.choose(self._ready)):
            self._commit(self._ready.pop(work))
        if not self._is_stopped:
            self._lease()
        if self._is_over:
            self._log.confirm(self._now)
        orders = self._orders
        is_news = self._paused < orders.task.number and self._log.is_heard and self._is_over
        if is_news or (orders.window and self._ledger.step - self._reported >= orders.window / 2):
            self._report()

    # What the others say

    def _on_orders(self, orders: Control) -> None:
        if orders.serial <= self._orders.serial:
            return
        before, self._orders = self._orders, orders
        if not before.serial:
            self._origin = self._now - orders.seconds
        if orders.task.number > before.task.number:
            self._until, self._results = orders.task.until, []
            if orders.task.validation_slots:
                self._open(Work(self._ledger.step, 0, 0, orders.task.validation_slots))
        if orders.halt:
            self._until = min(self._until, self._agenda.next_boundary)
        if orders.workers != before.workers:
            for member in self._roster.enrol(orders.workers):
                self._on_death(member)
        self._ledger.forget(orders.heard)
        if orders.wants_report:
            self._report()

    def _on_done(self, sender: str, done: Done) -> None:
        self._ledger.bytes_pulled += done.bytes_pulled
        update = self._updates.get(done.update)
        first = update.missing(list(done.results)) if update else []
        if update and first:
            update.results.update((slot, done.results[slot]) for slot in first)
            update.finishers.update(dict.fromkeys(first, sender))
            update.unleased.difference_update(first)
            update.seconds.append(done.seconds)
            update.moved_at = self._now
        member = self._roster.members.get(sender)
        if member and (holding := member.holding) and holding.ticket == done.ticket:
            if first:
                self._roster.clock(holding, self._now)
            self._take_back(member)
        if update:
            self._check(update)

    def _on_vote(self, vote: Vote) -> None:
        self._log.hear(vote.shard, vote.heard, self._now)
        pushed = self._ledger.bytes_pushed
        pushed[vote.shard] = max(pushed[vote.shard], vote.bytes_pushed)
        if (update := self._updates.get(vote.update)) and vote.round == update.round:
            update.votes[vote.shard] = vote
            self._check(update)

    def _on_idle(self, sender: str) -> None:
        member = self._roster.members.get(sender)
        holding = member.holding if member else None
        if member and holding and self._now - holding.since > self._patience(holding.update):
            member.version = None
            self._take_back(member)

    def _on_failed(self, failed: Failed) -> None:
        update = None if failed.update is None else self._updates.get(failed.update)
        if failed.update is None or (update and update.missing([failed.slot])):
            self._error = self._error or failed.error
            self._report()

    def _on_death(self, member: Member) -> None:
        for update in member.pushed_to:  # its pushes may not have reached every shard
            if len(update.votes) < self._shards and not update.round:
                slots = [slot for slot, by in update.finishers.items() if by == member.address]
                self._offer(update, slots)
        if member.holding:
            update = member.holding.update
            slots = update.missing(member.holding.slots)
            update.deaths.update(slots)
            self._offer(update, slots)
            if fatal := [slot for slot in slots if update.deaths[slot] >= FATAL_DEATHS]:
                self._error = errors.pack(
                    RuntimeError(
                        f"{describe(update.work, fatal)} killed every worker that took it "
                        f"({FATAL_DEATHS} of them): it crashes the process, runs out of memory or "
                        "outlasts slot_timeout. Run with workers=0 to debug it."
                    )
                )

    # Leasing

    def _open(self, work: Work) -> Update:
        # Shards never hear of a validation, and expect no gaps in the numbers that they do see.
        number = -self._orders.task.number if work.is_validation else next(self._numbers)
        update = Update(number, work, self._agenda.version, self._now, set(work.slots))
        self._updates[update.number] = self._offered[update.number] = update
        self._attempts.setdefault(work, []).append(update)
        return update

    def _offer(self, update: Update, slots: Iterable[int]) -> None:
        if not update.is_closed and (new := set(slots) - update.unleased):
            update.unleased |= new
            update.retries += 1
            update.moved_at = self._now
            self._offered[update.number] = update

    def _take_back(self, member: Member) -> None:
        assert member.holding
        self._offer(member.holding.update, member.holding.update.missing(member.holding.slots))
        self._roster.release(member)

    def _next_to_lease(self) -> Update | None:
        version, window = self._agenda.version, self._orders.window
        while self._offered:
            update = next(iter(self._offered.values()))
            if update.unleased and update.version == version:
                return update
            del self._offered[update.number]
            if update.unleased:  # its version is gone: a second attempt races the first
                update.unleased.clear()
                again = self._open(update.work)
                again.retries, again.deaths = update.retries, update.deaths
        if window and len(self._ledger.rows) >= window:
            return None
        work = self._agenda.start(self._until, len(self._roster.members))
        return self._open(work) if work else None

    def _lease(self) -> None:
        outdated = []
        while self._roster.free and (update := self._next_to_lease()):
            if not (shares := self._roster.shares(update)):
                break
            for member, slots in shares:
                update.unleased.difference_update(slots)
                holding = self._roster.grant(member, update, slots, self._now)
                lease = Lease(
                    holding.ticket,
                    update.number,
                    update.work,
                    slots,
                    update.version,
                    self._ledger.buffers,
                    self._ledger.applied,
                    [each.number for each in member.pushed_to],
                )
                self._outbox[member.address].append(lease)
                if member.version != update.version:
                    member.version = update.version
                    outdated.append(member.address)
        if outdated:
            self._log.append(Publish(outdated), self._now)

    def _patience(self, update: Update) -> float:
        return max(LOSS_SECONDS, 4 * self._roster.slot_seconds) * update.backoff

    # Committing

    def _check(self, update: Update) -> None:
        if not update.is_computed:
            return
        if update.work.is_validation:
            self._results = [update.results[slot] for slot in update.work.slots]
            self._close(update.work)
        elif len(update.votes) < self._shards:
            return
        elif update is self._applying:
            self._commit(update)
        else:
            self._ready.setdefault(update.work, update)

    def _commit(self, update: Update) -> None:
        nonfinite = None if update.round else update.nonfinite()
        if nonfinite and not self._config.skip_nonfinite:
            self._nonfinite = nonfinite
            return
        norm = None if nonfinite else update.norm()
        update.round, update.votes = update.round + 1, {}
        if norm is not None and update.round < self._rounds:
            self._applying = update
            self._log.append(Commit(update.number, norm, []), self._now)
            return
        self._applying = None
        self._log.append(Commit(update.number, norm, self._close(update.work)), self._now)
        staleness = self._agenda.version - update.version
        self._agenda.finish(update.work)
        self._ledger.book(update, staleness, self._now - self._origin, skipped=norm is None)

    def _close(self, work: Work) -> list[int]:
        """Close every attempt at `work`, and return their numbers."""
        self._ready.pop(work, None)
        attempts = self._attempts.pop(work)
        for update in attempts:
            update.is_closed = True
            del self._updates[update.number]
            self._offered.pop(update.number, None)
        return [update.number for update in attempts]

    # Reporting

    @property
    def _is_stopped(self) -> bool:
        return bool(self._applying or self._nonfinite or self._error)

    @property
    def _is_over(self) -> bool:
        return bool(self._nonfinite) or (self._ledger.step >= self._until and not self._updates)

    def _report(self) -> None:
        ledger, pause = self._ledger, None
        if self._is_over and self._log.is_heard:
            self._paused = self._orders.task.number
            state = (ledger.step, ledger.applied, ledger.buffers, self._results, self._nonfinite)
            pause = Pause(self._paused, *state)
        overdue = [
            Overdue(
                member.address,
                holding.update.work,
                holding.slots,
                self._now - holding.since,
                self._roster.expected(holding) or 0.0,
                not holding.update.missing(holding.slots),
            )
            for member, holding in self._roster.holdings()
            if self._now - holding.since > STRAGGLER_SECONDS
        ]
        self._reported = ledger.step
        report = Report(list(ledger.rows), pause, overdue, self._error, ledger.first_loss)
        self._outbox[DRIVER].append(report)
