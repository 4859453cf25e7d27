"""Run directories written by the first release open, predict, export and resume."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from tests.fixtures import version_1_job
from tests.workers.jobs import column
from workers import load
from workers.cli import app

JOB = Path(version_1_job.__file__)
LATER_LOSSES = [0.746293, 0.671038, 0.663071]  # of steps 4 to 6, in a run that never stopped
TABLES_LATER_LOSSES = [0.627709, 0.700502]  # of its third epoch, likewise


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(JOB.with_name("version_1"), tmp_path / "run")


def tapefleet(*words):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def test_it_opens_and_exports(run):
    job = version_1_job.job()
    result = load(run, job)
    assert column(result, "step") == [1, 2, 3]
    assert float(job.loss(result.model, job.validation)) == pytest.approx(result.metrics["loss"])
    assert result.fingerprint in tapefleet("status", run)
    tapefleet("export", run, "--output", run / "weights.npz")
    with np.load(run / "weights.npz") as exported:
        np.testing.assert_equal(dict(exported), result.weights)


def test_its_checkpoint_gives_its_weights_and_the_steps_that_followed(run):
    fingerprint = load(run).fingerprint
    (run / "weights.safetensors").unlink()
    assert fingerprint in tapefleet("resume", run, "--job", JOB)
    tapefleet("resume", run, "--job", JOB, "--set", "steps=6", "--servers", 3)
    assert column(load(run), "loss")[3:] == pytest.approx(LATER_LOSSES, rel=1e-4)


def test_a_tables_run_predicts_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(JOB.with_name("version_1_table"), tmp_path / "folder"))
    found = pd.read_csv(io.StringIO(tapefleet("predict", "run", "table.csv")))
    pd.testing.assert_frame_equal(found, pd.read_csv("predictions.csv"), rtol=1e-4)
    tapefleet("resume", "run", "--set", "epochs=3")
    assert column(load("run"), "loss")[4:] == pytest.approx(TABLES_LATER_LOSSES, rel=1e-4)
