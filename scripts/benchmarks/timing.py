"""What the benchmarks share: how long a turn is, alternating rounds, and Markdown tables."""

import os
import platform
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeVar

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


# About two seconds each for DDP. Embed never repeats a batch, which would keep its rows in cache.
TURNS = {
    "mlp": Turn("mlp", 50, 300, batches=64),
    "wide": Turn("wide", 5, 20, batches=25),
    "cnn": Turn("cnn", 5, 35, batches=40),
    "embed": Turn("embed", 30, 120, batches=150),
    "gpt": Turn("gpt", 5, 25, batches=30),
}


@dataclass(frozen=True)
class Timing:
    milliseconds: float  # the mean step after warm-up, so that a stall counts
    losses: list[float]  # of every step
    bytes_a_step: float | None = None  # pushed and pulled

    @staticmethod
    def mean_step(turn: Turn, ends: Sequence[float]) -> float:
        """In milliseconds, from the time in seconds at which each step ended."""
        return 1e3 * (ends[-1] - ends[turn.warm_up - 1]) / turn.timed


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
    """`rows` has each row's cells by their headings."""
    headings = list(next(iter(rows.values())))
    print(f"\n{title}\n\n| | {' | '.join(headings)} |\n|---|{'---:|' * len(headings)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells[heading] for heading in headings)} |", flush=True)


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
