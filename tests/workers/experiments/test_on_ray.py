"""Modes, compressors, replays and sweeps on real actors."""

import os
import runpy
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from parameter_server import Async, LocalSGD, optim
from parameter_server.compression import Half, LowRank, TopK
from tapes import nn
from tests.workers.jobs import small_job
from workers import digits, simulate, sweep, train
from workers.experiments.replay import replay
from workers.runs import RunDirectory

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "scripts" / "examples" / "ray_tune.py"


def wide_job(**changes):
    model = nn.Sequential(nn.Linear(6, 200), nn.Linear(200, 200), nn.Linear(200, 3))
    return small_job(model=model, micro_batches=2, steps=4, validation=None, **changes)


def pushed(result):
    return sum(row["bytes_pushed"] for row in result.history)


@pytest.mark.parametrize(
    ("changes", "pushes", "payload"),
    [
        ({}, 8, 4 * 42_203),
        ({"compression": Half()}, 8, 2 * 42_203),
        # A value and an index each, which is two bytes for a matrix here and one for a bias.
        ({"compression": TopK(0.1)}, 8, 6 * (120 + 4000 + 60) + 5 * (20 + 20 + 1)),
        ({"compression": LowRank(2)}, 8, 4 * (2 * (206 + 400 + 203) + 403)),
        ({"mode": LocalSGD(4)}, 2, 4 * 42_203),
    ],
    ids=["plain", "half", "top-k", "low rank", "local"],
)
def test_bytes_are_the_payload_and_its_headers(changes, pushes, payload):
    assert 50 < pushed(simulate(wide_job(**changes), workers=2)) / pushes - payload < 700


def test_ray_sends_the_bytes_that_are_counted_and_survives_a_kill(ray_session, tmp_path):
    mode = LocalSGD(2, optim.SGD(0.7, momentum=0.9))
    job = replace(wide_job(mode=mode, compression=TopK(0.1)), steps=120)

    def kill_a_worker(row):
        if row["step"] == 10:
            os.kill(RunDirectory(tmp_path).status()["workers"][0]["pid"], signal.SIGKILL)

    where = {"workers": 2, "checkpoint_every": 40}
    real = train(
        job, transport="ray", run_dir=tmp_path, on_step=kill_a_worker, progress=False, **where
    )
    virtual = simulate(job, **where)
    assert RunDirectory(tmp_path).status()["recoveries"]
    assert real.fingerprint == virtual.fingerprint
    assert pushed(real) == pytest.approx(pushed(virtual), rel=0.05)


def test_a_sweep_of_asynchronous_runs_is_replayed(ray_session, tmp_path):
    job = small_job(mode=Async(max_staleness=3), epochs=10)
    rows = sweep(job, {"workers": [0, 2]}, run_dir=tmp_path, progress=False)
    assert [row["error"] for row in rows] == [None, None]
    assert rows[0]["fingerprint"] != rows[1]["fingerprint"]
    assert replay(rows[1]["run_dir"], job) == rows[1]["fingerprint"]


def test_train_runs_inside_a_tune_trial(ray_session, tmp_path):
    pytest.importorskip("ray.tune")
    (result,) = runpy.run_path(str(EXAMPLE))["search"]([0.005], tmp_path, epochs=2, workers=2)
    assert result.error is None
    alone = train(replace(digits.job(lr=0.005), epochs=2), workers=0, progress=False)
    assert result.metrics["fingerprint"] == alone.fingerprint
    assert result.metrics_dataframe["step"].tolist() == [12, 24, 24]
