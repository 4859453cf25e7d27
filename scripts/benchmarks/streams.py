"""Each process's peak memory, and the time a row, for one epoch on a folder and on ten times that.

    scripts/python scripts/benchmarks/streams.py

The larger folder takes over 3 GB of the temporary directory. The model is small and its tables are
fixed, so whatever grows with the data belongs to the stream. Linux only.
"""

import argparse
import re
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from parameter_server import optim
from scripts.benchmarks import contenders
from scripts.benchmarks.footprints import sampling
from scripts.benchmarks.timing import positive, print_machine, print_table
from tapes import nn
from workers import Job, train
from workers.runs import RunDirectory

IDS, NUMBERS, BUCKETS = [f"id_{n}" for n in range(16)], [f"x_{n}" for n in range(16)], 1 << 14
ROLES = "worker", "server"
FILE_ROWS, GROUP_ROWS, BATCH_SIZE, WARM_UP = 131_072, 65_536, 4096, 20


def write_file(path: Path, seed: int) -> None:
    """Random ids and numbers do not compress, so a row takes about 250 bytes."""
    rng = np.random.default_rng(seed)
    columns = {name: rng.integers(2**63, size=FILE_ROWS) for name in IDS}
    columns |= {name: rng.standard_normal(FILE_ROWS, np.float32) for name in NUMBERS}
    ends = np.append(0, rng.integers(5, size=FILE_ROWS).cumsum())
    columns["tags"] = pa.ListArray.from_arrays(ends, rng.integers(BUCKETS, size=ends[-1]))
    columns["site"] = pa.array(rng.integers(1000, size=FILE_ROWS)).cast(pa.string())
    columns["click"] = (rng.logistic(columns["x_0"]) > 0).astype(np.int8)
    pq.write_table(pa.table(columns), path, row_group_size=GROUP_ROWS)


class Clicks(nn.Module):
    def __init__(self) -> None:
        self.ids = nn.EmbeddingBag(BUCKETS, 8, sparse=True)
        self.tags = nn.EmbeddingBag(BUCKETS, 8, sparse=True)
        self.numbers, self.head = nn.Linear(len(NUMBERS), 8), nn.Linear(8, 2)

    def forward(self, batch: Any) -> Any:
        ids, numbers = (np.stack([batch[name] for name in some], 1) for some in (IDS, NUMBERS))
        return self.head(
            self.ids(ids % BUCKETS) + self.tags(*batch["tags"]) + self.numbers(numbers)
        )


def loss(model: Clicks, batch: Any) -> Any:
    return nn.cross_entropy(model(batch), batch["click"])


def measure(files: list[Path]) -> dict[str, float]:
    """The kernel keeps each process's peak, so no moment between two samples is missed."""
    peaks: dict[int, float] = {}
    roles: dict[str, list[int]] = {"driver": [psutil.Process().pid]}

    def sample() -> None:
        for pid in (pid for pids in list(roles.values()) for pid in pids):
            with suppress(OSError):
                if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
                    peaks[pid] = int(peak[1]) * 1024 / 1e6

    def on_step(row: dict[str, Any]) -> None:
        if row["step"] >= WARM_UP and len(roles) == 1:
            status = RunDirectory(folder).status()
            found = {role: [each["pid"] for each in status[f"{role}s"]] for role in ROLES}
            roles.update(found if all(found.values()) else {})

    settings = {"optimizer": optim.Adagrad(0.05), "batch_size": BATCH_SIZE, "epochs": 1}
    job = Job(model=Clicks(), loss=loss, train=files, **settings)
    with tempfile.TemporaryDirectory() as folder, sampling(sample):
        where = {"workers": contenders.WORKERS, "run_dir": folder}
        history = train(job, on_step=on_step, progress=False, **where).history
        sample()
    seconds = history[-1]["seconds"] - history[WARM_UP]["seconds"]
    return {
        "data, MB": sum(file.stat().st_size for file in files) / 1e6,
        **{f"{role}, MB": max(peaks[pid] for pid in pids) for role, pids in roles.items()},
        "ns a row": 1e9 * seconds / (BATCH_SIZE * (len(history) - 1 - WARM_UP)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=positive, default=11, help="in the smaller folder")
    count = parser.parse_args().files
    print_machine("pyarrow", "ray")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"part-{number}.parquet") for number in range(10 * count)]
        for seed, file in enumerate(files):
            write_file(file, seed)
        readings = []
        for some in files[:1], files[:count], files:  # the first compiles the kernels
            with ExitStack() as stack:
                readings.append(contenders.in_one_process(stack).run(partial(measure, some)))
    _, small, large = readings
    rows = {
        name: {"1x": f"{small[name]:,.0f}", "10x": f"{x:,.0f}", "ratio": f"{x / small[name]:.2f}"}
        for name, x in large.items()
    }
    print_table("One epoch on 2 workers. Peak resident memory of the largest of each role:", rows)


if __name__ == "__main__":
    main()
