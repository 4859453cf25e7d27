"""PyTorch modules on real actors, which read their weights from read-only memory."""

import os
import signal
from pathlib import Path

import pytest

from tests.workers.jobs import recoveries, rows, small_job, train_here
from tests.workers.pytorch.modules import Counting, between, loss, noisy, noisy_job, seeded, torch
from tests.workers.pytorch.test_against_pytorch import Odd, parametrized
from tests.workers.pytorch.test_runs import Frozen
from workers import train
from workers.runs import RunDirectory

pytestmark = [pytest.mark.usefixtures("ray_session"), pytest.mark.slow]


def everything():
    inner = torch.nn.Sequential(Odd(), Frozen(), Counting(), parametrized()[1:3], noisy()[1:-2])
    return between(inner)


def has_pytorch(process):
    return "libtorch" in Path(f"/proc/{process['pid']}/maps").read_text()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_killed_worker_and_server_change_no_bit(transport, tmp_path):
    def killing(row):
        if role := victims.pop(row["step"], None):
            os.kill(RunDirectory(tmp_path).status()[role][-1]["pid"], signal.SIGKILL)

    job = noisy_job(model=seeded(everything), steps=60, validate_every=20)
    victims = {3: "workers", 25: "servers"}
    where = {"workers": 2, "servers": 2, "transport": transport, "run_dir": tmp_path}
    result = train(job, on_step=killing, checkpoint_every=10, progress=False, **where)
    assert len(recoveries(result)) == 2
    assert result.fingerprint == train_here(job).fingerprint


def test_buckets_that_overlap_the_pass_change_no_bit():
    wide = [torch.nn.Linear(*sizes) for sizes in [(8, 700), (700, 700), (700, 700), (700, 8)]]
    job = noisy_job(model=between(*wide), micro_batches=4)
    result = train(job, workers=2, threads=2, transport="tcp", progress=False)
    assert result.fingerprint == train_here(job).fingerprint


@pytest.mark.parametrize(("job", "on_workers"), [(noisy_job, True), (small_job, False)])
def test_only_the_workers_of_a_pytorch_job_import_it(job, on_workers, tmp_path):
    def looking(row):
        status = RunDirectory(tmp_path).status()
        if row["step"] == 3:
            found.update({k: [*map(has_pytorch, status[k])] for k in ("workers", "servers")})

    found = {}
    train(job(steps=6), workers=1, run_dir=tmp_path, on_step=looking, progress=False)
    assert found == {"workers": [on_workers], "servers": [False]}


def test_a_worker_takes_the_drivers_settings():
    def reporting(model, batch):
        is_rough = torch.get_float32_matmul_precision() == "high"
        flags = {
            "tf32": is_rough,
            "bytes": torch.ones(1).itemsize,
            "threads": torch.get_num_threads(),
        }
        return {"loss": loss(model, batch), **flags}

    torch.set_float32_matmul_precision("high")
    torch.set_default_dtype(torch.float64)
    try:
        job = noisy_job(loss=reporting, train=rows(60, dtype=float), validation=None)
        terms = train(job, workers=1, threads=2, progress=False).history[-1]["terms"]
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
    assert terms == {"tf32": 1, "bytes": 8, "threads": 1}
