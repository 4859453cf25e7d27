"""The leader's view of the workers: their nodes, and which has which lease, since when."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice

from parameter_server.protocol.update import Update

_SMOOTHING = 0.25


@dataclass(eq=False)
class Receiver:
    """A worker or a relay: the shards publish the weights to it."""

    address: str
    version: int | None = None  # of the weights that they last sent


@dataclass(eq=False)
class ActiveLease:
    """The leader's record of a lease that has been granted and not yet returned."""

    lease_id: int
    update: Update
    slots: list[int]
    since: float
    retries: int  # of its update by then
    via: Receiver | None = None  # the relay that it went through
    has_backup: bool = False  # its slots have been offered to other workers too


@dataclass(eq=False)
class Member(Receiver):
    """A worker, with its node's relay, its lease and the open updates it may have pushed to."""

    relay: Receiver | None = None
    lease: ActiveLease | None = None
    pushed_to: list[Update] = field(default_factory=list)


class Membership:
    """State: the workers, node by node; those without a lease; the relays; and the usual time
    that a slot takes.
    """

    def __init__(self, owners: list[str] | None) -> None:
        self.members: dict[str, Member] = {}
        self.free: dict[str, Member] = {}
        self._relays: dict[str, Receiver] = {}
        self._owners = owners
        self._last_lease_id = 0
        self._slot_seconds: dict[bool, float] = {}  # by `is_validation`

    def set_members(self, addresses: list[str]) -> list[Member]:
        """Make these the members, and return those who are gone."""
        for address in addresses:
            if address not in self.members:
                self.members[address] = self.free[address] = Member(address)
        present = set(addresses)
        gone = [member for address, member in self.members.items() if address not in present]
        for member in gone:
            del self.members[member.address]
            self.free.pop(member.address, None)
        return gone

    def set_relays(self, relays: Mapping[str, list[str]]) -> list[Member]:
        """Give each relay its workers, and return those whose relay is gone."""
        self._relays = {name: self._relays.get(name) or Receiver(name) for name in relays}
        serving = {worker: self._relays[name] for name, some in relays.items() for worker in some}
        orphans = []
        for member in self.members.values():
            if member.relay and member.relay is not serving.get(member.address):
                orphans.append(member)
            member.relay = serving.get(member.address)
        in_order = {worker: self.members[worker] for worker in serving if worker in self.members}
        self.members = in_order | self.members
        return orphans

    def can_move(self, update: Update) -> bool:
        return self._owners is None or update.work.is_validation

    def assign(self, update: Update) -> list[tuple[Member, list[int]]]:
        """Split the unleased slots among free workers, in runs, so that few sums are pushed.

        A node's workers get adjacent runs, as only neighbours in the tree can be added.
        """
        slots = sorted(update.unleased)
        if self._owners is not None and not self.can_move(update):
            owned: dict[str, list[int]] = {}
            for slot in slots:
                owned.setdefault(self._owners[slot], []).append(slot)
            return [(self.free[owner], some) for owner, some in owned.items() if owner in self.free]
        # After a death slots go out one by one, to find the slot that kills, if there is one.
        parts = len(slots) if update.deaths else min(len(slots), len(self.free))
        # With even shares for all, each gets the slots that it had, whose batch it has prefetched.
        is_even = parts == len(self.free) == len(self.members) and not len(slots) % parts
        takers = self.members if is_even else self.free
        if self._relays and not is_even:
            chosen = set(islice(self.free, parts))
            takers = {name: member for name, member in self.members.items() if name in chosen}
        return [
            (member, slots[-(-len(slots) * part // parts) : -(-len(slots) * (part + 1) // parts)])
            for part, member in zip(range(parts), takers.values(), strict=False)
        ]

    def grant(
        self, member: Member, update: Update, slots: list[int], now: float, via: Receiver | None
    ) -> ActiveLease:
        self._last_lease_id += 1
        member.lease = ActiveLease(self._last_lease_id, update, slots, now, update.retries, via)
        member.pushed_to = [each for each in member.pushed_to if not each.is_closed] + [update]
        del self.free[member.address]
        return member.lease

    def release(self, member: Member) -> None:
        member.lease = None
        self.free[member.address] = member

    def leases(self) -> Iterator[tuple[Member, ActiveLease]]:
        return ((each, each.lease) for each in self.members.values() if each.lease)

    def record_time(self, lease: ActiveLease, now: float) -> None:
        """Update the usual time from a lease whose result was the first."""
        kind, seconds = lease.update.work.is_validation, (now - lease.since) / len(lease.slots)
        usual = self._slot_seconds.get(kind, seconds)
        self._slot_seconds[kind] = usual + _SMOOTHING * (seconds - usual)

    def expected(self, lease: ActiveLease) -> float | None:
        """How long such a lease takes, once any has been finished."""
        usual = self._slot_seconds.get(lease.update.work.is_validation)
        return None if usual is None else usual * len(lease.slots)

    @property
    def slot_seconds(self) -> float:
        return self._slot_seconds.get(False, 0.0)
