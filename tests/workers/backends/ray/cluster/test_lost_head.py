"""A cluster of one node, whose own daemons fail under a run, or which has no authentication."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.cluster.local import LocalCluster
from tests.workers.backends.ray.cluster.nodes import add_node
from tests.workers.jobs import small_job, train_here
from workers import load

pytestmark = pytest.mark.slow

SCRIPT = """
import os, pathlib, sys, time
from tests.workers.jobs import FreezingOnArrival, small_job
from workers import train
from workers.backends.ray import actor_pool, liveness

liveness.ANSWER_SECONDS, actor_pool._START_SECONDS = 20, 15
pid, number, steps = map(int, sys.argv[1:4])

def on_step(row):
    if row["step"] == 5 and pid:
        os.kill(pid, number)

job = small_job(steps=steps, validate_every=10**6)
if "freeze" in sys.argv:
    job.loss = FreezingOnArrival(pathlib.Path("frozen").resolve())
if "slow" in sys.argv:
    class Slow:
        def __call__(self, batch, rng):
            return batch

        def __setstate__(self, state):
            with open(state["log"], "a") as log:
                log.write("started ")
            time.sleep(25)

    job.transform = Slow()
    job.transform.log = os.path.abspath("starts")
train(job, workers=1, address="auto", run_dir="run", on_step=on_step, progress=False)
"""


def run(cluster, folder, daemon=None, number=0, steps=30, *more, **environment):
    (folder / "script.py").write_text(SCRIPT)
    pid = next((each.pid for each in cluster.nodes[0].processes() if each.name() == daemon), 0)
    root = {"PYTHONPATH": str(Path(__file__).parents[5])}
    return subprocess.run(
        [
            sys.executable,
            "-X",
            "faulthandler",
            "script.py",
            *map(str, (pid, int(number), steps, *more)),
        ],
        cwd=folder,
        env=os.environ | cluster.environment | root | environment,
        capture_output=True,
        text=True,
        timeout=150,
    )


def clean_fingerprint():
    return train_here(small_job(steps=30)).fingerprint


@pytest.fixture
def head():
    with LocalCluster() as cluster:
        add_node(cluster, 1).wait()
        yield cluster


@pytest.mark.parametrize("daemon", ["raylet", "gcs_server"])
def test_a_frozen_daemon_costs_no_weights_and_no_hang(head, tmp_path, daemon):
    ended = run(head, tmp_path, daemon, signal.SIGSTOP)
    assert ended.returncode == 0, ended.stderr
    assert load(tmp_path / "run").fingerprint == clean_fingerprint()


@pytest.mark.parametrize("daemon", ["raylet", "gcs_server"])
def test_a_dead_daemon_is_an_error_that_says_how_to_resume(head, tmp_path, daemon):
    ended = run(head, tmp_path, daemon, signal.SIGKILL, 10**6)
    assert ended.returncode == 1
    assert "ConnectionError" in ended.stderr
    assert "resume=True" in ended.stderr


def test_an_actor_that_freezes_as_it_starts_is_replaced(head, tmp_path):
    ended = run(head, tmp_path, None, 0, 30, "freeze")
    assert ended.returncode == 0, ended.stderr
    assert (tmp_path / "frozen").exists()
    assert load(tmp_path / "run").fingerprint == clean_fingerprint()


def test_an_actor_that_is_slow_to_start_is_not(head, tmp_path):
    ended = run(head, tmp_path, None, 0, 30, "slow")
    assert ended.returncode == 0, ended.stderr
    assert (tmp_path / "starts").read_text() == "started "


def test_a_cluster_without_authentication(tmp_path):
    with LocalCluster() as cluster:
        add_node(cluster, 1, environment={"RAY_AUTH_MODE": "disabled"}).wait()
        ended = run(cluster, tmp_path)
        assert "If it has none, set RAY_AUTH_MODE=disabled" in ended.stderr
        ended = run(cluster, tmp_path, RAY_AUTH_MODE="disabled")
    assert ended.returncode == 0, ended.stderr
