"""What checkpoints cost: the share of a run's time, and the bytes when few rows have changed.

    scripts/python scripts/benchmarks/checkpoints.py [time | bytes]

A machine drifts by more than that share between two runs. So the steps taken while a checkpoint was
being written are compared with the steps just before and after them, in one run.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from parameter_server import optim
from scripts.benchmarks.contenders import WORKERS
from scripts.benchmarks.timing import positive, print_machine, print_table
from scripts.benchmarks.workloads import BY_NAME
from tapes import nn
from workers import Job, train
from workers.runs import RunDirectory

WARM_UP = 5  # steps that may wait for the compiler
NEIGHBOURS = 20  # steps on either side
AFTERMATH = 3  # steps still charged to a checkpoint once it is on the disk
TOUCHED, WIDTH, INCREMENTS = 0.01, 32, 3


def run(workload: str, count: int, every: int | None) -> tuple[np.ndarray, dict[int, int]]:
    """When each step ended, and for each checkpoint's step the last that it may have slowed."""
    slowed: dict[int, int] = {}

    def on_step(row: dict[str, Any]) -> bool:
        for step in sorted(store.steps()):
            if len(slowed) < count and step not in slowed:
                slowed[step] = max(step, row["step"]) + AFTERMATH
        return len(slowed) < count or row["step"] < max(slowed.values()) + NEIGHBOURS

    with tempfile.TemporaryDirectory() as folder:
        store, job = RunDirectory(folder).checkpoints, BY_NAME[workload].job(10**9, batches=64)
        settings: dict[str, Any] = {"on_step": on_step, "checkpoint_every": every}
        history = train(job, workers=WORKERS, run_dir=folder, progress=False, **settings).history
    return np.array([0, *(row["seconds"] for row in history)]), slowed


def sizes_on_disk(table: nn.Module, rows: int, workers: int) -> list[int]:
    """The bytes of a full checkpoint, and of those that follow it, each after 1% of the rows."""
    rng, batch = np.random.default_rng(0), int(TOUCHED * rows)
    # Every row is trained first, so that a dynamic table holds them all.
    ids = [rng.permutation(rows), *(rng.permutation(rows)[:batch] for _ in range(INCREMENTS))]
    job = Job(
        model=nn.Sequential(table, nn.Linear(WIDTH, 1)),
        loss=lambda model, batch: ((model(batch["id"]) - 1) ** 2).mean(),
        optimizer=optim.Adagrad(0.1),
        train={"id": np.concatenate(ids)},
        batch_size=batch,
        shuffle=False,
        steps=rows // batch,
    )
    with tempfile.TemporaryDirectory() as folder:
        where: dict[str, Any] = {"workers": workers, "servers": 2, "progress": False}
        train(job, run_dir=folder, checkpoint_every=job.steps, **where)
        job.steps = rows // batch + INCREMENTS
        train(job, run_dir=folder, checkpoint_every=1, resume=True, **where)
        saved = sorted(Path(folder).glob("checkpoints/step-*"))
        return [sum(file.stat().st_size for file in each.iterdir()) for each in saved]


def report_bytes(rows: int, workers: int) -> None:
    tables = {
        "fixed": nn.Embedding(rows, WIDTH, sparse=True),
        "dynamic": nn.DynamicEmbedding(WIDTH),
    }
    cells = {}
    for kind, table in tables.items():
        full, *later = sizes_on_disk(table, rows, workers)
        cells[kind] = {
            "full, MB": f"{full / 1e6:,.1f}",
            "largest of the next, MB": f"{max(later) / 1e6:,.2f}",
            "share": f"{max(later) / full:.2%}",
        }
    print_table(f"Checkpoints of {rows:,} rows, of which each step touches {TOUCHED:.0%}:", cells)


def report_time(workload: str, count: int, every: int | None) -> None:
    ends, slowed = run(workload, count, every)
    rows, total = {}, 0.0
    durations = np.diff(ends)
    for step, last in slowed.items():
        before, after = durations[:step][-NEIGHBOURS:], durations[last:][:NEIGHBOURS]
        usual = np.concatenate([before, after]).mean()
        total += (lost := ends[last] - ends[step] - usual * (last - step))
        rows[f"step {step:,}"] = {
            "at second": f"{ends[step]:.1f}",
            "steps while written": str(last - step),
            "usual step, ms": f"{1e3 * usual:.1f}",
            "time lost, ms": f"{1e3 * lost:.0f}",
        }
    print_table(f"Checkpoints of {workload}:", rows)
    seconds = ends[max(slowed)] - ends[WARM_UP]  # about as many intervals as checkpoints
    print(f"\nThey cost {total:.2f} s of {seconds:.1f} s: {total / seconds:.1%} of throughput.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["time", "bytes"])
    parser.add_argument("--workload", choices=BY_NAME, default="wide")
    parser.add_argument("--checkpoints", type=positive, default=3)
    parser.add_argument("--every", type=positive, help="steps, in place of the default interval")
    parser.add_argument("--rows", type=positive, default=1_000_000, help="of a table, for bytes")
    flags = parser.parse_args()
    print_machine("ray")
    if flags.only != "time":
        report_bytes(flags.rows, WORKERS)
    if flags.only != "bytes":
        report_time(flags.workload, flags.checkpoints, flags.every)


if __name__ == "__main__":
    main()
