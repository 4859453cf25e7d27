"""The leader's record of one attempt at some work."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from parameter_server.protocol.messages import Vote, Work


@dataclass(eq=False)
class Update:
    """Work computed from one version of the weights: whoever computes a slot gets the same bits.

    State: the slots still to lease; each slot's result, worker and deaths; this round's votes;
    and the gradient's norm, from the first round's.
    """

    number: int
    work: Work
    version: int
    progress_at: float
    unleased: set[int]
    results: dict[int, Any] = field(default_factory=dict)
    finishers: dict[int, str] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    votes: dict[int, Vote] = field(default_factory=dict)
    table_rows: dict[int, Mapping[str, Sequence[int]]] = field(default_factory=dict)  # by shard
    grad_norm: float = math.nan
    round: int = 0
    retries: int = 0
    deaths: dict[int, int] = field(default_factory=dict)
    is_closed: bool = False

    @property
    def is_computed(self) -> bool:
        return len(self.results) == self.work.last - self.work.first

    def missing(self, slots: Iterable[int]) -> list[int]:
        return [] if self.is_closed else [slot for slot in slots if slot not in self.results]

    def next_round(self) -> None:
        if not self.round:
            self.grad_norm = math.sqrt(sum(vote.squared_norm for vote in self.votes.values()))
        self.round, self.votes = self.round + 1, {}

    def norm(self) -> float:
        """`fsum` is exact, so the sum does not depend on how the blocks are spread over shards."""
        squares: list[float] = []
        for vote in self.votes.values():
            squares += vote.squares.tolist()
        try:
            return math.sqrt(math.fsum(squares))
        except OverflowError:
            return math.inf

    def nonfinite(self) -> str | None:
        """What is not finite and where, if anything."""
        for offset in range(self.work.steps):
            results = self.results.items()
            if slots := [slot for slot, each in results if not math.isfinite(each[offset].loss)]:
                return f"the loss is not finite in {place(self.work.step + offset, sorted(slots))}"
        blamed = [vote.nonfinite for vote in self.votes.values() if vote.nonfinite is not None]
        if not blamed:
            return None
        slots = sorted({slot for some in blamed for slot in some}) or list(self.work.slots)
        return f"the gradient is not finite in {place(self.work.step, slots)}"


def backoff(retries: int) -> int:
    """Each retry doubles the timeouts, so that a slow link is not taken for a lossy one."""
    return 1 << min(retries, 6)


def place(step: int, slots: list[int]) -> str:
    """Steps count from 1 for users."""
    return f"step {step + 1}, slot{'s' * (len(slots) > 1)} {', '.join(map(str, slots))}"


def describe(work: Work, slots: list[int]) -> str:
    if work.is_validation:
        return f"the validation after {place(work.step - 1, slots)}"
    return place(work.step, slots)
