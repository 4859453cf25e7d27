"""What a first run costs: with an empty cache of kernels (cold), and then with a full one (warm).

    scripts/python scripts/benchmarks/startup.py

It times `tapefleet train digits` from the command to its exit, and each workload's first steps.
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from scripts.benchmarks.timing import alternate, positive, print_machine, print_table, spread
from scripts.benchmarks.workloads import BY_NAME, OTHERS, WORKLOADS
from workers import train

FIRST_STEPS = 2  # one to trace, and one to replay


def cold_and_warm(*arguments: str) -> list[dict[str, Any]]:
    """Run Python twice on one new cache. Gives the JSON that it prints, and its "wall" seconds."""
    runs = []
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(2):
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                done = subprocess.run(
                    [sys.executable, *arguments],
                    cwd=folder,
                    env=os.environ | {"NUMBA_CACHE_DIR": cache},
                    capture_output=True,
                    text=True,
                )
                seconds = time.perf_counter() - start
            if done.returncode:
                sys.exit(done.stderr)
            runs.append({"wall": seconds, **json.loads(done.stdout)})
    return runs


def digits(workers: int) -> list[dict[str, Any]]:
    return cold_and_warm("-m", "workers", "train", "digits", f"--workers={workers}", "--json")


def digits_cells(rounds: list[list[dict[str, Any]]]) -> dict[str, str]:
    cold, warm = zip(*rounds, strict=True)
    return {
        "cold, s": spread(run["wall"] for run in cold),
        "warm, s": spread(run["wall"] for run in warm),
        "accuracy": f"{cold[0]['metrics']['accuracy']:.3f}",
        "fingerprint": cold[0]["fingerprint"][:12],
    }


def take_first_steps(workload: str) -> None:
    job = BY_NAME[workload].job(FIRST_STEPS, batches=1)
    print(json.dumps(train(job, workers=0, compile=True, progress=False).history[-1]))


def workload_cells(workload: str) -> dict[str, str]:
    cold, warm = (run["seconds"] for run in cold_and_warm(__file__, f"--take={workload}"))
    return {
        "cold, s": f"{cold:.1f}",
        "warm, s": f"{warm:.1f}",
        "compiling, s": f"{cold - warm:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", nargs="*", type=int, default=[0, 2], help="for digits")
    parser.add_argument("--rounds", type=positive, default=3, help="of digits")
    parser.add_argument(
        "--workloads", nargs="*", choices=WORKLOADS | OTHERS, default=list(WORKLOADS)
    )
    parser.add_argument("--take", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.take:
        take_first_steps(flags.take)
        return
    print_machine("ray", "numba")
    for package in "tapes", "parameter_server", "workers":  # as pip does when it installs them
        compileall.compile_dir(Path(__file__).parents[2] / package, quiet=1)
    runs = alternate(flags.workers, digits, flags.rounds)
    rows = {f"--workers {workers}": digits_cells(rounds) for workers, rounds in runs.items()}
    print_table("tapefleet train digits, median (range):", rows)
    rows = {name: workload_cells(name) for name in flags.workloads}
    print_table(f"The first {FIRST_STEPS} steps, with workers=0 and compile=True:", rows)


if __name__ == "__main__":
    main()
