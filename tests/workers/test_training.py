"""What `train` gives back, what it leaves alone, and how it is watched and stopped."""

import gc
import hashlib
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import tapes
from parameter_server import optim
from parameter_server.storage.checkpoints import Checkpoint
from tapes import nn
from tests.workers.jobs import (
    column,
    initial_weights,
    loss,
    rows,
    simulate_crashes,
    small_job,
    train_here,
)
from workers import load, simulate
from workers.backends.in_process import InProcessBackend
from workers.driver.backend import Lost


def assorted_model():
    """Given, frozen, tied, empty and scalar weights, and buffers of every kind."""
    norm = nn.BatchNorm1d(6)
    layers = nn.Linear(6, 6).freeze(), norm, nn.Linear(6, 6), nn.Linear(6, 6), nn.Dropout(0.5)
    model = nn.Sequential(*layers, nn.Linear(6, 3))
    model[3].weight = model[2].weight
    model[5].bias = tapes.Weight(np.float32([1, 2, 3]))
    model[5].unused = tapes.Weight(np.float32(2))
    model[5].empty = tapes.Weight(np.zeros((0, 2), np.float32))
    model[5].register_buffer("mask", np.array([True, False]), persistent=False)
    return model


def test_the_result_is_the_trained_model_and_the_job_is_as_it_was():
    def transform(batch, rng):
        batch["x"] += 0.01 * rng.standard_normal(batch["x"].shape)
        return batch

    job = small_job(model=assorted_model(), transform=transform, seed=5, train=rows(96), epochs=2)
    for array in (*job.train.values(), *job.validation.values(), job.model[5].bias.data):
        array.flags.writeable = False
    start = initial_weights(job)
    fields, model = dict(vars(job)), pickle.dumps(job.model)
    result = train_here(job, servers=2)

    assert all(getattr(job, name) is value for name, value in fields.items())
    assert pickle.dumps(job.model) == model
    assert train_here(job).fingerprint == result.fingerprint

    assert not result.model.training
    assert float(loss(result.model, job.validation)) == pytest.approx(result.metrics["loss"])
    assert result.model[3].weight is result.model[2].weight
    np.testing.assert_array_equal(result.model[0].weight.data, start["0.weight"])
    assert (result.weights["2.weight"] != start["2.weight"]).all()
    assert np.abs(result.weights["5.bias"] - [1, 2, 3]).max() < 0.05
    assert {w.dtype for w in result.weights.values() if w.dtype.kind == "f"} == {np.dtype("f")}
    assert result.weights.keys() == assorted_model().state_dict().keys()


def test_the_run_directory_has_the_weights_history_and_status(tmp_path):
    result = train_here(small_job(), run_dir=tmp_path)
    file = tmp_path / "weights.safetensors"
    assert result.fingerprint == hashlib.sha256(file.read_bytes()).hexdigest()
    np.testing.assert_equal(safetensors.numpy.load_file(file), result.weights)
    lines = (tmp_path / "history.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == result.history
    assert column(result, "step") == list(range(1, 13))
    assert column(result, "samples") == [48, 48, 4] * 4
    assert column(result, "seconds") == sorted(column(result, "seconds"))
    assert set(column(result, "staleness")) == {0}
    size = sum(array.nbytes for array in result.weights.values())
    assert min(column(result, "bytes_pushed") + column(result, "bytes_pulled")) >= size
    status = json.loads((tmp_path / "status.json").read_text())
    assert (status["state"], status["step"], status["workers"]) == ("finished", 12, [])
    assert (result.steps, result.stop_reason) == (12, "finished")
    assert load(tmp_path).summary() == result.summary()
    with pytest.raises(ValueError, match=r"load\(run_dir, job\)"):
        _ = load(tmp_path).model
    with pytest.raises(ValueError, match="not the one trained"):
        _ = load(tmp_path, small_job(model=nn.Linear(6, 3))).model


def test_batch_norm_pools_its_slots_and_predicts_alike_in_a_new_process(tmp_path):
    data = rows(96)
    data["x"] += 5
    model = nn.Sequential(nn.BatchNorm1d(6, momentum=None), nn.Linear(6, 3))
    job = small_job(model=model, train=data, batch_size=96, epochs=2)
    result = simulate(job, workers=3, run_dir=tmp_path)
    np.testing.assert_allclose(result.weights["0.running_mean"], data["x"].mean(0), 1e-5)
    np.testing.assert_allclose(result.weights["0.running_var"], data["x"].var(0, ddof=1), 1e-4)
    script = f"""
from tests.workers.jobs import nn, rows, small_job
from workers import load
job = small_job(model=nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)))
print(load({str(tmp_path)!r}, job).model(rows(3)["x"]).tobytes().hex())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == result.model(rows(3)["x"]).tobytes().hex()


def test_slots_follow_the_workers_asked_for_and_idle_ones_get_a_warning():
    by_default = simulate(small_job(micro_batches=None, steps=2), workers=3)
    assert by_default.fingerprint == train_here(small_job(micro_batches=3, steps=2)).fingerprint
    with pytest.warns(UserWarning, match="2 of the 8 workers will sit idle"):
        simulate(small_job(steps=1), workers=8)


def test_on_step_gets_each_step_once_even_across_rollbacks():
    heard = []
    result = simulate_crashes(small_job(), heard, workers=2)
    for name in "step", "loss", "validation":
        assert [row.get(name) for row in heard] == column(result, name)


@pytest.mark.parametrize("run", [train_here, lambda *a, **k: simulate(*a, workers=3, **k)])
def test_on_step_stops_a_run_with_that_steps_weights_and_metrics(run):
    result = run(small_job(steps=500), on_step=lambda row: row["step"] < 4)
    assert result.stop_reason == "on_step"
    assert 4 <= result.steps == len(result.history) < 50
    expected = train_here(small_job(steps=result.steps))
    assert (result.fingerprint, result.metrics) == (expected.fingerprint, expected.metrics)


def test_a_rollback_does_not_undo_the_step_that_on_step_stopped_at(monkeypatch):
    call, deaths = InProcessBackend.call, [Lost("server-0", "died")]

    def dying_once(*arguments):
        if deaths:
            raise deaths.pop()
        return call(*arguments)

    monkeypatch.setattr(InProcessBackend, "call", dying_once)
    assert train_here(small_job(), on_step=lambda row: row["step"] < 5).steps in range(5, 8)
    assert not deaths


def job_with_a_nan(**changes):
    data = rows(144)
    data["x"][48 + 17, 0] = np.nan
    layers = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)
    return small_job(model=nn.Sequential(*layers), train=data, shuffle=False, **changes)


def test_a_nan_stops_every_shard_before_the_step_that_is_named(tmp_path):
    with pytest.raises(FloatingPointError, match=r"step 2, slot 2\b"):
        simulate(job_with_a_nan(), workers=3, servers=2, run_dir=tmp_path)
    clean = train_here(job_with_a_nan(steps=1))
    stopped, expected = (
        Checkpoint(folder / "checkpoints/step-000000001").read("")
        for folder in (tmp_path, clean.run_dir)
    )
    np.testing.assert_equal(stopped, expected)
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "failed"


def test_a_skipped_step_is_as_if_its_rows_were_not_there():
    job = job_with_a_nan(epochs=2, on_nonfinite="skip")
    result = simulate(job, workers=3, servers=2)
    assert column(result, "skipped") == [None, True, None] * 2
    assert np.isnan(result.history[1]["loss"])
    job.train = {name: np.delete(array, range(48, 96), 0) for name, array in job.train.items()}
    assert result.fingerprint == train_here(job).fingerprint


def test_an_error_in_the_loss_keeps_its_traceback_and_names_the_slot():
    def fragile(model, batch):
        return loss(model, batch) * {True: 1}[60 not in batch["row"]]

    with pytest.raises(KeyError) as raised:
        train_here(small_job(loss=fragile, shuffle=False))
    assert raised.traceback[-1].name == "fragile"
    assert raised.value.__notes__ == ["Raised in step 2, slot 1."]


def test_a_loss_that_uses_the_jobs_model_instead_of_its_argument():
    model, stray = nn.Linear(6, 3), tapes.Weight(np.float32(1))
    for mistaken in lambda _, batch: loss(model, batch), lambda own, b: loss(own, b) * stray:
        with pytest.raises(ValueError, match="not part of the model"):
            train_here(small_job(model=model, loss=mistaken))


def test_an_error_in_a_schedule_comes_back_from_the_server():
    def schedule(step):
        return [0.1, 0.1][step]

    with pytest.raises(IndexError) as raised:
        train_here(small_job(optimizer=optim.SGD(schedule)), servers=2)
    assert "in schedule" in raised.value.__notes__[0]


@pytest.mark.parametrize("servers", [1, 2])
@pytest.mark.slow
def test_a_step_leaves_nothing_for_the_garbage_collector(servers):
    """A cycle would keep each step's messages, which are as large as the weights."""

    def garbage_after(steps):
        gc.collect()
        gc.disable()
        try:
            train_here(small_job(steps=steps, validation=None, metrics=None), servers=servers)
            return gc.collect()
        finally:
            gc.enable()

    garbage_after(1)  # imports
    assert garbage_after(120) < garbage_after(20) + 50
