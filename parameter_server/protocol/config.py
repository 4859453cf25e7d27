"""What the servers know of a job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from parameter_server.modes import Mode
from parameter_server.storage.sharding import Layout
from tapes import Weight
from tapes.devices import Array


@dataclass(frozen=True)
class ServerConfig:
    layout: Layout
    weights: Mapping[str, Weight]  # for their initial values
    seed: int
    optimizer: Any
    mode: Mode
    slots: int
    compression: Any
    skip_nonfinite: bool
    fold_statistics: Callable[[dict[str, Array], dict[str, Array]], dict[str, Array]]
    pull_compression: Any = None
    ema: float | None = None


class Start(NamedTuple):
    """Where a generation begins: at a checkpoint, or at step 0 from the initial values."""

    generation: int
    step: int
    buffers: dict[str, Array]
    owners: list[str] | None  # each slot's worker, if slots have state and so cannot move
