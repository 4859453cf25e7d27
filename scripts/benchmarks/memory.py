"""Peak memory beside DDP's: of one worker beside one rank, and of all of a run's processes.

    TAPEFLEET_EXTRAS=peers scripts/python scripts/benchmarks/memory.py

Idle is the same processes having trained a tiny model on tiny batches. It holds the interpreter,
the libraries and Ray, but no weights, activations or data to speak of.
"""

import argparse
import math

from scripts.benchmarks import footprints
from scripts.benchmarks.footprints import Reading
from scripts.benchmarks.timing import print_machine, print_table
from scripts.benchmarks.workloads import BY_NAME, OTHERS, TINY, WORKLOADS

IDLE = "tiny-cnn"


def by_phase(workload: str) -> None:
    weights = BY_NAME[workload].model().named_weights().values()
    size = sum(math.prod(weight.shape) * weight.dtype.itemsize for weight in weights) / 1e6
    peaks = footprints.of_ours(workload)
    idle = footprints.of_ours(footprints.tiny(workload), int(peaks["rest"]["shards"]))["rest"]
    readings = {"idle": idle} | {name: peaks[name] for name in ("start", "training", "checkpoint")}
    rows = {
        name: {
            "processes": f"{reading['processes']:.0f}",
            "MB": f"{reading['all']:.0f}",
            "above idle": f"{reading['all'] - idle['all']:.0f}",
            "times the weights": f"{(reading['all'] - idle['all']) / size:.1f}",
        }
        for name, reading in readings.items()
    }
    print_table(f"{workload}, {size:.1f} MB of weights. Peak PSS over all processes:", rows)


def beside_ddp(peaks: list[Reading], idle: list[Reading], who: str) -> dict[str, str]:
    """Each list has our reading and then DDP's."""
    ours, theirs = (reading[who] for reading in peaks)
    above = [peak[who] - rest[who] for peak, rest in zip(peaks, idle, strict=True)]
    return {
        "ours": f"{ours:.0f}",
        "DDP": f"{theirs:.0f}",
        "ours / DDP": f"{ours / theirs:.2f}",
        "ours, above idle": f"{above[0]:.0f}",
        "DDP, above idle": f"{above[1]:.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="*", choices=WORKLOADS | OTHERS, default=list(WORKLOADS)
    )
    with_tiny = [name for name in WORKLOADS if footprints.tiny(name) in TINY]
    parser.add_argument(
        "--phases", nargs="+", choices=with_tiny, default=[], help="of our run alone"
    )
    flags = parser.parse_args()
    print_machine("ray", *(["torch"] if flags.workloads else []))
    for workload in flags.phases:
        by_phase(workload)
    if not flags.workloads:
        return
    peaks = {
        name: [footprints.of_ours(name)["training"], footprints.of_ddp(name)]
        for name in (IDLE, *flags.workloads)
    }
    for who, title in ("worker", "one worker or rank"), ("all", "all processes, Ray's included"):
        rows = {name: beside_ddp(peaks[name], peaks[IDLE], who) for name in peaks}
        print_table(f"Peak PSS while training, MB, of {title}. {IDLE} stands for idle:", rows)


if __name__ == "__main__":
    main()
