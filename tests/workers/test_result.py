"""A `Result` stays that of the run that made it."""

import gc

import numpy as np

from parameter_server import LocalSGD
from tapes import nn
from tests.workers.jobs import (
    rows,
    small_job,
    train_here,
)
from tests.workers.runs.files import alter
from workers import load


def test_load_warns_of_altered_weights(tmp_path, caplog):
    train_here(small_job(steps=1), run_dir=tmp_path)
    alter(tmp_path / "weights.safetensors")
    load(tmp_path)
    assert "weights.safetensors was altered" in caplog.text


def test_a_results_history_is_parsed_late_and_stays_its_own(tmp_path):
    first = train_here(small_job(steps=6, mode=LocalSGD(4)), run_dir=tmp_path)
    expected = load(tmp_path).history
    train_here(small_job(mode=LocalSGD(4)), run_dir=tmp_path, resume=True)
    assert "history" not in vars(first)
    assert first.history == expected != load(tmp_path).history[:6]


def test_a_results_model_is_the_one_that_was_trained(tmp_path):
    job, x = small_job(steps=2), rows(5)["x"]
    job.model[0].table = [np.zeros(100_000)]
    expected = train_here(job).model(x)
    results = train_here(job, run_dir=tmp_path), load(tmp_path, job)
    assert results[0]._untrained()._module[0].table[0] is job.model[0].table[0]
    job.model[0].forward = lambda x: x
    job.model = nn.Linear(6, 3)
    for result in results:
        np.testing.assert_array_equal(result.model(x), expected)


def test_a_temporary_directory_lives_as_long_as_its_result():
    result = train_here(small_job(steps=1))
    folder, weights, copy = result.run_dir, result.weights, result.weights["0.bias"].copy()
    assert folder.exists()
    del result
    gc.collect()
    assert not folder.exists()
    np.testing.assert_array_equal(weights["0.bias"], copy)
