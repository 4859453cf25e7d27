"""The private Ray, through the command: it keeps to itself, and leaves nothing behind."""

import ipaddress
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray._private import auto_init_hook

from tests.workers.backends.ray.cluster.nodes import eventually
from tests.workers.jobs import small_job
from workers import load, train
from workers.backends.ray import internals, liveness
from workers.runs import RunDirectory

ROOT = Path(__file__).parents[4]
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


def named(name, processes):
    return next((each for each in processes if each.name() == name), None)


def private_folder(processes):
    return Path(named("raylet", processes).environ()["RAY_AUTH_TOKEN_PATH"]).parent


def run_script(folder, script, cwd=None, **environment):
    """What it prints."""
    (folder / "script.py").write_text(textwrap.dedent(script))
    ended = subprocess.run(
        [sys.executable, folder / "script.py"],
        cwd=cwd or folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
        timeout=220,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.strip()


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
            assert any(
                path.startswith("/dev/shm/#") for path in shared
            )  # the shared-memory channel's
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
@pytest.mark.slow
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
@pytest.mark.slow
def test_a_killed_driver_leaves_no_orphan_and_its_run_resumes(tmp_path):
    with Run(tmp_path, "--workers=1", "--checkpoint-every=10") as run:
        processes = run.processes_once_training()
        run.driver.kill()
        assert survivors(processes) == []
    steps = run.directory.checkpoints.steps()[0] + 5
    assert resumed_fingerprint(run, steps) == clean_fingerprint(steps)


@linux_only
@pytest.mark.slow
def test_with_too_little_shared_memory_it_says_so_and_uses_ray_calls(tmp_path):
    mount = 'mount -t tmpfs -o size=4k tmpfs /dev/shm && echo >/dev/shm/x && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"]
    if subprocess.run([*prefix, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this system does not allow a private mount")
    with Run(tmp_path, "--workers=1", "--set=steps=6", "--json", prefix=prefix) as run:
        output, errors = run.driver.communicate(timeout=120)
    assert "falls back to Ray calls" in errors
    assert json.loads(output)["fingerprint"] == clean_fingerprint(6)


@linux_only
@pytest.mark.parametrize("daemon", ["raylet", "gcs_server"])
@pytest.mark.slow
def test_a_dead_daemon_ends_the_run_with_how_to_resume_and_leaves_nothing(tmp_path, daemon):
    with Run(tmp_path, "--workers=1", "--checkpoint-every=10") as run:
        processes = run.processes_once_training()
        folder = private_folder(processes)
        named(daemon, processes).kill()
        _, errors = run.driver.communicate(timeout=60)
    assert run.driver.returncode == 1
    assert "was killed by signal 9" in errors
    assert "tapefleet resume run" in errors
    assert survivors(processes) == []
    assert not folder.exists()
    steps = run.directory.checkpoints.steps()[0] + 5
    assert resumed_fingerprint(run, steps) == clean_fingerprint(steps)


@linux_only
@pytest.mark.slow
def test_with_frozen_daemons_a_signal_still_saves_and_ends_the_run(tmp_path):
    with Run(tmp_path, "--workers=1", "--checkpoint-every=10") as run:
        processes = run.processes_once_training()
        for daemon in "raylet", "gcs_server":
            named(daemon, processes).suspend()
        run.driver.terminate()
        run.driver.communicate(timeout=60)
    assert run.driver.returncode == 143
    assert survivors(processes) == []
    result = load(run.directory.path)
    assert result.fingerprint == clean_fingerprint(result.steps)


@linux_only
@pytest.mark.slow
def test_a_driver_that_is_killed_while_ray_starts_leaves_nothing(tmp_path):
    with Run(tmp_path, "--workers=1") as run:
        eventually(lambda: named("raylet", run.driver.children()))
        eventually(named("raylet", run.driver.children()).children)
        processes = run.driver.children(recursive=True)
        folder = private_folder(processes)
        run.driver.kill()
        assert survivors(processes) == []
    eventually(lambda: not folder.exists())


@linux_only
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_process_that_fails_before_it_is_an_actor_is_replaced(tmp_path, number):
    def newborn():
        with suppress(psutil.Error):
            for each in run.driver.children(recursive=True):
                if any(word.endswith("_worker.py") for word in each.cmdline()[:4]):
                    each.send_signal(number)
                    return True
        return False

    with Run(tmp_path, "--workers=1", "--set=steps=6", "--json") as run:
        eventually(newborn)
        output, errors = run.driver.communicate(timeout=120)
    assert json.loads(output)["fingerprint"] == clean_fingerprint(6), errors


@linux_only
@pytest.mark.slow
def test_the_shells_settings_and_folders_do_not_reach_it(tmp_path):
    """No token mode, a home that cannot be written, and a file named like a package."""
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "ml_dtypes.py").write_text("raise SystemExit('the wrong module')")
    (elsewhere / "workers.py").write_text("raise SystemExit('the wrong module')")
    script = """
        import os, psutil, ray  # so Ray has read its settings already
        from tests.workers.jobs import loss, small_job
        from workers import train

        def importing(model, batch):
            import ml_dtypes
            return loss(model, batch)

        def on_step(row):
            (raylet,) = (each for each in psutil.Process().children() if each.name() == "raylet")
            assert raylet.environ()["RAY_AUTH_MODE"] == "token"
            assert "RAY_AUTH_TOKEN" not in raylet.environ()

        before = dict(os.environ)
        print(train(small_job(loss=importing, steps=3), workers=1, on_step=on_step).fingerprint)
        assert before.items() <= os.environ.items()
        """
    settings = {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "old", "HOME": "/proc/nowhere"}
    assert run_script(tmp_path, script, cwd=elsewhere, **settings) == clean_fingerprint(3)


@linux_only
@pytest.mark.slow
def test_runs_that_overlap_in_threads_share_one_ray(tmp_path):
    script = """
        import subprocess, threading, psutil, ray
        from concurrent.futures import ThreadPoolExecutor
        from unittest import mock
        from tests.workers.jobs import small_job
        from workers import train

        first_runs, second_runs, first_is_over = (threading.Event() for _ in range(3))

        def run(workers, reached, awaited):
            def on_step(row):
                reached.set()
                assert awaited.wait(120)
            return train(small_job(steps=40), workers=workers, on_step=on_step).fingerprint

        def guarded(*arguments, usual=ray.init, **options):
            assert options.get("_temp_dir"), "Ray was about to start with its defaults"
            return usual(*arguments, **options)

        with mock.patch("ray.init", side_effect=guarded) as init, ThreadPoolExecutor(1) as other:
            results = []
            # A thread that ends with its run, and so before Ray does.
            first = threading.Thread(target=lambda: results.append(run(1, first_runs, second_runs)))
            first.start()
            while first.is_alive() and not psutil.Process().children():
                pass
            bystander = subprocess.Popen(["sleep", "300"])
            assert first_runs.wait(120)
            second = other.submit(run, 3, second_runs, first_is_over)
            first.join()
            first_is_over.set()
            assert results == [second.result()]
        assert init.call_count == 1 and not ray.is_initialized()
        assert [each.pid for each in psutil.Process().children()] == [bystander.pid]
        assert bystander.poll() is None
        bystander.kill()
        print(results[0])
        """
    assert run_script(tmp_path, script) == clean_fingerprint(40)


@linux_only
@pytest.mark.slow
@pytest.mark.parametrize("daemon", ["raylet", "gcs_server"])
def test_the_process_that_lost_its_ray_can_resume(tmp_path, daemon):
    script = f"""
        import psutil, pytest
        from tests.workers.jobs import small_job
        from workers import train

        def strike(row):
            if row["step"] == 5:
                next(p for p in psutil.Process().children() if p.name() == {daemon!r}).kill()

        where = dict(workers=1, run_dir="run", resume=True, checkpoint_every=4)
        with pytest.raises(ConnectionError, match="resume=True"):
            train(small_job(steps=10**6), on_step=strike, **where)
        result = train(small_job(steps=10**6), on_step=lambda row: False, **where)
        print(result.steps, result.fingerprint)
        """
    steps, fingerprint = run_script(tmp_path, script).split()[-2:]  # after what Ray says
    assert fingerprint == clean_fingerprint(int(steps))


def test_ray_does_not_start_by_itself_during_a_run(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray started by itself"))
    with internals.no_auto_start(), pytest.raises(Exception, match="not been started"):
        ray.nodes()


def test_nor_afterwards_while_a_thread_is_stuck_in_ray(monkeypatch):
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    monkeypatch.setattr(liveness, "unfinished", set())
    with internals.no_auto_start():
        liveness.bounded(int)
    assert auto_init_hook.enable_auto_connect
    woken = threading.Event()
    with internals.no_auto_start(), pytest.raises(ConnectionError, match="has not answered"):
        liveness.bounded(woken.wait, seconds=0.25)
    woken.set()
    assert not auto_init_hook.enable_auto_connect


@pytest.mark.parametrize("name", internals.PRIVATE_RAY_NEEDS)
@pytest.mark.slow
def test_a_ray_without_one_of_the_private_names_is_not_started(monkeypatch, name):
    owner, _, attribute = name.rpartition(".")
    if name.startswith("ray._raylet.Config."):  # a compiled class cannot be changed
        monkeypatch.setattr(owner, object)
    else:
        monkeypatch.delattr(pkgutil.resolve_name(owner), attribute)
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    with pytest.raises(RuntimeError, match=f"has no {name}.*none is started"):
        train(small_job(), workers=1)
