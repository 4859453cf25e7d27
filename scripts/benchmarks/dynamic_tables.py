"""A dynamic table beside a fixed one of as many rows: step time, and memory. Linux only.

scripts/python scripts/benchmarks/dynamic_tables.py

Both are the embed workload, whose uniform ids repeat least and so cost most. The dynamic table gets
each id as 64 random bits. A run first sees every id once, which fills the table, and then random
ones. Its memory is compared with that of the same run on a thousand distinct ids.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil

from parameter_server import optim
from scripts.benchmarks import footprints, models, timing
from scripts.benchmarks.workloads import classification_loss
from tapes import nn
from tapes.kernels import mix
from workers import Job, train
from workers.backends.ray.session import ray_session
from workers.runs import RunDirectory

BATCH_SIZE, WARM_UP, TIMED, FEW = 1024, 20, 600, 1000
STATE_BYTES = {"Adagrad": 4 * models.TABLE_WIDTH, "RowWiseAdagrad": 4}  # of a row


class Setting(NamedTuple):
    keys: int
    optimizer: str
    workers: int

    @property
    def filling_steps(self) -> int:
        return -(-self.keys // (BATCH_SIZE * models.IDS_A_ROW))


def job(setting: Setting, is_dynamic: bool, distinct: int | None = None) -> Job:
    rng, keys, steps = np.random.default_rng(0), setting.keys, setting.filling_steps + TIMED
    ids = rng.integers(keys, size=steps * BATCH_SIZE * models.IDS_A_ROW)
    ids[:keys] = rng.permutation(keys)
    ids = ids.reshape(-1, models.IDS_A_ROW) % (distinct or keys)
    model: Any = models.Recommender(keys)
    if is_dynamic:
        model.table = nn.DynamicEmbedding(models.TABLE_WIDTH, std=1.0)
    return Job(
        model=model,
        loss=classification_loss,
        optimizer=getattr(optim, setting.optimizer)(1e-2),
        train={"x": mix(ids.view(np.uint64)) if is_dynamic else ids, "y": ids[:, 0] % 2},
        batch_size=BATCH_SIZE,
        steps=steps,
        shuffle=False,
    )


def run(setting: Setting, job: Job, **options: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        options = {"run_dir": folder, "checkpoint_every": job.steps, "progress": False} | options
        return train(job, workers=setting.workers, servers=1, compile=True, **options).history


def milliseconds(setting: Setting, kind: str) -> tuple[float, float]:
    """The mean step while every id is new, and then while none is."""
    history, full = run(setting, job(setting, kind == "dynamic")), setting.filling_steps
    assert kind != "dynamic" or history[full - 1]["table_rows"] == {"table": setting.keys}

    def mean(first: int, last: int) -> float:
        return float(1e3 * (history[last]["seconds"] - history[first]["seconds"]) / (last - first))

    return mean(min(WARM_UP, full // 2), full - 1), mean(full + WARM_UP, len(history) - 1)


def peak_megabytes(setting: Setting, distinct: int | None) -> float:
    """The PSS of the server and the workers together, as they share the table, while training."""
    sizes, trained = [0], job(setting, True, distinct)

    def sample() -> None:
        with suppress(psutil.NoSuchProcess):
            sizes.append(sum(each.memory_full_info().pss for each in processes))

    def on_step(row: dict[str, Any]) -> None:
        if row["step"] == 1:
            status = RunDirectory(folder).status()
            pids = {each["pid"] for each in status["servers"] + status["workers"]}
            processes.extend(map(psutil.Process, pids))
        elif row["step"] == (trained.steps or 0) - TIMED // 2:
            sample()
            processes.clear()

    processes: list[psutil.Process] = []
    with tempfile.TemporaryDirectory() as folder, footprints.sampling(sample):
        run(setting, trained, run_dir=folder, on_step=on_step)
    return max(sizes) / 1e6


def figures(setting: Setting, rounds: int, with_memory: bool) -> dict[str, str]:
    measure: Callable[[str], tuple[float, float]] = partial(milliseconds, setting)
    found = timing.alternate(["fixed", "dynamic"], measure, rounds)
    filling, full = ({kind: [x[at] for x in found[kind]] for kind in found} for at in (0, 1))
    cells = {f"{kind}, ms": f"{statistics.median(full[kind]):.2f}" for kind in found}
    cells["dynamic / fixed"] = timing.ratio(full["dynamic"], full["fixed"])
    cells["the same, every id new"] = timing.ratio(filling["dynamic"], filling["fixed"])
    if with_memory:
        held = setting.keys * (4 * models.TABLE_WIDTH + STATE_BYTES[setting.optimizer]) / 1e6
        used = peak_megabytes(setting, None) - peak_megabytes(setting, FEW)
        cells |= {"rows and state, MB": f"{held:,.0f}", "peak memory / that": f"{used / held:.2f}"}
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=timing.positive, nargs="+", default=[10**6, 10**7])
    parser.add_argument("--optimizer", choices=STATE_BYTES, default="RowWiseAdagrad")
    parser.add_argument("--workers", type=timing.positive, default=2)
    parser.add_argument("--rounds", type=timing.positive, default=3)
    parser.add_argument("--no-memory", action="store_true", help="time the steps only")
    flags = parser.parse_args()
    timing.print_machine("ray")
    rows = {}
    with ray_session(address=None, cpus=flags.workers):
        for keys in flags.keys:
            setting = Setting(keys, flags.optimizer, flags.workers)
            rows[f"{keys:,} keys"] = figures(setting, flags.rounds, not flags.no_memory)
    timing.print_table(f"{flags.optimizer}, {flags.workers} workers:", rows)


if __name__ == "__main__":
    main()
