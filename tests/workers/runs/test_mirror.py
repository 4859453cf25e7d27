"""Runs at a URL, with a local folder in place of the store. on_s3.py has a real one."""

import json
import tempfile
import threading
from pathlib import Path

import pytest
from pyarrow.fs import LocalFileSystem

from tests.workers.driver.test_increments import bases, job_with
from tests.workers.jobs import small_job, train_here
from workers import load
from workers.driver import increments
from workers.runs import mirror, run_lock, transfers
from workers.system import urls

URL = urls.Url("s3://bucket/run")


class FolderStore:
    """Records its requests, and fails those that `fails` picks."""

    def __init__(self, root):
        self.root, self.requests, self.fails = root, [], lambda method, path: False

    def __getattr__(self, method):
        def request(path, **options):
            self.requests.append((method, str(path)))
            if self.fails(method, str(path)):
                raise OSError("AWS Error NETWORK_CONNECTION")
            if method == "open_output_stream":
                Path(path).parent.mkdir(parents=True, exist_ok=True)
            return getattr(LocalFileSystem(), method)(path, **options)

        return request


@pytest.fixture
def store(tmp_path, monkeypatch):
    store = FolderStore(tmp_path / "bucket")
    monkeypatch.setattr(urls, "_connect", lambda bucket: (store, str(store.root)))
    monkeypatch.setattr(urls, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(mirror, "_RETRY_SECONDS", 0.02)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return store


def add_checkpoint(folder, step):
    (path := folder / f"checkpoints/step-{step:09d}").mkdir(parents=True)
    for name in "part-00000.safetensors", "manifest.msgpack":
        (path / name).touch()
    return path


@pytest.mark.timeout(30)
@pytest.mark.parametrize("failing", ["part-", "delete_dir"])
def test_a_store_that_takes_only_some_requests_is_given_up(store, monkeypatch, failing):
    monkeypatch.setattr(transfers, "_TAIL_BYTES", 100)
    monkeypatch.setattr(run_lock, "RENEW_SECONDS", 0.02)
    copy, ended = mirror.Mirror(URL), threading.Event()

    def write_status():
        while not ended.wait(0.02):
            (copy.folder / "status.json").write_text("{}")

    (thread := threading.Thread(target=write_status)).start()
    try:
        with pytest.raises(TimeoutError), copy.uploading():
            (copy.folder / "history.jsonl").write_bytes(b"a" * 200)
            first = add_checkpoint(copy.folder, 1)
            copy.flush()
            store.fails = lambda method, path: failing in method + path
            first.rename(first.with_name("step-000000002"))
            (copy.folder / "history.jsonl").write_bytes(b"a" * 250)
    finally:
        ended.set()
        thread.join()
    assert sum(path.endswith(".from-200") for _, path in store.requests) == 1


def forget_result(stored):
    settings = json.loads((stored / "run.json").read_text())
    del settings["result"]  # as if the driver had been killed
    (stored / "run.json").write_text(json.dumps(settings))
    for name in "weights.safetensors", ".lock":
        (stored / name).unlink(missing_ok=True)


def test_a_resumed_run_writes_its_weights_although_the_store_is_down(store, caplog):
    job, stored = small_job(steps=8), store.root / "run"
    train_here(job, run_dir=stored, on_step=lambda row: row["step"] == 4)
    forget_result(stored)

    def cut(row):
        store.fails = lambda method, path: True

    with pytest.raises(TimeoutError):
        train_here(job, run_dir=URL, resume=True, on_step=cut)
    kept = caplog.text.partition("They are in ")[2].partition(",")[0]
    assert load(kept).fingerprint == train_here(job).fingerprint


def test_a_warm_start_fetches_one_chain_and_drops_it(store, tmp_path, monkeypatch):
    monkeypatch.setattr(increments, "MOST_INCREMENTS", 2)
    train_here(job_with("fixed", 5), run_dir=(stored := store.root / "run"), checkpoint_every=1)
    (stored / ".lock").unlink(missing_ok=True)
    assert bases(stored) == {1: None, 2: 1, 3: 2, 4: None, 5: 4}
    held = []

    def look(row):
        held.append(sorted(path.name for path in tmp_path.glob("tapefleet-*/*/step-*")))

    job = job_with("fixed", 3, warm_start=URL)
    result = train_here(job, run_dir=tmp_path / "new", checkpoint_every=1, on_step=look)
    assert (held[0], held[-1]) == (["step-000000004", "step-000000005"], [])
    assert result.fingerprint == train_here(job_with("fixed", 3, warm_start=stored)).fingerprint


def test_a_warm_start_fetches_the_frozen_weights_of_a_killed_run(store, tmp_path):
    first = train_here(small_job(steps=2), run_dir=tmp_path / "first")
    job = small_job(steps=2, warm_start=first.run_dir)
    job.model[0].freeze()
    train_here(job, run_dir=(stored := store.root / "run"))
    forget_result(stored)
    job.warm_start = URL
    assert (train_here(job).weights["0.weight"] == first.weights["0.weight"]).all()
