"""A job file on three nodes, started by the command line and by `ray job submit`."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import ray
from packaging.version import Version

from tests.workers.backends.ray.cluster.nodes import actor_processes, run, status
from tests.workers.jobs import rows, small_job
from workers import train

pytestmark = pytest.mark.slow

JOB = """
from pathlib import Path

import numpy as np
from network import network

from parameter_server import optim
from tapes import nn
from workers import Job

DATA = Path({data!r})


def loss(model, batch):
    from tuning import SCALE  # which the driver has not imported when the code is shipped

    return SCALE * nn.cross_entropy(model(batch["x"]), batch["y"])


def metrics(model, batch):
    import network
    import workers

    shipped = ["py_modules_files" in each.__file__ for each in (network, workers)]
    return {{"own": shipped[0], "ours": shipped[1], "mapped": "x.npy" in Path(MAPS).read_text()}}


def job():
    data = {{name: np.load(DATA / f"{{name}}.npy", mmap_mode="r") for name in "xy"}}
    return Job(
        model=network(), loss=loss, metrics=metrics, optimizer=optim.Adam(0.01), train=data,
        validation=data, batch_size=48, micro_batches=6, epochs=4,
    )


MAPS = "/proc/self/maps"
"""
NETWORK = """
from tapes import nn


class Gated(nn.Linear):
    def forward(self, x):
        return nn.relu(super().forward(x))


def network():
    return nn.Sequential(Gated(6, 16), nn.Dropout(0.1), nn.Linear(16, 3))
"""
TUNING = """
from pathlib import Path

SCALE = float(Path(__file__).with_name("scale.txt").read_text())
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A job file with a module and a package beside it, and its fingerprint without Ray."""
    code, data = tmp_path_factory.mktemp("code"), tmp_path_factory.mktemp("data")
    for name in "xy":
        np.save(data / f"{name}.npy", rows(100)[name])
    (code / "tuning").mkdir()
    (code / "job.py").write_text(JOB.format(data=str(data)))
    (code / "network.py").write_text(NETWORK)
    (code / "tuning/__init__.py").write_text(TUNING)
    (code / "tuning/scale.txt").write_text("0.5")
    done = run(
        "workers", "train", code / "job.py", "--workers=0", "--json", environment={}, cwd=data
    )
    assert done.returncode == 0, done.stderr
    return SimpleNamespace(code=code, local=json.loads(done.stdout))


@pytest.fixture(scope="module")
def launched(cluster, project, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("runs") / "run"
    flags = f"--address={cluster.address}", "--workers=2", "--servers=3", f"--run-dir={run_dir}"
    token = (cluster.files / "token").read_text()
    environment = {"RAY_AUTH_TOKEN": token}  # and nothing else: the address is all that it is told
    if Version(ray.__version__) < Version("2.61"):
        environment["RAY_AUTH_MODE"] = "token"
    command = "workers", "train", "job.py", "--json", *flags
    done = run(*command, environment=environment, cwd=project.code)
    assert done.returncode == 0, done.stderr
    said = done.stdout + done.stderr
    return SimpleNamespace(folder=run_dir, said=said, token=token, **json.loads(done.stdout))


def test_a_cluster_gives_the_local_fingerprint(project, launched):
    assert launched.fingerprint == project.local["fingerprint"]


def test_the_code_beside_the_job_and_tapefleet_itself_are_shipped(project, launched):
    assert (project.local["metrics"]["own"], project.local["metrics"]["ours"]) == (0, 0)
    assert (launched.metrics["own"], launched.metrics["ours"]) == (1, 1)


def test_workers_open_mapped_data_by_its_path(launched):
    assert launched.metrics["mapped"] == 1


def test_the_token_reaches_no_log_and_no_run_directory(cluster, launched):
    logs = (cluster.files / "ray/session_latest/logs").rglob("*")
    files = [file for file in (*launched.folder.rglob("*"), *logs) if file.is_file()]
    assert {"run.json", "raylet.out"} <= {file.name for file in files}
    assert [file for file in files if launched.token.encode() in file.read_bytes()] == []
    assert launched.token not in launched.said


def test_a_submitted_job_runs_to_its_end_beside_another_run(
    cluster, address, project, tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    example = Path(__file__).parents[5] / "scripts/cluster/submit.sh"
    submitted, neighbours = [], []

    def submit(row):  # this run holds its actors meanwhile
        if row["step"] == 2:
            neighbours.extend(actor_processes(*cluster.nodes))
            flags = "--workers", "1", "--json", "--run-dir", tmp_path / "submitted"
            command = example, "job.py", *flags
            submitted.append(
                subprocess.run(command, cwd=project.code, capture_output=True, text=True)
            )
            assert all(process.is_running() for process in neighbours)

    result = train(small_job(steps=40), workers=1, address=address, on_step=submit, progress=False)
    (done,) = submitted
    assert done.returncode == 0, done.stdout + done.stderr
    assert project.local["fingerprint"] in done.stdout
    assert status(tmp_path / "submitted")["state"] == "finished"
    assert len(neighbours) == 2
    assert result.fingerprint == train(small_job(steps=40), workers=0, progress=False).fingerprint
