"""What an output may replace."""

import numpy as np
import pytest

from tests.workers.jobs import rows
from tests.workers.runs.files import tapefleet

JOB = """
from own_columns import predict
from tests.workers.jobs import small_job

def job():
    return small_job(steps=1, predict=predict)
"""
MODULE = "def predict(model, batch): return {'score': model(batch['x'])}"


def test_predictions_never_replace_a_module_that_the_job_imports(project):
    folder = project(own_job=JOB, own_columns=MODULE)
    run, data, module = folder / "run", folder / "new.npz", folder / "own_columns.py"
    tapefleet("train", folder / "own_job.py", "--workers", 0, "--run-dir", run)
    np.savez(data, **rows(3))
    (link := folder / "link.csv").symlink_to(module)
    for output in module, link:
        with pytest.raises(ValueError, match="is a Python module"):
            tapefleet("predict", run, data, "--output", output)
    assert module.read_text() == MODULE
