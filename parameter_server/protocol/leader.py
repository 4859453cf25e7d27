"""The leader: it leases slots, and decides which update every shard applies next.

Invariants:

- An update is committed once, and only when every slot has a result and every shard has voted, so
  a step is applied on every shard or on none. No shard writes before that.
- Shards execute one log in one order, so all pass through the same versions, and the weights
  published to a worker are those of one version.
- A slot's first result counts. Whatever arrives for a closed update is dropped, errors included:
  that worker may have read the weights in mid-update.
- Whatever goes missing (a frame, a worker, time), the remedy is to lease the slot again.
- Only an update's first leases go through relays, so no retry depends on one.
- A pause is reported only when nothing is in flight, so a checkpoint needs no more than a step.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from parameter_server.optim.combining import clip_rounds
from parameter_server.protocol import errors, messages
from parameter_server.protocol.command_log import CommandLog
from parameter_server.protocol.config import ServerConfig, Start
from parameter_server.protocol.membership import ActiveLease, Member, Membership, Receiver
from parameter_server.protocol.messages import DRIVER, Outbox, Work
from parameter_server.protocol.scheduler import scheduler_for
from parameter_server.protocol.step_log import StepLog
from parameter_server.protocol.update import Update, backoff, describe

STRAGGLER_FACTOR = 2.5  # a lease this many times as old as usual is offered to idle workers
STRAGGLER_SECONDS = 0.1  # but never a younger one: the system's scheduling varies as much
LOSS_SECONDS = 3.0  # how long a frame may take before it is presumed lost
FATAL_DEATHS = 4
_SUPERSEDED_SECONDS = 10.0  # an idle worker is freed by then, before the driver takes it for hung


class Leader:
    """State: the scheduler, membership, step log and command log; the driver's newest control
    message; the open updates; how often the shards have switched to or from the moving average;
    and the validation results, warnings or failure to report.
    """

    def __init__(self, config: ServerConfig, start: Start, outbox: Outbox) -> None:
        self.wake_at = 0.0
        self.has_news = False  # whether anything has happened since `act`
        self._config, self._outbox = config, outbox
        self._shards, self._rounds = config.layout.shards, len(clip_rounds(config.optimizer))
        self._scheduler = scheduler_for(config.mode, config.slots, start.step)
        self._workers = Membership(start.owners)
        self._steps = StepLog(config, start)
        self._log = CommandLog(self._shards, outbox)
        task = messages.Task(0, start.step)
        self._control = messages.Control(0, task, False, [], start.step, None, 0.0, False)
        self._until = self._reported = start.step
        self._now = self._origin = 0.0

        self._numbers = itertools.count(1)
        self._updates: dict[int, Update] = {}  # the open ones
        self._attempts: dict[Work, list[Update]] = {}
        self._offered: dict[int, Update] = {}  # those with slots to lease
        self._ready: dict[Work, Update] = {}  # those that could be committed
        self._applying: Update | None = None  # between the rounds of its commit
        self._switches = 0  # odd while the average is served
        self._results: list[Any] = []
        self._warnings: dict[str, None] = {}
        self._nonfinite: str | None = None
        self._error: bytes | None = None
        self._paused = 0  # the last task whose end was reported unasked

    def handle(self, sender: str, message: Any, now: float) -> None:
        self._now, self.has_news = now, True
        match message:
            case messages.Done():
                self._on_done(sender, message)
            case messages.NodeDone():
                self._steps.bytes_pulled += message.bytes_pulled
                for worker, done in message.workers.items():
                    self._on_done(worker, done)
            case messages.Vote():
                self._on_vote(message)
            case messages.Ack():
                self._log.acknowledge(message.shard, message.acked, now)
            case messages.Control():
                self._on_control(message)
            case messages.Idle():
                self._on_idle(sender)
            case messages.Failed():
                self._on_failed(message)

    def tick(self, now: float) -> None:
        """Offer slow and lost slots again, and resend unacknowledged commands."""
        self._now, self.has_news = now, True
        self.wake_at = now + min(max(self._workers.slot_seconds / 4, STRAGGLER_SECONDS / 2), 1.0)
        for _, lease in self._workers.leases():
            update = lease.update
            if lease.has_backup or not (self._workers.free and self._workers.can_move(update)):
                continue
            if now - lease.since > self._patience(lease) * backoff(update.retries):
                lease.has_backup = True
                self._offer(update, update.missing(lease.slots), lease)
        for update in self._updates.values():
            lacks_votes = not update.round and len(update.votes) < self._shards
            is_unvoted = update.is_computed and lacks_votes
            if is_unvoted and now - update.progress_at > self._timeout(update.retries):
                self._offer(update, update.work.slots)
        awaits_shards = self._applying or not self._log.is_acked
        if awaits_shards and now - self._log.progress_at > LOSS_SECONDS:
            self._log.resend(now)

    def act(self) -> None:
        """Commit, lease and report, as far as the messages so far allow."""
        self.has_news = False
        while (
            self._ready and not self._is_stopped and (work := self._scheduler.choose(self._ready))
        ):
            self._commit(self._ready.pop(work))
        if not self._is_stopped:
            self._lease()
        if is_over := self._is_over:
            self._log.confirm(self._now)
        task, window = self._control.task, self._control.window
        has_paused = is_over and self._paused < task.number and self._log.is_acked
        if has_paused or (window and self._steps.step - self._reported >= window / 2):
            self._report()

    # Incoming messages

    def _on_control(self, control: messages.Control) -> None:
        if control.serial <= self._control.serial:
            return
        before, self._control = self._control, control
        if not before.serial:
            self._origin = self._now - control.seconds
        if control.task.number > before.task.number:
            self._until, self._results = control.task.until, []
            self._serve(average=bool(control.task.validation_slots and self._config.ema))
            if control.task.validation_slots:
                self._open(Work(self._steps.step, 0, 0, control.task.validation_slots))
        if control.halt:
            self._until = min(self._until, self._scheduler.next_boundary)
        if control.workers != before.workers or control.relays != before.relays:
            for member in self._workers.set_members(control.workers):
                self._on_death(member)
            for member in self._workers.set_relays(control.relays):
                self._on_relay_lost(member)
        self._steps.acknowledge(control.acked)
        if control.wants_report:
            self._report()

    def _on_done(self, sender: str, done: messages.Done) -> None:
        self._steps.bytes_pulled += done.bytes_pulled
        if done.warnings:
            self._warnings |= dict.fromkeys(done.warnings)
        update = self._updates.get(done.update)
        first = update.missing(done.results) if update else []
        if update and first:
            for slot in first:
                update.results[slot], update.finishers[slot] = done.results[slot], sender
                update.unleased.discard(slot)
            update.seconds.append(done.seconds)
            update.progress_at = self._now
        member = self._workers.members.get(sender)
        if member and (lease := member.lease) and lease.lease_id == done.lease_id:
            if first:
                self._workers.record_time(lease, self._now)
                # The link is quick enough, so earlier retries were losses: stop backing off.
                lease.update.retries = min(lease.update.retries, 1)
            self._end_lease(member)
        if update:
            self._check(update)

    def _on_vote(self, vote: messages.Vote) -> None:
        self._log.acknowledge(vote.shard, vote.acked, self._now)
        pushed = self._steps.bytes_pushed
        pushed[vote.shard] = max(pushed[vote.shard], vote.bytes_pushed)
        if (update := self._updates.get(vote.update)) and vote.round == update.round:
            update.votes[vote.shard], update.table_rows[vote.shard] = vote, vote.table_rows
            self._check(update)

    def _on_idle(self, sender: str) -> None:
        member = self._workers.members.get(sender)
        if not (member and (lease := member.lease)):
            return
        # `Idle` comes directly, so it can overtake a result that is on its way through a relay.
        limit = self._timeout(lease.retries) + (self._patience(lease) if lease.via else 0.0)
        if not lease.update.missing(lease.slots):
            limit = min(limit, _SUPERSEDED_SECONDS)
        if self._now - lease.since > limit:
            (lease.via or member).version = None
            self._end_lease(member)

    def _on_failed(self, failed: messages.Failed) -> None:
        update = None if failed.update is None else self._updates.get(failed.update)
        if failed.update is None or (update and update.missing([failed.slot])):
            self._error = self._error or failed.error
            self._report()

    def _on_relay_lost(self, member: Member) -> None:
        self._offer_pushed(member)
        if member.lease and member.lease.via:
            self._end_lease(member)

    def _on_death(self, member: Member) -> None:
        self._offer_pushed(member)
        if member.lease:
            update = member.lease.update
            slots = update.missing(member.lease.slots)
            update.deaths |= {slot: update.deaths.get(slot, 0) + 1 for slot in slots}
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

    @property
    def _version(self) -> int:
        return self._scheduler.version + self._switches

    def _serve(self, *, average: bool) -> None:
        if average != self._switches % 2:
            self._switches += 1
            self._log.append(messages.Serve(average), self._now)

    def _open(self, work: Work) -> Update:
        # Shards never hear of a validation, and expect no gaps in the numbers that they do see.
        number = -self._control.task.number if work.is_validation else next(self._numbers)
        update = Update(number, work, self._version, self._now, set(work.slots))
        self._updates[update.number] = self._offered[update.number] = update
        self._attempts.setdefault(work, []).append(update)
        return update

    def _offer(self, update: Update, slots: Iterable[int], late: ActiveLease | None = None) -> None:
        """Leases that were granted together and are `late` together count as one retry."""
        if not update.is_closed and (new := set(slots) - update.unleased):
            update.unleased |= new
            update.retries = max(update.retries, (late or update).retries + 1)
            update.progress_at = self._now
            self._offered[update.number] = update

    def _offer_pushed(self, member: Member) -> None:
        """Offer a worker's finished slots again, as its pushes may not have reached every shard."""
        for update in member.pushed_to:
            if len(update.votes) < self._shards and not update.round:
                slots = [slot for slot, by in update.finishers.items() if by == member.address]
                self._offer(update, slots)

    def _end_lease(self, member: Member) -> None:
        assert member.lease
        if missing := member.lease.update.missing(member.lease.slots):
            self._offer(member.lease.update, missing, member.lease)
        self._workers.release(member)

    def _next_to_lease(self) -> Update | None:
        version, window = self._version, self._control.window
        while self._offered:
            update = next(iter(self._offered.values()))
            if update.unleased and update.version == version:
                return update
            del self._offered[update.number]
            if update.unleased:  # its version is gone: a second attempt races the first
                update.unleased.clear()
                again = self._open(update.work)
                again.retries, again.deaths = update.retries, update.deaths
        if window and len(self._steps.rows) >= window:
            return None
        workers = len(self._workers.members)
        if work := self._scheduler.restart(workers):
            self._abandon(work)
        work = work or self._scheduler.start(self._until, workers)
        return self._open(work) if work else None

    def _lease(self) -> None:
        outdated = []
        while self._workers.free and (update := self._next_to_lease()):
            if not (shares := self._workers.assign(update)):
                break
            for receiver in self._grant(update, shares):
                if receiver.version != update.version:
                    receiver.version = update.version
                    outdated.append(receiver.address)
        if outdated:
            self._log.append(messages.Publish(outdated), self._now)

    def _grant(self, update: Update, shares: list[tuple[Member, list[int]]]) -> list[Receiver]:
        """Send the leases, one message to a node if it has a relay. Returns who got a message."""
        is_first = not update.retries and len(update.unleased) == len(update.work.slots)
        direct: list[Receiver] = []
        nodes: dict[Receiver, messages.NodeLease] = {}
        for member, slots in shares:
            update.unleased.difference_update(slots)
            via = member.relay if is_first else None
            lease = self._workers.grant(member, update, slots, self._now, via)
            if not via:
                self._outbox[member.address].append(self._message(member, lease))
                direct.append(member)
                continue
            if via not in nodes:
                nodes[via] = messages.NodeLease(self._message(member, lease), {})
                self._outbox[via.address].append(nodes[via])
            nodes[via].shares[member.address] = [lease.lease_id, slots]
            member.version = None
        return [*direct, *nodes]

    def _message(self, member: Member, lease: ActiveLease) -> messages.Lease:
        update = lease.update
        return messages.Lease(
            lease.lease_id,
            update.number,
            update.work,
            lease.slots,
            update.version,
            self._steps.buffers,
            self._steps.applied,
            [each.number for each in member.pushed_to],
            cuts=self._control.task.cuts,
        )

    def _patience(self, lease: ActiveLease) -> float:
        """The age at which a lease counts as slow."""
        expected = self._workers.expected(lease)
        limit = LOSS_SECONDS * 10 if expected is None else STRAGGLER_FACTOR * expected
        return max(limit, STRAGGLER_SECONDS)

    def _timeout(self, retries: int) -> float:
        return max(LOSS_SECONDS, 4 * self._workers.slot_seconds) * backoff(retries)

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
        update.next_round()
        if norm is not None and update.round < self._rounds:
            self._applying = update
            self._log.append(messages.Commit(update.number, norm, []), self._now)
            return
        self._applying = None
        staleness = self._version - update.version
        scale = 1 / (1 + self._config.mode.damping * staleness)
        commit = messages.Commit(update.number, norm, self._close(update.work), scale)
        self._log.append(commit, self._now)
        self._scheduler.finish(update.work)
        self._steps.record(update, staleness, self._now - self._origin, skipped=norm is None)

    def _close(self, work: Work) -> list[int]:
        """Close every attempt at `work`, and return their numbers."""
        self._abandon(work)
        return [update.number for update in self._attempts.pop(work)]

    def _abandon(self, work: Work) -> None:
        """No attempt at `work` so far will be applied. The shards hear of it with its commit."""
        self._ready.pop(work, None)
        for update in self._attempts[work]:
            update.is_closed = True
            self._updates.pop(update.number, None)
            self._offered.pop(update.number, None)

    # Reporting

    @property
    def _is_stopped(self) -> bool:
        return bool(self._applying or self._nonfinite or self._error)

    @property
    def _is_over(self) -> bool:
        return bool(self._nonfinite) or (self._steps.step >= self._until and not self._updates)

    def _report(self) -> None:
        steps, pause = self._steps, None
        if self._is_over and self._log.is_acked:
            self._paused = self._control.task.number
            state = (steps.step, steps.applied, steps.buffers, self._results, self._nonfinite)
            pause = messages.Pause(self._paused, *state)
        overdue = [
            messages.Overdue(
                member.address,
                lease.update.work,
                lease.slots,
                self._now - lease.since,
                self._workers.expected(lease) or 0.0,
                not lease.update.missing(lease.slots),
            )
            for member, lease in self._workers.leases()
            if self._now - lease.since > STRAGGLER_SECONDS
        ]
        self._reported = steps.step
        report = messages.Report(
            list(steps.rows), pause, overdue, self._error, steps.first_loss, list(self._warnings)
        )
        self._outbox[DRIVER].append(report)
