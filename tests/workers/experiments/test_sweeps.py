import csv
import json
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from parameter_server import Async, Sync, optim
from tests.workers.experiments.commands import tapefleet, write_job
from tests.workers.jobs import small_job
from workers import digits, load, simulate, sweep, train
from workers.experiments import sweeps
from workers.runs import RunDirectory

HERE = {"workers": 0, "progress": False}


@pytest.fixture(autouse=True)
def reports(monkeypatch):
    """Figures are slow to draw, and have their own tests."""
    asked = []
    monkeypatch.setattr(sweeps, "write_report", lambda *arguments: asked.append(arguments))
    return asked


def job(lr=0.1):
    return small_job(optimizer=optim.SGD(lr), steps=4, micro_batches=None)


def table(folder):
    with Path(folder, "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_combination_is_the_run_that_train_gives(tmp_path, reports):
    rows = sweep(job, {"lr": [0.1, 0.01], "seed": range(2)}, run_dir=tmp_path, **HERE)
    assert [(row["lr"], row["seed"]) for row in rows] == [(0.1, 0), (0.1, 1), (0.01, 0), (0.01, 1)]
    for row, line in zip(rows, table(tmp_path), strict=True):
        alone = train(replace(job(row["lr"]), seed=row["seed"]), **HERE)
        assert line["fingerprint"] == row["fingerprint"] == alone.fingerprint
        assert float(line["accuracy"]) == row["accuracy"] == alone.metrics["accuracy"]
        assert load(row["run_dir"]).fingerprint == alone.fingerprint
    assert reports == [([Path(row["run_dir"]) for row in rows], tmp_path / "report.html")]


def test_a_rerun_skips_what_is_finished_and_retries_what_failed(tmp_path):
    made, broken = [], {0.2}

    def fragile(lr):
        made.append(lr)
        if lr in broken:
            raise KeyError("no such rate")
        return job(lr)

    first = sweep(fragile, {"lr": [0.1, 0.2, 0.3]}, run_dir=tmp_path, **HERE)
    assert [row["status"] for row in table(tmp_path)] == ["finished", "failed", "finished"]
    assert first[1]["error"] == "KeyError: 'no such rate'"
    assert "in fragile" in Path(first[1]["run_dir"], "error.txt").read_text()

    made.clear()
    broken.clear()
    second = sweep(fragile, {"lr": [0.4, 0.1, 0.2, 0.3]}, run_dir=tmp_path, **HERE)
    assert made == [0.4, 0.2]
    assert second[1] == first[0]
    assert {row["status"] for row in table(tmp_path)} == {"finished"}
    assert not list(tmp_path.glob("*/error.txt"))


def test_an_interrupted_trial_goes_on_from_where_it_was(tmp_path):
    long, seen = replace(job(), steps=40), []

    def interrupt(row):
        if row["step"] == 3:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        sweep(long, {"seed": [0, 1]}, run_dir=tmp_path, on_step=interrupt, **HERE)
    assert [row["status"] for row in table(tmp_path)] == ["pending", "pending"]
    rows = sweep(long, {"seed": [0, 1]}, run_dir=tmp_path, on_step=seen.append, **HERE)
    assert seen[0]["step"] > 3
    assert rows[0]["fingerprint"] == train(long, **HERE).fingerprint


def test_workers_vary_under_one_number_of_slots(tmp_path):
    rows = sweep(job, {"workers": [1, 3]}, run_dir=tmp_path, simulate=True)
    with pytest.warns(UserWarning, match="idle"):
        rows += sweep(job, {"workers": [4]}, run_dir=tmp_path, simulate=True)
    three_slots = train(replace(job(), micro_batches=3), **HERE)
    assert {row["fingerprint"] for row in rows} == {three_slots.fingerprint}
    assert rows[0]["simulated_seconds"] > 2 * rows[1]["simulated_seconds"]
    assert "seconds" not in rows[0]


def test_a_simulated_trial_takes_its_conditions_and_its_jobs_seed(tmp_path):
    grid = {"mode": [Async()], "seed": [5], "stragglers": [{}, {0: 5}]}
    rows = sweep(job, grid, run_dir=tmp_path, simulate=True, workers=3, jitter=0.5)
    for row in rows:
        conditions = {"jitter": 0.5, "seed": 5, "stragglers": row["stragglers"]}
        alone = simulate(replace(job(), mode=Async(), seed=5), workers=3, **conditions)
        assert row["fingerprint"] == alone.fingerprint
    others = sweep(job, grid, run_dir=tmp_path, simulate=True, workers=3, jitter=0)
    assert len({row["run_dir"] for row in rows + others}) == 4


@pytest.mark.parametrize(
    ("grid", "arguments", "message"),
    [
        ({"rate": [1]}, {}, "Cannot vary 'rate'"),
        ({"latency": [1]}, {}, "condition of a simulated sweep"),
        ({"lr": 0.1}, {}, "a list of values"),
        ({"lr": []}, {}, "no values"),
        ({"workers": [1, -1]}, {}, "at least 0"),
        ({"lr": [1]}, {"epochs": 3}, "go in the grid"),
        ({"lr": [1]}, {"simulate": True}, "number of workers"),
    ],
)
def test_a_mistake_is_refused_before_the_first_trial(grid, arguments, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(job, grid, run_dir=tmp_path / "sweep", **arguments)
    assert not (tmp_path / "sweep").exists()


def test_the_commands_trials_know_their_job(tmp_path):
    command = "sweep", write_job(tmp_path), "--workers=0", "--set=lr=0.1,0.01"
    done = tapefleet(*command, "--set=mode=Sync(),LocalSGD(2, SGD(0.5, momentum=0.9))", "--json")
    assert done.exit_code == 0
    trials = json.loads(done.stdout)["trials"]
    assert len({trial["fingerprint"] for trial in trials}) == len(table("runs/job-sweep")) == 4
    source = RunDirectory(trials[3]["run_dir"]).settings()["source"]
    assert source["settings"] == {"lr": "0.01", "mode": "LocalSGD(2, SGD(0.5, momentum=0.9))"}
    assert load(trials[3]["run_dir"]).model is not None

    failing = tapefleet(*command, "--set=batch_size=0,10")
    assert failing.exit_code == 1
    assert [row["status"] for row in table("runs/job-sweep")] == ["failed", "finished"] * 2


def test_names_stay_text_and_inside_the_directory(tmp_path):
    def noted(note):
        return replace(job(), metrics=lambda model, batch: {"=1+1": 0.5, "status": -1.0})

    notes = ["=SUM(A1)", "@x", "../../up", "A", "a", "é" * 300]
    rows = sweep(noted, {"note": notes}, run_dir=tmp_path, **HERE)
    lines = table(tmp_path)
    assert [line["note"] for line in lines] == ["'=SUM(A1)", "'@x", *notes[2:]]
    assert (lines[0]["'=1+1"], lines[0]["validation_status"]) == ("0.5", "-1.0")
    assert {line["status"] for line in lines} == {"finished"}
    assert {Path(row["run_dir"]).resolve().parent for row in rows} == {tmp_path.resolve()}
    assert len({row["run_dir"].lower() for row in rows}) == len(notes)


@pytest.mark.slow
def test_damped_async_ends_within_a_point_of_sync_beside_a_straggler(tmp_path):
    grid = {"mode": [Sync(), Async(max_staleness=16, damping=1.5)], "seed": [0, 1, 2]}
    job, cluster = replace(digits.job(), micro_batches=8), {"workers": 8, "stragglers": {0: 5}}
    rows = sweep(job, grid, run_dir=tmp_path, simulate=True, progress=False, **cluster)
    for synchronous, damped in zip(rows[:3], rows[3:], strict=True):
        assert synchronous["seed"] == damped["seed"]
        assert damped["accuracy"] > synchronous["accuracy"] - 0.01 > 0.96
