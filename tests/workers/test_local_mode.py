"""The private Ray, through the command: it keeps to itself, and leaves nothing behind."""

import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.workers.jobs import small_job
from workers import train
from workers.runs import RunDirectory

ROOT = Path(__file__).parents[2]
JOB = """
from tests.workers.jobs import small_job

def job():
    return small_job(steps=10**6)
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and /dev/shm")


class Run:
    """`tapefleet train` in a process group of its own, as a terminal would start it."""

    def __init__(self, folder, *flags, prefix=(), **environment):
        (folder / "job.py").write_text(JOB)
        self.directory = RunDirectory(folder / "run")
        self.driver = psutil.Popen(
            [*prefix, sys.executable, "-m", "workers", "train", "job.py", "--run-dir=run", *flags],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.driver.poll() is None:
            self.driver.kill()
        self.driver.communicate()

    def processes_once_training(self):
        deadline = time.monotonic() + 120
        while self.directory.status().get("step", 0) < 20 or not self.directory.checkpoints.steps():
            assert self.driver.poll() is None, self.driver.stderr.read()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return [self.driver, *self.driver.children(recursive=True)]


def survivors(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while (alive := list(filter(lives, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return alive


def resumed_fingerprint(run, steps):
    job = small_job(steps=steps)
    return train(
        job, workers=0, run_dir=run.directory.path, resume=True, progress=False
    ).fingerprint


def clean_fingerprint(steps):
    return train(small_job(steps=steps), workers=0, progress=False).fingerprint


def is_loopback(address):
    parsed = ipaddress.ip_address(address.ip)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@linux_only
def test_it_keeps_to_loopback_and_ctrl_c_saves_and_leaves_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as recorder:  # any HTTP request would come here
        proxy = f"http://127.0.0.1:{recorder.getsockname()[1]}"
        environment = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}
        environment |= {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
        with Run(tmp_path, "--workers=2", "--checkpoint-every=10", **environment) as run:
            processes = run.processes_once_training()
            connections = [each for process in processes for each in process.net_connections()]
            ends = [end for each in connections for end in (each.laddr, each.raddr) if end]
            assert ends
            assert all(map(is_loopback, ends))
            assert not any("dashboard.py" in " ".join(each.cmdline()) for each in processes)
            (raylet,) = (process for process in processes if process.name() == "raylet")
            assert raylet.environ()["RAY_AUTH_MODE"] == "token"
            shared = {each.path for process in processes for each in process.memory_maps()}
            shared = {path for path in shared if path.startswith("/dev/shm/")}
            assert any(path.startswith("/dev/shm/#") for path in shared)  # the lane's
            assert not any(map(os.path.exists, shared))  # with no name, it ends with its processes

            os.killpg(run.driver.pid, signal.SIGINT)
            _, errors = run.driver.communicate(timeout=60)
        recorder.setblocking(False)
        with pytest.raises(BlockingIOError):
            recorder.accept()
    assert run.driver.returncode == 130
    assert "tapefleet resume run" in errors
    assert survivors(processes) == []
    steps = run.directory.status()["step"]
    assert run.directory.checkpoints.steps()[0] == steps
    assert resumed_fingerprint(run, steps + 5) == clean_fingerprint(steps + 5)


@linux_only
def test_a_time_limit_saves_although_it_signals_twice_and_the_whole_group(tmp_path):
    with Run(tmp_path, "--workers=1", "--checkpoint-every=10") as run:
        processes = run.processes_once_training()
        run.driver.terminate()  # as `timeout` does
        os.killpg(run.driver.pid, signal.SIGTERM)
        _, errors = run.driver.communicate(timeout=60)
    assert run.driver.returncode == 143
    assert "tapefleet resume run" in errors
    status = run.directory.status()
    assert (status["state"], status["recoveries"]) == ("stopped", [])
    assert run.directory.checkpoints.steps()[0] == status["step"]
    assert survivors(processes) == []


@linux_only
def test_a_killed_driver_leaves_no_orphan_and_its_run_resumes(tmp_path):
    with Run(tmp_path, "--workers=1", "--checkpoint-every=10") as run:
        processes = run.processes_once_training()
        run.driver.kill()
        assert survivors(processes) == []
    steps = run.directory.checkpoints.steps()[0] + 5
    assert resumed_fingerprint(run, steps) == clean_fingerprint(steps)


@linux_only
def test_with_too_little_shared_memory_it_says_so_and_uses_ray_calls(tmp_path):
    mount = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && echo >/dev/shm/x && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this system does not allow a private mount")
    with Run(tmp_path, "--workers=1", "--set=steps=6", "--json", prefix=prefix) as run:
        output, errors = run.driver.communicate(timeout=120)
    assert "falls back to Ray calls" in errors
    assert json.loads(output)["fingerprint"] == clean_fingerprint(6)
