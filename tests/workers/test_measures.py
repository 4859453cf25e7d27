"""What a history row says of a step: the loss's terms, the rate and the gradient's norm."""

import copy
import math

import numpy as np
import pytest

import tapes
from parameter_server import optim
from parameter_server.optim.combining import rates_at
from tapes import nn
from tests.workers.jobs import column, initial_weights, loss, rows, small_job, train_here
from workers import load


def test_terms_are_averaged_over_the_batch_and_change_no_weight():
    def with_terms(model, batch):
        is_first = batch["y"] == 0
        first = tapes.Mean((batch["row"] * is_first).sum(), is_first.sum())
        bias = np.square(model[0].bias).sum()
        return {"loss": loss(model, batch), "row": batch["row"].mean(), "first": first, "b": bias}

    job = small_job(loss=with_terms, shuffle=False, micro_batches=5)
    result, plain = train_here(job), train_here(small_job(shuffle=False, micro_batches=5))
    first = np.flatnonzero(job.train["y"][:48] == 0).mean()
    bias = np.square(initial_weights(job)["0.bias"]).sum()
    assert result.history[0]["terms"] == pytest.approx({"row": 23.5, "first": first, "b": bias})
    assert result.metrics["row"] == pytest.approx(15)
    assert result.fingerprint == plain.fingerprint and "terms" not in plain.history[0]
    assert column(train_here(job, compile=True), "terms") == column(result, "terms")


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda value, x: {"fit": value}, r"\['fit'\], but none is named 'loss'"),
        (lambda value, x: {"loss": value, "x": x}, r"term 'x' must be a number.*\(8, 6\)"),
        (lambda value, x: {"loss": value, "x": tapes.Collect(np.max, x)}, "from `metrics`"),
    ],
)
def test_bad_terms_are_refused_before_the_run(returned, message, tmp_path):
    job = small_job(loss=lambda model, batch: returned(loss(model, batch), batch["x"]))
    with pytest.raises((TypeError, ValueError), match=message):
        train_here(job, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.Adam(0.01),
        optim.chain(optim.ClipByGlobalNorm(0.01), optim.SGD(0.1)),
        optim.chain(optim.L2(5), optim.ClipByGlobalNorm(0.01), optim.SGD(0.1)),
        optim.groups({"0.*": optim.ClipByGlobalNorm(0.01), "*": optim.SGD(0.1)}),
    ],
    ids=repr,
)
def test_the_norm_is_that_of_the_batchs_gradient_on_any_shards(optimizer):
    def model(sparse):
        return nn.Sequential(nn.Embedding(100, 6, sparse=sparse), nn.Linear(6, 3000), nn.Tanh())

    def by_row(model, batch):
        return nn.cross_entropy(model(batch["row"]), batch["y"])

    settings = {"optimizer": optimizer, "validation": None, "shuffle": False, "steps": 3}
    job = small_job(model=model(True), loss=by_row, **settings)
    dense = model(False)
    dense.load_state_dict(copy.deepcopy(initial_weights(job)))
    deltas = tapes.grad(by_row)(dense, {name: x[:48] for name, x in job.train.items()})
    norms = column(train_here(job), "grad_norm")
    assert norms[0] == pytest.approx(math.hypot(*map(np.linalg.norm, deltas.values())), rel=1e-4)
    assert column(train_here(job, servers=3), "grad_norm") == norms


def test_a_skipped_step_has_no_norm(tmp_path):
    data = rows(100)
    data["x"][0] = np.nan
    job = small_job(train=data, shuffle=False, on_nonfinite="skip", steps=2)
    job.loss = lambda model, batch: {"loss": loss(model, batch), "x": batch["x"].sum()}
    train_here(job, run_dir=tmp_path)
    skipped, applied = load(tmp_path).history
    assert math.isnan(skipped["grad_norm"]) and math.isnan(skipped["terms"]["x"])
    assert applied["grad_norm"] > 0


def test_a_row_has_the_rate_of_its_own_step():
    job = small_job(optimizer=optim.SGD(optim.StepDecay(1.0, 2, 0.5)), steps=5)
    assert column(train_here(job), "lr") == [1, 1, 0.5, 0.5, 0.25]


def test_rates_of_chains_and_groups():
    inner = optim.groups({"*.bias": optim.SGD(2), "*": optim.SGD(3)})
    nested = optim.groups({"a.*": optim.SGD(1), "b.*": inner, "*": optim.L2(1)})
    assert rates_at(optim.chain(nested, optim.L1(1)), 0) == {"a.*": 1, "b.* *.bias": 2, "b.* *": 3}
    assert rates_at(optim.groups({"*": optim.SGD(4)}), 0) == 4
    assert rates_at(optim.L2(1), 0) is None


def test_reading_the_rate_does_not_advance_a_schedule_that_keeps_state():
    calls = []
    job = small_job(optimizer=optim.SGD(lambda step: calls.append(step) or 0.1), steps=3)
    assert column(train_here(job), "lr") == [0.1] * 3
    assert calls == [0, 1, 2]
