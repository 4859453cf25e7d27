"""A run warns where a job's own code makes its weights depend on the workers."""

import importlib
import itertools
import os
import random

import numpy as np
import pytest

import tapes
from parameter_server import LocalSGD, optim
from tests.workers.jobs import loss, rows, small_job, train_here
from workers import load, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.slow
def test_a_worker_that_finds_another_loss_is_reported(ray_session, monkeypatch):
    monkeypatch.setenv("SCALE_OF_THE_LOSS", "3")  # after Ray has started

    def scaled(model, batch):
        return loss(model, batch) * float(os.environ.get("SCALE_OF_THE_LOSS", 1))

    with pytest.warns(UserWarning, match="A worker found a loss of .* environment variable"):
        train(small_job(loss=scaled, steps=1), workers=1, progress=False)


@pytest.mark.parametrize("generator", [np.random.default_rng(0), random.Random(0)])
@pytest.mark.parametrize("part", ["transform", "loss"])
def test_a_captured_generator_is_reported(generator, part):
    functions = {
        "transform": lambda batch, _rng: batch | {"x": batch["x"] * generator.random()},
        "loss": lambda model, batch: loss(model, batch) * generator.random(),
    }
    with pytest.warns(UserWarning, match=rf"job's {part}.*tapes\.rng\(\)"):
        train_here(small_job(steps=1, **{part: functions[part]}))


def test_a_generator_that_seldom_changes_the_result_is_reported():
    coin = np.random.default_rng(0)
    job = small_job(steps=1, transform=lambda batch, _: batch if coin.random() < 2 else {})
    with pytest.warns(UserWarning, match="transform draws from a generator of its own, coin"):
        train_here(job)


def test_state_between_calls_is_reported():
    calls = itertools.count(1)
    with pytest.warns(UserWarning, match="loss or model gave two results"):
        train_here(small_job(steps=1, loss=lambda model, batch: loss(model, batch) * next(calls)))


@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_on_step_cannot_freeze_or_thaw_a_layer(frozen_at_first):
    job = small_job(steps=8)
    job.model[0].freeze(frozen_at_first)
    expected = train_here(job).fingerprint
    with pytest.warns(UserWarning, match="on_step changed whether '0.weight' is frozen"):
        result = train_here(job, on_step=lambda row: job.model[0].freeze(not frozen_at_first))
    assert result.fingerprint == expected


def test_on_step_may_change_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_here(small_job(steps=3), run_dir="run", on_step=lambda row: os.chdir("/"))
    assert load(tmp_path / "run").steps == 3


def test_the_jobs_own_streams_and_harmless_side_effects_are_not_reported():
    seen = []

    def noting(model, batch):
        seen.append(len(batch["y"]))
        return loss(model, batch) * tapes.rng().random()

    job = small_job(loss=noting, transform=lambda b, rng: b | {"x": b["x"] * rng.random()}, steps=2)
    assert train_here(job, on_step=lambda row: seen.clear()).steps == 2


@pytest.mark.parametrize("mode", [{}, {"mode": LocalSGD(2)}])
@pytest.mark.parametrize("kind", ["attribute", "closure"])
def test_on_step_cannot_change_a_schedule_on_one_placement_only(kind, mode):
    class Schedule:
        rate = 0.1

        def __call__(self, step):
            return self.rate

    held = Schedule()
    schedule = held if kind == "attribute" else lambda step: held.rate
    job = small_job(optimizer=optim.SGD(schedule), steps=8, **mode)
    expected = train_here(job).fingerprint
    with pytest.warns(UserWarning, match="on_step changed optimizer.*rate"):
        result = train_here(job, on_step=lambda row: setattr(held, "rate", 0.0))
    assert result.fingerprint == expected


def test_on_step_cannot_change_a_global_that_a_schedule_reads(project):
    project(own_rates="RATE = 0.1\ndef rate(step): return RATE")
    rates = importlib.import_module("own_rates")
    job = small_job(optimizer=optim.SGD(rates.rate), steps=8)
    expected = train_here(job).fingerprint
    with pytest.warns(UserWarning, match="on_step changed optimizer.*RATE"):
        result = train_here(job, on_step=lambda row: setattr(rates, "RATE", 0.0))
    assert result.fingerprint == expected


def test_attributes_that_a_schedule_does_not_read_may_change():
    class Trainer:
        def __init__(self):
            self.losses, self.base = [], 0.1

        def scaled(self):
            return self.base

        def rate(self, step):
            return self.scaled()

    trainer = Trainer()
    job = small_job(optimizer=optim.SGD(trainer.rate), steps=3)
    train_here(job, on_step=lambda row: trainer.losses.append(row["loss"]))
    with pytest.warns(UserWarning, match="on_step changed optimizer.*base"):
        train_here(job, on_step=lambda row: setattr(trainer, "base", 0.2))


def test_on_step_changing_what_the_loss_reads_is_reported():
    settings = {"weight": 1.0}
    job = small_job(loss=lambda model, batch: loss(model, batch) * settings["weight"], steps=3)
    with pytest.warns(UserWarning, match="loss or transform reads changed"):
        train_here(job, on_step=lambda row: settings.update(weight=0.5))


def test_validation_without_a_column_that_only_the_loss_reads():
    def weighted(model, batch):
        return loss(model, batch) * batch["weight"].mean()

    data = rows(100) | {"weight": np.ones(100, np.float32)}
    with pytest.warns(UserWarning, match="lacks the column 'weight'.*only the metrics"):
        result = train_here(small_job(loss=weighted, train=data, steps=2))
    assert result.metrics == {"accuracy": train_here(small_job(steps=2)).metrics["accuracy"]}
    with pytest.raises(KeyError, match=r"column 'weight'.*has only \['x', 'y', 'row'\]"):
        train_here(small_job(loss=weighted, train=data, metrics=None))
