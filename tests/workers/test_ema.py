"""`Job(ema=...)`: validation and the result use a moving average of the weights."""

from dataclasses import replace

import numpy as np
import pytest

import tapes
from parameter_server import Async, LocalSGD, optim
from parameter_server.compression import TopK
from tapes import nn
from tests.workers.jobs import (
    assert_close,
    column,
    initial_weights,
    loss,
    simulate_crashes,
    small_job,
    train_here,
    walk,
)
from workers import Best, train

pytestmark = pytest.mark.filterwarnings("ignore:With ema=")


def walking(steps, **changes):
    job = replace(walk([0] * steps, None), **changes)
    return replace(job, metrics=lambda model, batch: {"place": model.place})


def test_it_averages_the_weights_of_a_run_without_it():
    expected = initial_weights(small_job())
    for steps in range(1, 6):
        plain = train_here(small_job(steps=steps))
        expected = {name: 0.8 * x + 0.2 * plain.weights[name] for name, x in expected.items()}
    job = small_job(steps=5, ema=0.8)
    result = train_here(job)
    assert_close(result.weights, expected, 1e-6)
    assert column(result, "loss") == column(plain, "loss")
    assert result.metrics["loss"] == pytest.approx(float(loss(result.model, job.validation)))


@pytest.mark.parametrize(
    ("changes", "per_update", "steps"),
    [({}, 1, 1), ({"mode": LocalSGD(2)}, 2, 2), ({"mode": Async()}, 1, 1 / 4)],
    ids=str,
)
def test_the_decay_is_that_of_a_step_in_every_mode(changes, per_update, steps):
    average, decay = 0, 0.9**steps
    for update in range(1, round(4 / steps) + 1):
        average = decay * average + (1 - decay) * update * per_update
    result = train_here(walking(4, ema=0.9, **changes))
    assert result.weights["place"] == result.metrics["place"] == pytest.approx(average)


def test_a_float16_weights_average_does_not_round_to_nothing():
    job = walking(20, ema=0.9999)
    job.model.place = tapes.Weight(np.float16(1000))
    found = train_here(replace(job, optimizer=optim.SGD(100.0))).weights["place"]
    assert found.dtype == np.float16 and found == 1002


@pytest.mark.parametrize("changes", [{"best": Best()}, {"pull_compression": TopK(0.2)}], ids=str)
def test_it_keeps_its_bits_through_crashes_and_resumes(changes, tmp_path):
    job = small_job(ema=0.7, **changes)
    expected = train_here(job)
    train_here(replace(job, epochs=2), run_dir=tmp_path, servers=3)
    resumed = train_here(job, run_dir=tmp_path, resume=True, compile=True)
    for result in resumed, simulate_crashes(job, workers=4, servers=2, nodes=2):
        assert result.fingerprint == expected.fingerprint
        assert column(result, "validation") == column(expected, "validation")
    with pytest.raises(ValueError, match=r"ema was 0\.7 and is now absent"):
        train_here(replace(job, ema=None), run_dir=tmp_path, resume=True)


def test_a_warm_start_takes_the_trained_weights_and_averages_from_them():
    first = train_here(walking(4, ema=0.5))
    assert train_here(walking(1, ema=0.5, warm_start=first.run_dir)).weights["place"] == 4.5


@pytest.mark.slow
def test_steering_keeps_its_bits_on_ray(ray_session):
    def annealed(model, batch):
        fit = loss(model, batch)
        return {"loss": fit * min(1.0, (tapes.current_step() + 1) / 4), "fit": fit}

    def collate(rows):
        return {name: np.stack([row[name] for row in rows]) for name in "xy"}

    rate = optim.ReduceOnPlateau(0.01, goal="max", patience=0)
    job = small_job(loss=annealed, collate=collate, optimizer=optim.Adam(rate), ema=0.7)
    expected, result = train_here(job), train(job, workers=2, servers=2, compile=True)
    assert result.fingerprint == expected.fingerprint and result.history[-1]["lr"] < 0.01
    for name in "terms", "lr", "grad_norm", "validation":
        assert column(result, name) == column(expected, name)


@pytest.mark.parametrize("ema", [0, 1, -0.5, True, "0.9", np.nan])
def test_a_bad_decay_is_refused(ema):
    with pytest.raises((TypeError, ValueError), match="ema must"):
        small_job(ema=ema)


@pytest.mark.parametrize("table", [nn.Embedding(9, 3, sparse=True), nn.DynamicEmbedding(3)])
def test_a_table_on_the_servers_is_refused(table):
    with pytest.raises(ValueError, match=r"ema cannot be used with the sparse table '0\.weight'"):
        train_here(small_job(model=nn.Sequential(table), ema=0.9))


def test_a_weight_that_holds_an_infinite_mask_keeps_it():
    job = small_job(steps=3, ema=0.5)
    job.model[0].bias.data = np.where(np.arange(len(job.model[0].bias)), 0, -np.inf).astype("f")
    bias = train_here(job).weights["0.bias"]
    assert bias[0] == -np.inf and np.isfinite(bias[1:]).all()


def test_an_average_that_hardly_leaves_the_initial_weights_gets_a_warning():
    with pytest.warns(UserWarning, match="97% of the result is still the initial weights"):
        train_here(small_job(steps=3, ema=0.99))
