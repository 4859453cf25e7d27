"""The leader's view of the workers: who holds which lease, and since when."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from parameter_server.protocol.update import Update

_SMOOTHING = 0.25


@dataclass(eq=False)
class Holding:
    ticket: int
    update: Update
    slots: list[int]
    since: float
    is_doubled: bool = False  # its slots have been offered to others too


@dataclass(eq=False)
class Member:
    address: str
    version: int | None = None  # of the weights last sent to it
    holding: Holding | None = None
    pushed_to: list[Update] = field(default_factory=list)


class Membership:
    def __init__(self, owners: list[str] | None) -> None:
        self.members: dict[str, Member] = {}
        self.free: dict[str, Member] = {}
        self._owners = owners
        self._tickets = 0
        self._slot_seconds: dict[bool, float] = {}  # by `is_validation`

    def enrol(self, addresses: list[str]) -> list[Member]:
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

    def can_move(self, update: Update) -> bool:
        return self._owners is None or update.work.is_validation

    def shares(self, update: Update) -> list[tuple[Member, list[int]]]:
        """Deal the unleased slots to free workers, in runs, so that few tree nodes are pushed."""
        slots = sorted(update.unleased)
        if self._owners is not None and not self.can_move(update):
            owned: dict[str, list[int]] = {}
            for slot in slots:
                owned.setdefault(self._owners[slot], []).append(slot)
            return [(self.free[owner], some) for owner, some in owned.items() if owner in self.free]
        # After a death slots go out one by one, to find the slot that kills, if there is one.
        hands = len(slots) if update.deaths else min(len(slots), len(self.free))
        ends = [-(-len(slots) * hand // hands) for hand in range(hands + 1)]
        runs = (slots[ends[hand] : ends[hand + 1]] for hand in range(hands))
        return list(zip(self.free.values(), runs, strict=False))

    def grant(self, member: Member, update: Update, slots: list[int], now: float) -> Holding:
        self._tickets += 1
        member.holding = Holding(self._tickets, update, slots, now)
        member.pushed_to = [*(each for each in member.pushed_to if not each.is_closed), update]
        del self.free[member.address]
        return member.holding

    def release(self, member: Member) -> None:
        member.holding = None
        self.free[member.address] = member

    def holdings(self) -> Iterator[tuple[Member, Holding]]:
        return ((each, each.holding) for each in self.members.values() if each.holding)

    def clock(self, holding: Holding, now: float) -> None:
        """Learn from a lease that was finished in time to count."""
        kind, seconds = (
            holding.update.work.is_validation,
            (now - holding.since) / len(holding.slots),
        )
        usual = self._slot_seconds.get(kind, seconds)
        self._slot_seconds[kind] = usual + _SMOOTHING * (seconds - usual)

    def expected(self, holding: Holding) -> float | None:
        """How long such a lease takes, once any has been finished."""
        usual = self._slot_seconds.get(holding.update.work.is_validation)
        return None if usual is None else usual * len(holding.slots)

    @property
    def slot_seconds(self) -> float:
        return self._slot_seconds.get(False, 0.0)
