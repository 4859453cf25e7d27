"""`tapefleet train`, `resume` and `status`, in this process unless a signal is involved."""

import json
import shutil
import signal
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from parameter_server import optim
from tests.workers.jobs import column, simulate_crashes, small_job, train_here
from workers import cli, load, simulate
from workers.cli.options import PlacementFlags

ROOT = Path(__file__).parents[3]
JOB = """
from parameter_server import optim
from tests.workers.jobs import loss, small_job

def fragile(model, batch):
    return loss(model, batch) * (1 // (len(batch["x"]) - 1))

def job(lr=0.01, broken=False):
    print("building the job")
    return small_job(optimizer=optim.Adam(lr), loss=fragile if broken else loss)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    Path("job.py").write_text(JOB)


@pytest.fixture
def tapefleet(monkeypatch, capsys):
    """Runs a command that must succeed, for its output; or one that must fail, for its message."""

    def run(line, fails=False):
        monkeypatch.setattr(sys, "argv", ["tapefleet", *line.split()])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        printed = capsys.readouterr()
        assert bool(ending.value.code) == fails, ending.value.code
        return ending.value.code if fails else printed

    return run


def test_digits_trains_into_a_new_directory_each_time(tapefleet):
    printed = tapefleet("train digits --workers 0")
    result = load("runs/digits-1")
    assert result.metrics["accuracy"] >= 0.95
    assert result.fingerprint in printed.out
    assert "runs/digits-1" in printed.err
    assert "runs/digits-2" in tapefleet("train digits --workers 0 --set steps=1").err


def test_settings_reach_the_function_or_the_job_and_later_commands(tapefleet):
    printed = tapefleet("train job.py --workers 0 --json --set lr=0.1 --set seed=3 --set steps=4")
    expected = small_job(optimizer=optim.Adam(0.1), seed=3, steps=4)
    answer, result = json.loads(printed.out), train_here(expected)
    assert (answer["fingerprint"], answer["metrics"]) == (result.fingerprint, result.metrics)
    assert "building the job" in printed.err

    answer = json.loads(tapefleet("resume runs/job-1 --set epochs=3 --servers 2 --json").out)
    expected.steps = 9
    assert answer["fingerprint"] == train_here(expected).fingerprint
    assert load("runs/job-1").model(expected.train["x"]).shape == (100, 3)
    assert "optimizer was" in tapefleet("resume runs/job-1 --set lr=0.2", fails=True)

    Path("job.py").rename("moved.py")
    assert "--job FILE" in tapefleet("resume runs/job-1", fails=True)
    assert answer["fingerprint"] in tapefleet("resume runs/job-1 --job moved.py").out
    assert "finished: step 9 of 9" in tapefleet("status runs/job-1").out


def test_compile_and_threads_are_kept_for_a_resume(tapefleet):
    def recorded(name):
        placement = json.loads(Path("runs", name, "run.json").read_text())["placement"]
        return placement["compile"], placement["threads"]

    tapefleet("train digits --workers 0 --set steps=1")
    assert recorded("digits-1") == (True, None)
    tapefleet("resume runs/digits-1 --set steps=2 --no-compile --threads 2")
    tapefleet("resume runs/digits-1 --set steps=3")
    assert recorded("digits-1") == (False, 2)
    tapefleet("train job.py --workers 0 --set steps=1")
    assert recorded("job-1") == (False, None)


def test_placement_flags_become_trains_arguments():
    where = PlacementFlags(workers="2:4", worker_resources="CPU=2, GPU=0.5", address="local")
    expected = {"workers": (2, 4), "worker_resources": {"CPU": 2, "GPU": 0.5}, "address": None}
    assert where.arguments() == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nothing.py", "There is no job file nothing.py"),
        ("train digit", "Name a JOB.py, a data file, or digits"),
        ("train empty.py", "must define a function job()"),
        ("train job.py --set lr", "--set takes name=value"),
        ("train job.py --set epoch=1", "Did you mean 'epochs'?"),
        ("train job.py --set lr=open('made','w')", "--set cannot call open"),
        ("train job.py --set mode=Async(", "check its brackets"),
        ("train job.py --set batch_size=big", "batch_size must be a whole number"),
        ("train job.py --seed 1", "--set seed=VALUE"),
        ("train job.py --workers many", "a number or LEAST:MOST"),
        ("train job.py --worker-resources CPU", "as in CPU=2"),
        ("train job.py --checkpoint-every 0", "checkpoint_every must be at least 1"),
        ("train job.py --resume", "needs the --run-dir"),
        ("resume .", "has no run.json"),
        ("status nowhere", "has no run.json"),
    ],
)
def test_a_mistake_gets_a_few_lines_and_leaves_nothing(tapefleet, line, message):
    Path("empty.py").touch()
    said = tapefleet(line, fails=True)
    assert said.startswith("error: ")
    assert message in said
    assert len(said.splitlines()) <= 3
    assert {path.name for path in Path().iterdir()} <= {"job.py", "empty.py", "__pycache__"}


def test_the_users_exception_shows_the_users_lines(tapefleet):
    said = tapefleet("train job.py --workers 0 --set broken=true", fails=True)
    for words in 'job.py", line 6, in fragile', "ZeroDivisionError", "step 3, slot 0":
        assert words in said
    assert "supervisor.py" not in said
    assert "failed: step" in tapefleet("status runs/job-1").out


def test_status_advises_a_way_to_resume_that_works(tapefleet):
    train_here(small_job(), run_dir="python", on_step=lambda row: False)
    simulate(small_job(), workers=1, run_dir="virtual", on_step=lambda row: False)
    tapefleet("train job.py --workers 0 --run-dir file --set broken=true", fails=True)
    for name, advice in [
        ("python", "train(job, run_dir='python', resume=True)."),
        ("virtual", "simulate(job, run_dir='virtual', resume=True, ...)."),
        ("file", "tapefleet resume file"),
    ]:
        assert tapefleet(f"status {name}").out.rstrip().endswith(advice)


def test_status_lists_every_recovery_with_its_cost(tapefleet):
    result = simulate_crashes(small_job(), workers=3)
    recoveries = json.loads(tapefleet(f"status {result.run_dir} --json").out)["recoveries"]
    assert {each["cause"].partition("-")[0] for each in recoveries} == {"server", "worker"}
    lines = tapefleet(f"status {result.run_dir}").out.splitlines()[-len(recoveries) :]
    for each, line in zip(recoveries, lines, strict=True):
        assert f"{each['cause']} at step {each['step']}: {each['steps_lost']} steps lost" in line
        assert each["seconds"] is None or "next step after" in line
    assert any("regained after" in line for line in lines)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_signal_stops_a_run_that_can_then_be_resumed(tapefleet, number):
    line = "train job.py --workers 0 --run-dir run --set steps=1000000 --set validate_every=5"
    history = Path("run/history.jsonl")
    with subprocess.Popen(
        [sys.executable, "-m", "workers", *line.split()],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            while process.poll() is None and not (history.exists() and history.stat().st_size):
                time.sleep(0.02)
            assert f"pid {process.pid}" in tapefleet("status run").out
            assert "in use" in tapefleet("resume run", fails=True)
            process.send_signal(number)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    status = json.loads(tapefleet("status run --json").out)
    if number == signal.SIGKILL:
        assert (status["state"], status["workers"]) == ("killed", [])
    else:
        assert process.returncode == 128 + number
        assert "tapefleet resume run" in said
        assert "Traceback" not in said
        assert (status["state"], status["checkpoints"]) == ("stopped", [status["step"]])
    steps = status["step"] + 3
    tapefleet(f"resume run --set steps={steps}")
    expected = train_here(small_job(steps=steps, validate_every=steps))
    assert load("run").fingerprint == expected.fingerprint
    assert column(load("run"), "loss") == column(expected, "loss")


def test_help_loads_nothing_heavy():
    line = [sys.executable, "-X", "importtime", "-m", "workers", "train", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    loaded = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "ray", "numba"}


@pytest.mark.parametrize("data", ["day2", "day2/a.parquet"])
def test_a_requeued_command_does_not_need_its_warm_start(tapefleet, data):
    for day in 1, 2:
        users = np.random.default_rng(day).integers(20 * day, size=300)
        Path(f"day{day}").mkdir()
        columns = {"user_id": users, "price": users * 0.37 + day, "click": users % 2}
        pd.DataFrame(columns).to_parquet(f"day{day}/a.parquet")
    flags = "--workers 0 --no-compile --json"
    tapefleet(f"train {data.replace('2', '1')} {flags} --target click --run-dir a --set steps=2")
    line = f"train {data} {flags} --warm-start a --resume --run-dir"
    unbroken = tapefleet(f"{line} unbroken --set steps=4").out
    tapefleet(f"{line} b")
    recipe = json.loads(Path("b/run.json").read_text())["source"]["recipe"]
    shutil.rmtree("a")
    resumed = tapefleet(f"{line} b --set steps=4").out
    assert json.loads(resumed)["fingerprint"] == json.loads(unbroken)["fingerprint"]
    assert json.loads(Path("b/run.json").read_text())["source"]["recipe"] == recipe
    assert "not the job" in tapefleet(f"{line} b --seed 5", fails=True)
