"""What the benchmarks share: how long a turn is, alternating rounds, and Markdown tables."""

import os
import platform
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

Key = TypeVar("Key")
Value = TypeVar("Value")


@dataclass(frozen=True)
class Turn:
    """What a contender is asked to train."""

    workload: str
    warm_up: int
    timed: int
    batches: int  # of distinct rows

    @property
    def steps(self) -> int:
        return self.warm_up + self.timed


# Under a second each for DDP, but for resnet and lora, whose steps take about as long. Embed never
# repeats a batch, which would keep its rows in cache.
TURNS = {
    "mlp": Turn("mlp", 50, 250, batches=64),
    "wide": Turn("wide", 4, 12, batches=16),
    "cnn": Turn("cnn", 5, 25, batches=30),
    "embed": Turn("embed", 30, 100, batches=130),
    "gpt": Turn("gpt", 4, 16, batches=20),
    "resnet": Turn("resnet", 2, 2, batches=4),
    "lora": Turn("lora", 2, 2, batches=4),
    "lstm": Turn("lstm", 5, 50, batches=55),
    "mobile": Turn("mobile", 5, 25, batches=30),
    "encoder": Turn("encoder", 4, 12, batches=16),
}

# Rounding differences grow as a run goes on, so only the first steps can agree closely.
EARLY_STEPS, EARLY_GAP, LATE_STEPS, LATE_GAP = 2, 1e-3, 5, 0.02


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # the mean step after warm-up, so that a stall counts
    start_up: float  # the seconds that warm-up took beyond such steps, to compile or to load code
    losses: list[float]  # of every step
    bytes_a_step: float | None = None  # pushed and pulled

    @classmethod
    def of(cls, turn: Turn, ends: Sequence[float], losses: Iterable[float]) -> Self:
        """From the seconds after the start at which each step ended."""
        warm_at = ends[turn.warm_up - 1]
        step = (ends[-1] - warm_at) / turn.timed
        return cls(1e3 * step, max(warm_at - turn.warm_up * step, 0), list(losses))

    @classmethod
    def of_history(cls, turn: Turn, history: Sequence[Mapping[str, Any]]) -> Self:
        timing = cls.of(turn, [row["seconds"] for row in history], (row["loss"] for row in history))
        moved = (row["bytes_pushed"] + row["bytes_pulled"] for row in history[turn.warm_up :])
        return replace(timing, bytes_a_step=statistics.fmean(moved))


def loss_gaps(timings: Iterable[Timing]) -> tuple[float, float]:
    """The widest gap between any two turns: in a first step, and in the mean of the last ones.

    A gap between losses above 1 is relative to them.
    """
    losses = np.array([timing.losses for timing in timings])
    compared = np.column_stack([losses[:, :EARLY_STEPS], losses[:, -LATE_STEPS:].mean(axis=1)])
    gaps = np.ptp(compared, axis=0) / np.maximum(compared.mean(axis=0), 1)
    return float(gaps[:-1].max()), float(gaps[-1])


def agree(timings: Iterable[Timing]) -> bool:
    early, late = loss_gaps(timings)
    return early <= EARLY_GAP and late <= LATE_GAP


def alternate(
    keys: Sequence[Key], measure: Callable[[Key], Value], rounds: int
) -> dict[Key, list[Value]]:
    """Every other round goes backwards, so that a machine's drift favours nobody."""
    results: dict[Key, list[Value]] = {key: [] for key in keys}
    for number in range(rounds):
        for key in reversed(keys) if number % 2 else keys:
            results[key].append(measure(key))
    return results


def spread(values: Iterable[float]) -> str:
    """The median and the range."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):.2f} ({ordered[0]:.2f}-{ordered[-1]:.2f})"


def ratio(above: Iterable[float], below: Iterable[float]) -> str:
    """Taken round by round."""
    return spread(top / bottom for top, bottom in zip(above, below, strict=True))


def print_table(title: str, rows: dict[str, dict[str, str]]) -> None:
    """`rows` has each row's cells by their headings. A table without any is left out."""
    if not (headings := list(dict.fromkeys(name for cells in rows.values() for name in cells))):
        return
    print(f"\n{title}\n\n| | {' | '.join(headings)} |\n|---|{'---:|' * len(headings)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells.get(name, '') for name in headings)} |", flush=True)


def processor() -> str:
    """Its name and its widest vectors. A virtual machine may give no more than the family."""
    if not (cpuinfo := Path("/proc/cpuinfo")).exists():
        return platform.processor() or platform.machine()
    lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    flags = facts.get("flags", "").split()
    vectors = " with AVX-512" if "avx512f" in flags else " with AVX2" if "avx2" in flags else ""
    return facts.get("model name", platform.machine()) + vectors


def print_machine(*packages: str) -> None:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", *packages))
    load = f"load {os.getloadavg()[0]:.1f} at the start"
    print(f"{os.cpu_count()} CPUs ({processor()}), {load}")
    print(f"Python {platform.python_version()}, {versions}")


def positive(text: str) -> int:
    """An argparse type."""
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number
