"""history.jsonl: damage costs only a warning, and no more of it is parsed than is needed."""

import json

import pytest

from parameter_server import Async
from tests.workers.jobs import column, small_job, train_here
from tests.workers.runs.files import halve, remove, tapefleet, zero
from workers import load
from workers.runs import RunDirectory, history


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


def test_status_is_never_behind_the_last_checkpoint(tmp_path):
    train_here(small_job(steps=8), run_dir=tmp_path)
    status = RunDirectory(tmp_path).status() | {"state": "running", "step": 1}
    (tmp_path / "status.json").write_text(json.dumps(status))
    assert tapefleet("status", tmp_path).startswith("killed: step 8 of 8\n")


def test_status_and_a_report_do_without_lost_files(tmp_path, caplog):
    for name, damage in ("a", zero), ("b", remove):
        train_here(small_job(steps=8, mode=Async()), run_dir=tmp_path / name)
        damage(tmp_path / name / "history.jsonl")
        remove(tmp_path / name / "status.json")
    assert "finished: step 8 of 8" in tapefleet("status", tmp_path / "a")
    caplog.clear()
    tapefleet("report", tmp_path, "--output", tmp_path / "page.html")
    assert caplog.text.count("is damaged") == 2
    assert (tmp_path / "page.html").read_text("utf-8").count(
        '>finished</td><td data-label="Steps">8<'
    ) == 2


def test_a_rollback_parses_only_the_steps_that_it_drops(tmp_path, monkeypatch):
    row, run = train_here(small_job(steps=1)).history[0], RunDirectory(tmp_path)
    history.append_history(run, (row | {"step": step} for step in range(1, 10_001)))
    parsed, parse = [], history._parse
    monkeypatch.setattr(history, "_parse", lambda line: parsed.append(line) or parse(line))
    history.check_history(run, 9_990)
    history.truncate_history(run, 9_990)
    assert len(parsed) == 11
    assert json.loads(run.history_path.read_text().splitlines()[-1])["step"] == 9_990
