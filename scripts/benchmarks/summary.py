"""The tables of `steps.py`. As a script, it merges the files of several runs.

scripts/python scripts/benchmarks/summary.py monday.json tuesday.json
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from scripts.benchmarks.contenders import CONTENDERS
from scripts.benchmarks.timing import Timing, print_table, processor, spread

OURS = [name for name, each in CONTENDERS.items() if each.library == "tapefleet"]
ONE_PROCESS = [name for name, each in CONTENDERS.items() if name not in OURS and each.shares == 1]

Round = dict[str, Timing]  # by contender
Results = dict[str, list[Round]]  # by workload


def save(results: Results, path: Path) -> None:
    path.write_text(json.dumps({"processor": processor(), "results": results}, default=asdict))


def merge(paths: Iterable[Path]) -> dict[str, Results]:
    """All the rounds of each processor."""
    merged: dict[str, Results] = defaultdict(lambda: defaultdict(list))
    for run in (json.loads(path.read_text()) for path in paths):
        for workload, rounds in run["results"].items():
            merged[run["processor"]][workload] += [
                {name: Timing(**fields) for name, fields in each.items()} for each in rounds
            ]
    return merged


def by_contender(rounds: list[Round]) -> dict[str, list[Timing]]:
    timings = {name: [each[name] for each in rounds if name in each] for name in CONTENDERS}
    return {name: taken for name, taken in timings.items() if taken}


def median_times(rounds: list[Round]) -> dict[str, float]:
    return {
        name: statistics.median(each.milliseconds for each in timings)
        for name, timings in by_contender(rounds).items()
    }


def times(rounds: list[Round]) -> dict[str, str]:
    return {CONTENDERS[name].heading: f"{time:.2f}" for name, time in median_times(rounds).items()}


def ratios(rounds: list[Round]) -> dict[str, str]:
    """Taken round by round. The best of a kind is the best by its median, for all the rounds."""

    def best(names: list[str]) -> str:
        return min((name for name in names if name in medians), key=medians.__getitem__, default="")

    def ratio(peer: str, ours: str) -> str:
        both = (each for each in rounds if peer in each and ours in each)
        found = [each[peer].milliseconds / each[ours].milliseconds for each in both]
        return spread(found) if found else ""

    medians = median_times(rounds)
    rivals = "ours", "eager", "module"
    cells = {f"DDP / {CONTENDERS[name].heading}": ratio("ddp", name) for name in rivals}
    if of_best := ratio(*(pair := (best(ONE_PROCESS), best(OURS)))):
        cells["Fastest single process / our best"] = of_best
        cells["Which"] = " / ".join(CONTENDERS[name].heading for name in pair)
    return {heading: cell for heading, cell in cells.items() if cell}


def start_ups(rounds: list[Round]) -> dict[str, str]:
    return {
        CONTENDERS[name].heading: f"{max(each.start_up for each in timings):.2f}"
        for name, timings in by_contender(rounds).items()
    }


def print_summary(machine: str, results: Results) -> None:
    counts = sorted({len(rounds) for rounds in results.values()})
    print(f"\nOn {machine}, over {' or '.join(map(str, counts))} round(s).")
    for title, cells in {
        "Milliseconds a step, median:": times,
        "The peer's time over ours, median (range). Above 1, we are faster:": ratios,
        "Seconds of compiling or loading code, in the slowest round:": start_ups,
    }.items():
        print_table(title, {name: cells(rounds) for name, rounds in results.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="written by steps.py --output")
    for machine, results in merge(parser.parse_args().files).items():
        print_summary(machine, results)


if __name__ == "__main__":
    main()
