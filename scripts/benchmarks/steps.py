"""Step times beside the peers', in alternating rounds, from the same weights on the same batches.

    TAPEFLEET_EXTRAS=peers,jax scripts/python scripts/benchmarks/steps.py --output today.json

Everyone has two cores. "inductor" is `torch.compile`, which needs a C++ compiler. "module" is
DDP's own module on our workers. The other models run on request, and have no JAX twins:
--workloads lstm mobile encoder.
"""

import argparse
import statistics
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from scripts.benchmarks import summary, timing
from scripts.benchmarks.contenders import CONTENDERS, arena
from scripts.benchmarks.summary import Results, Round
from scripts.benchmarks.timing import LATE_STEPS, TURNS, Timing, alternate, positive
from scripts.benchmarks.workloads import BY_NAME, WORKLOADS

DROPOUT_GAP = 0.1  # between losses that differ in their dropout masks alone


def takes_part(contender: str, workload: str) -> bool:
    if contender == "module":  # our servers would train its sparse table as a dense weight
        return not workload.startswith("embed")
    return contender != "jax" or workload in WORKLOADS


def comparable(workload: str, rounds: list[Round]) -> list[list[Timing]]:
    """Groups of turns whose losses should agree. Batch norm sees one share of a batch at a time."""
    groups: dict[int, list[Timing]] = {}
    for name, timings in summary.by_contender(rounds).items():
        shares = CONTENDERS[name].shares if BY_NAME[workload].has_batch_norm else 1
        groups.setdefault(shares, []).extend(timings)
    return list(groups.values())


def agree(workload: str, rounds: list[Round]) -> bool:
    groups = comparable(workload, rounds)
    if BY_NAME[workload].has_dropout:
        return all(gap <= DROPOUT_GAP for group in groups for gap in timing.loss_gaps(group))
    return all(map(timing.agree, groups))


def losses(workload: str, rounds: list[Round]) -> dict[str, str]:
    last = {
        CONTENDERS[name].heading: f"{statistics.fmean(taken.losses[-LATE_STEPS:]):.4f}"
        for name, taken in rounds[0].items()
    }
    gap = max(timing.loss_gaps(group)[0] for group in comparable(workload, rounds))
    return last | {"widest early gap": f"{gap:.0e}"}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in CONTENDERS if name != "ray"]
    parser.add_argument("--workloads", nargs="+", choices=TURNS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=usual)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--warm-up", type=positive, help="steps before the timing starts")
    parser.add_argument("--steps", type=positive, help="to time; by default about a second's worth")
    parser.add_argument("--output", type=Path, help="a JSON file for summary.py to merge")
    flags = parser.parse_args()
    flags.peers = sorted({CONTENDERS[name].library for name in flags.contenders} - {"tapefleet"})
    if missing := [library for library in flags.peers if not find_spec(library)]:
        parser.error(
            f"Not installed: {', '.join(missing)}. Set TAPEFLEET_EXTRAS=peers,jax for "
            "scripts/python, or choose other --contenders."
        )
    return flags


def main() -> None:
    flags = parse_flags()
    timing.print_machine("ray", *flags.peers)
    results: Results = {}
    with arena() as play:
        for workload in flags.workloads:
            turn = TURNS[workload]
            turn = replace(
                turn, warm_up=flags.warm_up or turn.warm_up, timed=flags.steps or turn.timed
            )
            names = [name for name in flags.contenders if takes_part(name, workload)]
            if not names:
                continue
            taken = alternate(names, partial(play, turn=turn), flags.rounds)
            results[workload] = [
                {name: taken[name][n] for name in names} for n in range(flags.rounds)
            ]
            if flags.output:
                summary.save(results, flags.output)  # now, so that an interrupted run keeps it

    summary.print_summary(timing.processor(), results)
    rows = {name: losses(name, rounds) for name, rounds in results.items()}
    timing.print_table(f"Mean loss of the last {LATE_STEPS} steps:", rows)
    if apart := [name for name, rounds in results.items() if not agree(name, rounds)]:
        sys.exit(f"The losses differ on {', '.join(apart)}, so those times compare unlike work.")


if __name__ == "__main__":
    main()
