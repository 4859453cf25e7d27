"""Consistency modes. The protocol sees each as a few settings (see `protocol.scheduler`)."""

from dataclasses import dataclass, field
from typing import Any

from parameter_server import optim
from parameter_server.checks import check_floats, require_whole_number


class Mode:
    """What one update is made of, and how old the weights behind it may be."""

    updates_per_slot = False  # whether each slot is an update of its own, not a part of its step's
    damping: float = 0.0

    @property
    def steps_per_update(self) -> int:
        return 1

    @property
    def staleness_bound(self) -> float:
        return 0


@dataclass(frozen=True)
class Sync(Mode):
    """Every step applies the mean delta of its whole batch."""


@dataclass(frozen=True)
class Async(Mode):
    """Each slot is applied as it arrives, at most `max_staleness` updates after its weights.

    With `damping`, an update that is `s` late moves the weights `1 / (1 + damping * s)` as far, and
    a short slot's delta counts for its share of a full one's rows.
    """

    max_staleness: int | None = None
    damping: float = 0.0
    updates_per_slot = True

    def __post_init__(self) -> None:
        if self.max_staleness is not None:
            require_whole_number("max_staleness", self.max_staleness, least=0)
        check_floats(self, "damping")

    @property
    def staleness_bound(self) -> float:
        return float("inf") if self.max_staleness is None else self.max_staleness


@dataclass(frozen=True)
class LocalSGD(Mode):
    """Each slot takes `local_steps` steps alone; `outer` then applies their mean change.

    The default averages the slots' weights. Nesterov momentum gives DiLoCo.
    """

    local_steps: int
    outer: Any = field(default_factory=lambda: optim.SGD(1.0))

    def __post_init__(self) -> None:
        require_whole_number("local_steps", self.local_steps, least=1)

    @property
    def steps_per_update(self) -> int:
        return self.local_steps
