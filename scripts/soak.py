"""Train for an hour, and check that the memory of every process stays flat, Ray's own included.

scripts/python scripts/soak.py --minutes 60
"""

import argparse
import re
import statistics
import sys
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from workers import digits, train

WARM_UP_SHARE = 1 / 4  # of the run, in which heaps and Ray's bounded tables fill
FLAT_MIB_AN_HOUR = 3.0
_SAMPLES = 120


def role(process: psutil.Process) -> str:
    """The script of a Python process, and the program of any other."""
    command = process.cmdline()
    scripts = [Path(word).stem for word in command[:4] if word.endswith(".py")]
    return scripts[0] if scripts else Path(command[0]).name.split(".")[0]


def mebibytes_of(process: psutil.Process) -> float:
    """Its heaps and shared memory. Pages of files come and go with other programs' use of them."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE))) / 1024


class Meter:
    """`mebibytes` has each process's readings, as (hours since the first step, memory)."""

    def __init__(self, seconds: float) -> None:
        self.mebibytes: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        self._seconds, self._next_at = seconds, 0.0

    def on_step(self, row: dict[str, Any]) -> bool:
        if row["seconds"] >= self._next_at:
            self._next_at += self._seconds / _SAMPLES
            driver = psutil.Process()
            for process in driver, *driver.children(recursive=True):
                with suppress(psutil.Error, OSError, IndexError):  # it has just ended
                    name = "driver" if process is driver else f"{role(process)} {process.pid}"
                    reading = row["seconds"] / 3600, mebibytes_of(process)
                    self.mebibytes[name].append(reading)
        return bool(row["seconds"] < self._seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--transport", default="auto")
    parser.add_argument("--pause", type=float, default=0, help="seconds in each slot, to spare CPU")
    parser.add_argument("--readings", action="store_true", help="print every tenth reading too")
    arguments = parser.parse_args()

    def pause(batch: Any, _rng: Any) -> Any:
        time.sleep(arguments.pause)
        return batch

    job = replace(digits.job(), transform=pause, epochs=None, steps=10**9, validate_every=500)
    meter = Meter(60 * arguments.minutes)
    result = train(
        job,
        workers=2,
        servers=2,
        transport=arguments.transport,
        on_step=meter.on_step,
        progress=False,
    )
    print(f"{result.steps:,} steps in {arguments.minutes:g} minutes\n")
    print("| Process | MiB after the warm-up | At the end | Trend, MiB an hour |")
    print("|---|---:|---:|---:|")
    growing = []
    for name, readings in meter.mebibytes.items():
        warm = [each for each in readings if each[0] >= WARM_UP_SHARE * arguments.minutes / 60]
        if len(warm) > 1:
            trend = statistics.linear_regression(*zip(*warm, strict=True)).slope
            print(f"| {name} | {warm[0][1]:.1f} | {warm[-1][1]:.1f} | {trend:+.1f} |")
            growing += [name] * (trend > FLAT_MIB_AN_HOUR)
    for name, readings in meter.mebibytes.items() if arguments.readings else ():
        print(name, *(f"{size:.1f}" for _, size in readings[::10]), file=sys.stderr)
    if growing:
        sys.exit(f"Memory grows in {', '.join(growing)}.")


if __name__ == "__main__":
    main()
