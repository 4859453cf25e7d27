import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.main import get_command

import workers
from tests.workers.inference.commands import JOB_FILE, predicted, scored, tapefleet, trained
from workers.cli import app


def test_a_job_passes_ids_and_their_gaps_on_to_its_predictions(tmp_path):
    passing = JOB_FILE.replace('model(batch["x"])[:, 0]', 'batch["id"], "x": batch["x"]')
    (tmp_path / "line.py").write_text(passing)
    (tmp_path / "new.csv").write_text(f"id,x\n{2**55 + 1},1\n,7\n{2**55 + 2},3\n")
    run = trained(tmp_path / "line.py", tmp_path / "run")
    lines = tapefleet("predict", run, tmp_path / "new.csv").stdout.splitlines()
    assert lines[1:] == [f"{2**55 + 1},1", ",7", f"{2**55 + 2},3"]


@pytest.mark.parametrize("command", ["predict", "evaluate"])
def test_the_advice_of_a_readers_message_can_be_followed(tmp_path, command):
    (tmp_path / "line.py").write_text(JOB_FILE)
    run, data = trained(tmp_path / "line.py", tmp_path / "run"), tmp_path / "new.parquet"
    pd.DataFrame({"x": [[1.0], [2.0]], "y": [[4.0], [7.0]], "tags": [[1], []]}).to_parquet(data)
    with pytest.raises(ValueError, match="--ignore 'tags'"):
        tapefleet(command, run, data)
    assert tapefleet(command, run, data, "--ignore", "tags").exit_code == 0
    sources = Path(workers.__file__).with_name("data").rglob("*.py")
    advised = {flag for path in sources for flag in re.findall(r" (--[a-z-]+)", path.read_text())}
    flags = {flag for option in get_command(app).commands[command].params for flag in option.opts}
    assert advised <= flags


def test_a_job_file_finds_its_columns_in_any_case_and_hears_of_gaps(tmp_path):
    (tmp_path / "line.py").write_text(JOB_FILE.replace('batch["x"]', 'batch["x"].reshape(-1, 1)'))
    (tmp_path / "new.csv").write_text("X ;n\n2;1\n;2\n")
    done = tapefleet(
        "predict", trained(tmp_path / "line.py", tmp_path / "run"), tmp_path / "new.csv"
    )
    assert float(done.stdout.split()[1]) == pytest.approx(7, 1e-3)
    assert "'X' has no value in 1 row(s), from line 3" in done.stderr


def test_a_job_file_predicts_after_it_has_moved(tmp_path):
    (tmp_path / "line.py").write_text(JOB_FILE)
    run = trained(tmp_path / "line.py", tmp_path / "run")
    moved = (tmp_path / "line.py").rename(tmp_path / "moved.py")
    np.savez(data := tmp_path / "new.npz", x=np.array([[2], [-4]], np.float32))
    np.testing.assert_allclose(predicted(run, data, "--job", moved).prediction, [7, -11], 1e-3)
    with pytest.raises(ValueError, match="asked for 'y'"):
        scored(run, data, "--job", moved)


def test_what_a_job_prints_stays_out_of_the_output(tmp_path):
    chatty = JOB_FILE.replace("batch: ", "batch: print('called') or ") + "print('loaded')"
    (tmp_path / "line.py").write_text(chatty)
    run, x = trained(tmp_path / "line.py", tmp_path / "run"), np.array([[2], [-4]], np.float32)
    np.savez(data := tmp_path / "new.npz", x=x, y=3 * x + 1)
    np.testing.assert_allclose(predicted(run, data).prediction, [7, -11], 1e-3)
    assert scored(run, data)["loss"] < 1e-3


def test_predictions_that_hold_nan_are_counted_in_a_warning(tmp_path, caplog):
    (job := tmp_path / "job.py").write_text(JOB_FILE)
    np.savez(tmp_path / "new.npz", x=np.array([[1], [np.nan], [2]], np.float32))
    trained(job, tmp_path / "run")
    result = tapefleet("predict", tmp_path / "run", tmp_path / "new.npz", "--output", "-")
    assert result.stdout.splitlines()[2] == "nan"
    assert "1 of 3 predictions hold NaN" in caplog.text + result.stderr


def test_a_jobs_relative_paths_hold_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(JOB_FILE.replace("3 * x + 1", "np.load('slope.npy') * x"))
    np.save(tmp_path / "slope.npy", np.float32(2))
    monkeypatch.chdir(tmp_path)
    trained("job.py", "run")
    monkeypatch.chdir(tmp_path / "run")
    assert tapefleet("resume", ".", "--set", "steps=50").exit_code == 0
    assert workers.load(".").model.weight.data.item() == pytest.approx(2, abs=1e-3)
