"""Started by test_object_storage.py, in a private network that the S3 server shares."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from tests import object_store
from tests.workers.data.streams.logs import write_parts
from tests.workers.jobs import column, rows, small_job, train_here
from tests.workers.runs.files import tapefleet
from workers import load, sweep
from workers.runs import RunDirectory, run_lock, transfers
from workers.runs.history import read_history
from workers.system import urls

# A driver in a process of its own. It waits at step 12 for as long as the file `hold` exists.
DRIVER = """
import os, sys, time
from tests.workers.jobs import small_job, train_here
from workers.runs import run_lock

run_lock.RENEW_SECONDS, run_lock.EXPIRY_SECONDS = {}, {}
url, hold, workers = sys.argv[1:]

def wait(row):
    while row["step"] == 12 and os.path.exists(hold):
        time.sleep(0.05)

train_here(small_job(steps=30), run_dir=url, workers=int(workers), checkpoint_every=5, on_step=wait)
"""
RENEW_SECONDS, EXPIRY_SECONDS = 0.5, 5.0


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    server = object_store.Server(folder := tmp_path_factory.mktemp("server"))
    server.start()
    yield server
    server.stop()
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def _short_lock_and_own_folders(monkeypatch, tmp_path):
    monkeypatch.setattr(run_lock, "RENEW_SECONDS", RENEW_SECONDS)
    monkeypatch.setattr(run_lock, "EXPIRY_SECONDS", EXPIRY_SECONDS)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    yield
    object_store.set_network("up")


@pytest.fixture
def key(tmp_path):
    return f"bucket/{tmp_path.name}"


@pytest.fixture
def url(key):
    return f"s3://{key}"


@pytest.fixture(scope="module")
def expected():
    return train_here(small_job(steps=30))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@contextmanager
def held_driver(url, workers=0):
    """A driver that has stored step 10, and its disk."""
    disk = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets
    (disk / "hold").touch()
    script = DRIVER.format(RENEW_SECONDS, EXPIRY_SECONDS)
    with subprocess.Popen(
        [sys.executable, "-c", script, url, disk / "hold", str(workers)],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TMPDIR": str(disk)},
        stderr=subprocess.PIPE,
        text=True,
    ) as driver:
        try:
            wait_until(lambda: 10 in RunDirectory(url).checkpoint_steps() or driver.poll())
            assert driver.poll() is None, driver.stderr.read()
            yield driver, disk
        finally:
            driver.kill()
            shutil.rmtree(disk, ignore_errors=True)


def command(environment, *words):
    return subprocess.run(
        [sys.executable, "-m", "workers", *words],
        cwd=Path(__file__).parents[3],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def contents(server, key):
    return {name: server.read(f"{key}/{name}") for name in server.names(key) if name[0] != "."}


def test_a_run_is_stored_as_a_folder_would_be_and_can_be_extended(server, key, url, expected):
    for where in url, "local":
        train_here(small_job(steps=20), run_dir=where, checkpoint_every=5)
        result = train_here(small_job(steps=30), run_dir=where, checkpoint_every=5, resume=True)
        assert (result.fingerprint, str(result.run_dir)) == (expected.fingerprint, where)
    local = (path.relative_to("local") for path in Path("local").rglob("[!.]*") if path.is_file())
    assert set(contents(server, key)) == set(map(str, local))
    loaded = load(url, small_job())
    assert column(loaded, "loss") == column(expected, "loss")
    np.testing.assert_equal(loaded.model.state_dict(), expected.model.state_dict())
    with pytest.raises(FileExistsError, match=f"{url} already holds a run"):
        train_here(small_job(steps=30), run_dir=url)
    before = contents(server, key)
    with pytest.raises(ValueError, match="This is not the job"):
        train_here(small_job(steps=40, seed=9), run_dir=url, resume=True)
    assert contents(server, key) == before


def test_the_first_releases_run_resumes_once_copied_to_a_bucket(server, key, url):
    from tests.fixtures.version_1_job import job

    shutil.copytree(Path(__file__).parents[2] / "fixtures" / "version_1", "local")
    for path in filter(Path.is_file, Path("local").rglob("*")):
        server.write(f"{key}/{path.relative_to('local')}", path.read_bytes())
    (longer := job()).steps = 6
    there, here = (train_here(longer, run_dir=each, resume=True) for each in (url, "local"))
    assert there.fingerprint == here.fingerprint
    assert column(there, "seconds")[:3] == column(here, "seconds")[:3]  # not trained again


def test_every_command_takes_urls_and_no_secret_is_stored(server, key, url):
    lines = (f"{n % 7},{n % 5},{'ab'[n % 7 > 3]}\n" for n in range(200))
    server.write(f"{key}/data.csv", ("x,z,y\n" + "".join(lines)).encode())
    data, run = f"{url}/data.csv", f"{url}/a run?endpoint_override=http://127.0.0.1:8333"
    flags = "--target", "y", "--workers", 0, "--no-compile", "--set", "epochs=1"
    assert f"{url}/a run/weights.safetensors" in tapefleet("train", data, *flags, "--run-dir", run)
    fingerprint = json.loads(tapefleet("resume", run, "--set", "epochs=2", "--json"))["fingerprint"]
    status = json.loads(tapefleet("status", run, "--json"))
    assert (status["state"], status["result"]["fingerprint"]) == ("finished", fingerprint)
    assert status["checkpoints"][-1] == status["steps"]
    reader = {"AWS_ACCESS_KEY_ID": object_store.READER}
    assert fingerprint in command(reader, "status", run).stdout
    assert "rows: 200" in tapefleet("evaluate", run, data)
    assert "bit for bit" in tapefleet("replay", run)
    tapefleet("predict", run, data, "--output", f"{url}/out.csv")
    assert server.read(f"{key}/out.csv").decode().splitlines() == (
        tapefleet("predict", run, data).splitlines()
    )
    tapefleet("export", run)
    assert Path("a run.safetensors").read_bytes() == server.read(f"{key}/a run/weights.safetensors")
    tapefleet("report", url, "--output", f"{url}/page.html")
    assert b"a run" in server.read(f"{key}/page.html")
    for output in data, f"{url}/a run/history.jsonl":
        with pytest.raises(ValueError, match="Give --output another name"):
            tapefleet("predict", run, data, "--output", output)
    with pytest.raises(FileNotFoundError, match=f"such as {url}/a run"):
        tapefleet("status", url)
    stored = b"".join(server.read(f"{key}/{name}") for name in server.names(key))
    assert object_store.KEY.encode() not in stored
    assert object_store.SECRET.encode() not in stored
    assert not list(Path().glob("s3:*"))


@pytest.mark.parametrize(("data", "workers"), [("logs", 2), ("logs/*.parquet", 0)])
def test_a_stream_gives_the_weights_of_its_local_copy(server, key, url, data, workers):
    for path in write_parts(Path("logs"), rows(100), files=3).iterdir():
        server.write(f"{key}/{path}", path.read_bytes())
    there = train_here(small_job(train=f"{url}/{data}"), workers=workers)
    assert there.fingerprint == train_here(small_job(train=data)).fingerprint


def test_the_command_line_trains_on_two_days_of_logs(server, key, url):
    for day in 1, 2:
        users = np.random.default_rng(day).integers(1 << 40, (1 << 40) + 50, 2000)
        columns = {"user_id": users, "click": users % 2}
        for path in write_parts(Path(f"day{day}"), columns, files=2).iterdir():
            server.write(f"{key}/{path}", path.read_bytes())
    flags = "--workers", 0, "--no-compile", "--json", "--set", "epochs=1"
    found = []
    for at in url, ".":
        tapefleet("train", f"{at}/day1", "--target", "click", *flags, "--run-dir", f"{at}/first")
        runs = "--warm-start", f"{at}/first", "--run-dir", f"{at}/second"
        result = json.loads(tapefleet("train", f"{at}/day2", *flags, *runs))
        found.append((result["fingerprint"], tapefleet("predict", f"{at}/second", f"{at}/day1")))
    assert found[0] == found[1]


def test_a_warm_start_outlives_the_run_that_it_started_from(server, key, url):
    def tomorrow(earlier, steps):
        job = small_job(warm_start=earlier, train=rows(100, seed=5), steps=steps)
        job.model[0].freeze()
        return job

    today, there = (train_here(small_job(steps=3), run_dir=at) for at in ("today", f"{url}/today"))
    train_here(tomorrow(there.run_dir, 2), run_dir=f"{url}/tomorrow")
    server.client.delete_dir(f"{key}/today")
    result = train_here(tomorrow(there.run_dir, 4), run_dir=f"{url}/tomorrow", resume=True)
    assert result.fingerprint == train_here(tomorrow(today.run_dir, 4)).fingerprint


def test_a_sweep_skips_what_the_store_has(server, key, url):
    grid = {"batch_size": [48, -1]}
    first = sweep(small_job(steps=30), grid, run_dir=url, workers=0, progress=False)
    assert [row["status"] for row in first] == ["finished", "failed"]
    assert sweep(small_job(steps=30), grid, run_dir=url, workers=0, progress=False) == first
    names = {Path(name).name for name in server.names(key)}
    assert {"results.csv", "report.html", "sweep.json", "error.txt"} <= names


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_outlives_its_driver_and_its_disk(url, expected, workers):
    with held_driver(url, workers) as (driver, _):
        wait_until(lambda: tapefleet("status", url).startswith("running"))
        with pytest.raises(RuntimeError, match="in use by another run"):
            train_here(small_job(steps=30), run_dir=url, resume=True)
        driver.kill()
    heard = []
    result = train_here(small_job(steps=30), run_dir=url, resume=True, on_step=heard.append)
    assert (heard[0]["step"], result.fingerprint) == (11, expected.fingerprint)
    assert column(load(url), "loss") == column(expected, "loss")


def test_a_driver_that_wakes_after_a_takeover_changes_nothing(server, key, url):
    with held_driver(url) as (driver, disk):
        driver.send_signal(signal.SIGSTOP)
        wait_until(lambda: RunDirectory(url).current_status()["state"] == "killed")
        train_here(small_job(steps=17), run_dir=url, resume=True)
        before = contents(server, key)
        (disk / "hold").unlink()
        driver.send_signal(signal.SIGCONT)
        assert "Another driver has taken over" in driver.stderr.read()
        assert driver.wait() == 1
    after = contents(server, key)
    del before["status.json"], after["status.json"]  # it may have been frozen while sending that
    assert after == before


def test_of_two_drivers_that_start_at_once_only_one_gets_the_lock(url, monkeypatch):
    first, second = run_lock.RunLock(urls.Url(url)), run_lock.RunLock(urls.Url(url))
    write = second._write
    monkeypatch.setattr(second, "_write", lambda *a, **k: (first.acquire(), write(*a, **k)))
    with pytest.raises(RuntimeError, match="in use"):
        second.acquire()
    first.renew()


def test_training_goes_on_while_the_store_is_out_of_reach(url, expected, caplog):
    def cut(row):
        if row["step"] == 3:
            object_store.set_network("down")
        if row["step"] == 29:  # five checkpoints later
            wait_until(lambda: "The run goes on" in caplog.text)
            object_store.set_network("up")

    train_here(small_job(steps=30), run_dir=url, checkpoint_every=5, on_step=cut)
    assert "is back" in caplog.text
    assert load(url).fingerprint == expected.fingerprint
    assert RunDirectory(url).checkpoints.verified(30).step == 30


def test_a_store_that_stays_down_costs_no_step(url, expected, caplog, monkeypatch):
    def cut(row):
        if row["step"] == 3:
            monkeypatch.setattr(urls, "PATIENCE_SECONDS", 2)
            object_store.set_network("down")

    with pytest.raises(TimeoutError, match=f"The store of {url}.* does not respond"):
        train_here(small_job(steps=30), run_dir=url, on_step=cut)
    kept = caplog.text.partition("They are in ")[2].partition(",")[0]
    assert load(kept).fingerprint == expected.fingerprint


def test_the_store_holds_a_run_that_resumes_after_every_change(server, key, url, monkeypatch):
    """Whenever the driver dies, the store is in one of these states."""
    states = []

    def recording(method):
        def change(self, *arguments, **keywords):
            method(self, *arguments, **keywords)
            if self.name != "status.json" and ".lock" not in self:
                states.append({n: c for n, c in contents(server, key).items() if "status" not in n})

        return change

    with monkeypatch.context() as patch:
        patch.setattr(transfers, "_THREADS", 1)
        patch.setattr(RunDirectory, "publish", lambda run: run._mirror.flush())
        for name in "upload", "unlink", "rmtree":
            patch.setattr(urls.Url, name, recording(getattr(urls.Url, name)))
        train_here(small_job(steps=5), run_dir=url, checkpoint_every=1)
    newest = []
    for number, state in enumerate(states):
        for name, content in state.items():
            server.write(f"{key}-{number}/{name}", content)
        run = RunDirectory(f"{url}-{number}")
        steps = [run.checkpoints.verified(step).step for step in run.checkpoints.steps()]
        newest.append(max(steps, default=0))
        assert len(read_history(run, None)) >= newest[-1]
        assert "result" not in run.settings() or load(run.path).steps == 5
    assert newest == sorted(newest)
    assert set(newest) == set(range(6))
    half_done = max(n for n, step in enumerate(newest) if step == 2)  # parts, but no manifest
    result = train_here(small_job(steps=5), run_dir=f"{url}-{half_done}", resume=True)
    assert result.fingerprint == load(url).fingerprint
    assert not any("step-000000003" in name for name in server.names(f"{key}-{half_done}"))


def test_a_damaged_checkpoint_is_set_aside(server, key, url, expected, caplog):
    train_here(small_job(steps=20), run_dir=url, checkpoint_every=5)
    server.write(f"{key}/checkpoints/step-000000020/part-00000.safetensors", b"altered")
    result = train_here(small_job(steps=30), run_dir=url, resume=True)
    assert result.fingerprint == expected.fingerprint
    assert "going back to the checkpoint of step 15" in caplog.text
    assert "checkpoints/step-000000020.damaged/manifest.msgpack" in server.names(key)


def test_an_interrupted_download_deletes_nothing(server, key, url, monkeypatch):
    train_here(small_job(steps=20), run_dir=url, checkpoint_every=5)
    before, download = contents(server, key), urls.Url.download

    def interrupted(self, target):
        if "step-000000020" in self:
            raise KeyboardInterrupt
        download(self, target)

    monkeypatch.setattr(urls.Url, "download", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train_here(small_job(steps=30), run_dir=url, resume=True)
    assert contents(server, key) == before


def test_a_long_history_is_not_sent_whole_each_time(server, key, url, monkeypatch):
    monkeypatch.setattr(transfers, "_TAIL_BYTES", 100)
    with (run := RunDirectory(url)).locked():
        a, b, c = b"a" * 200, b"b" * 50, b"c" * 60
        for history, head in (a, a), (a + b, a), (a + b + c, a + b + c), (a + c + c, a + c + c):
            run.history_path.write_bytes(history)
            run._mirror.flush()
            assert server.read(f"{key}/history.jsonl") == head
            assert len(contents(server, key)) == 1 + (head != history)
            assert (reader := RunDirectory(url)).history_path.read_bytes() == history, reader.path


def test_an_upload_is_whole_or_absent(url):
    def refuse():
        raise run_lock.FencedError

    file, content = urls.Url(url) / "big.gz", os.urandom(40 << 20)
    file.upload(io.BytesIO(content))
    with pytest.raises(run_lock.FencedError):
        file.upload(io.BytesIO(b"half"), check=refuse)
    assert file.read_bytes() == content


@pytest.mark.parametrize(
    ("changes", "bucket", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "bucket", "Access to s3://bucket/x is denied"),
        ({"AWS_ACCESS_KEY_ID": object_store.READER}, "bucket", "is denied"),
        ({}, "absent", "bucket exists"),
    ],
)
def test_a_refusal_names_its_cause(changes, bucket, message):
    done = command(changes, "train", "digits", "--workers", "0", "--run-dir", f"s3://{bucket}/x")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert "secret" not in done.stderr
