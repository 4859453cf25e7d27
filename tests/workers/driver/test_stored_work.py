"""No command replaces trained weights with lesser ones, whatever became of a run's files."""

import itertools
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from parameter_server import Async, LocalSGD, optim
from parameter_server.storage import checkpoints
from tapes import Weight, nn
from tests.workers.driver.test_resume import snapshot
from tests.workers.driver.test_validation import walk
from tests.workers.jobs import column, small_job, train_here
from workers import Best, Job, load, simulate, sweep
from workers.backends.in_process import InProcessBackend
from workers.cli import app
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.runs import RunDirectory, directory, history

SCORES = [5, 4, 2, 3, 4, 5, 6, 7, 8]


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    for module in checkpoints, directory, history:
        monkeypatch.setattr(module, "sync", lambda path: None)


def tapefleet(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def alter(path):
    data = path.read_bytes()
    path.write_bytes(data[:-8] + bytes(byte ^ 1 for byte in data[-8:]))


def zero(path):
    data, middle = path.read_bytes(), path.stat().st_size // 3
    path.write_bytes(data[:middle] + bytes(8) + data[middle + 8 :])


def folders(run):
    return sorted(run.glob("checkpoints/step-*"))


def part(folder):
    return folder / "part-00000.safetensors"


CHECKPOINT_DAMAGE = {
    "none": lambda run: None,
    "all gone": lambda run: remove(run / "checkpoints"),
    "all altered": lambda run: [alter(part(each)) for each in folders(run)],
    "last gone": lambda run: remove(folders(run)[-1]),
    "only the first left": lambda run: [remove(each) for each in folders(run)[1:]],
    "best cut": lambda run: halve(part(run / "checkpoints/step-000000003")),
    "only the last left": lambda run: [remove(each) for each in folders(run)[:-1]],
}
OTHER_DAMAGE = [
    [],
    [(remove, "history.jsonl"), (halve, "status.json")],
    [(remove, "weights.safetensors"), (zero, "history.jsonl")],
    [(alter, "weights.safetensors"), (remove, "status.json")],
    [(remove, "run.json")],
    [(halve, "run.json")],
]
# Each run's `best`, and the lengths that it was trained to in turn.
RUNS = {
    "finished": (None, [5]),
    "best": (Best("score"), [5]),
    "stopped": (Best("score"), [7]),
    "stopped early": (Best("score", patience=2), [7]),
    "extended": (Best("score"), [2, 5]),
}


@pytest.mark.parametrize("kind", RUNS)
@pytest.mark.parametrize("more", [0, 2])
def test_every_mix_of_damage_gives_the_unbroken_run_or_changes_nothing(tmp_path, kind, more):
    best, lengths = RUNS[kind]
    whole, run = tmp_path / "whole", tmp_path / "run"
    stop = (lambda row: row["step"] < 4) if kind == "stopped" else None
    for steps in lengths:
        job = walk(SCORES[:steps], best)
        before = train_here(job, run_dir=whole, resume=True, checkpoint_every=1, on_step=stop)
    job = walk(SCORES[: steps + more], best)
    unbroken = train_here(job)
    for harm, others in itertools.product(CHECKPOINT_DAMAGE, OTHER_DAMAGE):
        remove(run)
        shutil.copytree(whole, run)
        CHECKPOINT_DAMAGE[harm](run)
        for damage, name in others:
            damage(run / name)
        files, hit = snapshot(run), {name for _, name in others}
        try:
            result = train_here(job, run_dir=run, resume=True)
        except (ValueError, FileNotFoundError):
            assert snapshot(run) == files, (harm, hit)
            needs_one = unbroken.steps > before.steps or "weights.safetensors" in hit
            assert "run.json" in hit or (harm.startswith("all") and needs_one), (harm, hit)
            continue
        if best and "weights.safetensors" in hit and result.fingerprint != unbroken.fingerprint:
            assert harm in ("best cut", "only the last left")  # no file had the best weights
        else:
            assert result.summary() | {"run_dir": 0} == unbroken.summary() | {"run_dir": 0}, harm
            assert result.weights["place"] == unbroken.weights["place"]
        if (alter, "weights.safetensors") in others:
            assert files[run / "weights.safetensors"] in snapshot(run).values()


@pytest.mark.parametrize("key", ["job", "steps", "fingerprint", "weights_step"])
def test_a_run_json_that_lacks_a_key_is_called_damaged(tmp_path, key):
    train_here(small_job(steps=1), run_dir=tmp_path)
    path = tmp_path / "run.json"
    path.write_text(path.read_text().replace(f'"{key}"', '"other"'))
    with pytest.raises(ValueError, match=f"run.json is damaged: it lacks '{key}'"):
        train_here(small_job(steps=2), run_dir=tmp_path, resume=True)


def test_neither_a_stop_nor_a_shorter_job_replaces_a_later_result(tmp_path):
    first = train_here(small_job(steps=9), run_dir=tmp_path, checkpoint_every=2)
    for folder in folders(tmp_path)[1:]:
        remove(folder)
    where = {"run_dir": tmp_path, "resume": True}
    with pytest.raises(ValueError, match="has reached step 9"):
        train_here(small_job(steps=7), **where)
    assert train_here(small_job(), on_step=lambda row: False, **where).steps == 9
    assert load(tmp_path).fingerprint == first.fingerprint
    assert train_here(small_job(), **where).fingerprint == train_here(small_job()).fingerprint


def test_steps_trained_again_do_not_displace_a_better_best(tmp_path):
    train_here(walk([5, 4, 1], Best("score")), run_dir=tmp_path)
    remove(folders(tmp_path)[-1])
    result = train_here(walk([5, 4, 3, 2], Best("score")), run_dir=tmp_path, resume=True)
    assert (result.weights["place"], result.metrics["score"], result.steps) == (3, 1, 4)


def test_a_run_shorter_than_a_round_can_be_made_longer(tmp_path):
    train_here(small_job(steps=3, mode=LocalSGD(4)), run_dir=tmp_path)
    job = small_job(steps=8, mode=LocalSGD(4))
    assert train_here(job, run_dir=tmp_path, resume=True).fingerprint == train_here(job).fingerprint


def test_load_tells_of_altered_weights(tmp_path, caplog):
    train_here(small_job(steps=1), run_dir=tmp_path)
    alter(tmp_path / "weights.safetensors")
    load(tmp_path)
    assert "weights.safetensors was altered" in caplog.text


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket"), "file:///run"])
def test_a_url_is_refused_everywhere(tmp_path, monkeypatch, url):
    run = train_here(job := small_job(steps=1))
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: train_here(job, run_dir=url, resume=True),
        lambda: simulate(job, workers=1, run_dir=url),
        lambda: sweep(job, {"seed": [0]}, run_dir=url, workers=0),
        lambda: load(url),
        lambda: tapefleet("train", "digits", "--workers", 0, "--run-dir", url),
        lambda: tapefleet("sweep", "digits", "--workers", 0, "--set", "seed=0", "--run-dir", url),
        *(lambda name=name: tapefleet(name, url) for name in ("resume", "status", "report")),
        lambda: tapefleet("report", run.run_dir, "--output", f"{url}/page.html"),
        lambda: tapefleet("report", run.run_dir, "--tensorboard", url),
        lambda: tapefleet("export", run.run_dir, "--output", f"{url}/weights.npz"),
    ):
        with pytest.raises(ValueError, match=r"://.* is a URL"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", [zero, halve, remove])
@pytest.mark.parametrize("block", [100, 1 << 20])
def test_a_damaged_history_costs_a_warning(tmp_path, caplog, monkeypatch, damage, block):
    monkeypatch.setattr(history, "_BLOCK_BYTES", block)
    train_here(small_job(steps=8), run_dir=tmp_path)
    tapefleet("status", tmp_path)
    assert not caplog.text
    damage(tmp_path / "history.jsonl")
    for command in (
        lambda: load(tmp_path),
        lambda: tapefleet("status", tmp_path),
        lambda: train_here(small_job(), run_dir=tmp_path, resume=True),
    ):
        caplog.clear()
        result = command()
        assert "history.jsonl is damaged" in caplog.text
    unbroken = train_here(small_job())
    assert result.fingerprint == unbroken.fingerprint
    assert column(result, "step")[-4:] == [9, 10, 11, 12]
    assert all(row["loss"] == unbroken.history[row["step"] - 1]["loss"] for row in result.history)


def test_status_and_a_report_do_without_lost_files(tmp_path, caplog):
    for name, damage in ("a", zero), ("b", remove):
        train_here(small_job(steps=8, mode=Async()), run_dir=tmp_path / name)
        damage(tmp_path / name / "history.jsonl")
        remove(tmp_path / name / "status.json")
    assert "finished: step 8 of 8" in tapefleet("status", tmp_path / "a")
    caplog.clear()
    tapefleet("report", tmp_path, "--output", tmp_path / "page.html")
    assert caplog.text.count("is damaged") == 2
    assert (tmp_path / "page.html").read_text("utf-8").count("<td>finished</td><td>8</td>") == 2


@pytest.mark.parametrize("error", [KeyError("oops"), KeyboardInterrupt(), SystemExit(0)])
def test_when_on_step_raises_the_run_saves_and_then_raises(tmp_path, error):
    def fail(row):
        if row["step"] >= 4:
            raise error

    with pytest.raises(type(error)) as raised:
        train_here(small_job(), run_dir=tmp_path, on_step=fail)
    assert raised.value is error
    saved, heard = load(tmp_path), []
    assert saved.fingerprint == train_here(small_job(steps=saved.steps)).fingerprint
    result = train_here(small_job(), run_dir=tmp_path, resume=True, on_step=heard.append)
    assert heard[0]["step"] == saved.steps + 1 > 4
    assert result.fingerprint == train_here(small_job()).fingerprint


def test_a_backend_that_fails_as_it_closes_costs_no_weights(tmp_path):
    @contextmanager
    def dying(plan):
        yield InProcessBackend(plan, np)
        raise ConnectionError("Ray has died")

    with pytest.raises(ConnectionError, match=r"Ray has died\. Go on with train\(job, run_dir"):
        run_job(small_job(steps=2), Launcher(0, None, dying), Controls(), tmp_path)
    assert load(tmp_path).fingerprint == train_here(small_job(steps=2)).fingerprint
    assert RunDirectory(tmp_path).status()["state"] == "finished"


class Broken:
    def __init__(self, is_terminal):
        self.isatty = lambda: is_terminal

    def write(self, *_):
        raise BrokenPipeError

    flush = write


@pytest.mark.parametrize("kind", ["none", "closed", "broken", "terminal"])
def test_no_stream_ends_a_run(tmp_path, monkeypatch, kind):
    with (tmp_path / "file").open("w") as closed:
        streams = {
            "none": None,
            "closed": closed,
            "broken": Broken(False),
            "terminal": Broken(True),
        }
    expected = train_here(small_job(steps=3)).fingerprint
    with monkeypatch.context() as patch:
        for name in "stdout", "stderr":
            patch.setattr(sys, name, streams[kind])
        result = train_here(small_job(steps=3), progress=True, on_step=print)
        assert sys.stdout is sys.stderr is streams[kind]
    assert result.fingerprint == expected


@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", ">&- 2>&-"])
def test_the_command_needs_no_streams(tmp_path, redirection):
    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    command = f'"$0" -m workers train digits --workers 0 --set steps=2 --run-dir "$1" {redirection}'
    subprocess.run(["sh", "-c", command, sys.executable, tmp_path / "run"], check=True)
    assert column(load(tmp_path / "run"), "step") == [1, 2]


def test_a_rollback_parses_only_the_steps_that_it_drops(tmp_path, monkeypatch):
    row, run = train_here(small_job(steps=1)).history[0], RunDirectory(tmp_path)
    history.append_history(run, (row | {"step": step} for step in range(1, 10_001)))
    parsed, parse = [], history._parse
    monkeypatch.setattr(history, "_parse", lambda line: parsed.append(line) or parse(line))
    history.check_history(run, 9_990)
    history.truncate_history(run, 9_990)
    assert len(parsed) == 11
    assert json.loads(run.history_path.read_text().splitlines()[-1])["step"] == 9_990


def test_a_results_history_is_parsed_late_and_stays_its_own(tmp_path):
    first = train_here(small_job(steps=6, mode=LocalSGD(4)), run_dir=tmp_path)
    expected = load(tmp_path).history
    train_here(small_job(mode=LocalSGD(4)), run_dir=tmp_path, resume=True)
    assert "history" not in vars(first)
    assert first.history == expected != load(tmp_path).history[:6]


class Many(nn.Module):
    def __init__(self, count):
        self.parts = [Weight(np.ones(2, np.float32)) for _ in range(count)]


def test_saving_and_resuming_many_weights_takes_calls_in_proportion(tmp_path, monkeypatch):
    def calls(count):
        job = Job(
            model=Many(count),
            loss=lambda model, batch: model.parts[0].sum(),
            optimizer=optim.Adam(),
            train={"x": np.zeros(1)},
            batch_size=1,
            steps=1,
        )
        events = itertools.count()
        sys.setprofile(lambda *_: next(events))
        try:
            for job.steps in 1, 2:
                train_here(job, run_dir=tmp_path / str(count), resume=True)
        finally:
            sys.setprofile(None)
        return next(events)

    headers, loads = [], json.loads
    calls(1)
    monkeypatch.setattr(json, "loads", lambda text: headers.append(text) or loads(text))
    assert calls(160) < 4 * calls(40)
    assert sum("weights/parts.0@0" in str(text) for text in headers) == 2 * 3
