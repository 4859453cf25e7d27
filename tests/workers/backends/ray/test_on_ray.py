"""The guarantees on real Ray actors. Each run costs seconds, so each checks many things."""

import socket

import numpy as np
import pytest

import tapes
from parameter_server import optim
from scripts.benchmarks import workloads
from tapes import nn
from tests.workers.jobs import (
    assert_close,
    column,
    initial_weights,
    loss,
    rows,
    small_job,
    train_here,
    train_serially,
)
from workers import Job, train

pytestmark = pytest.mark.usefixtures("ray_session")


def crowded_job():
    """Dropout, batch norm, a table, a clip over a cut weight, a transform and a `Collect`."""

    class Crowded(nn.Module):
        def __init__(self):
            self.table = nn.Embedding(1001, 6, sparse=True)
            self.body = nn.Sequential(
                *(nn.Linear(6, 1000), nn.BatchNorm1d(1000), nn.ReLU(), nn.Dropout(0.1)),
                nn.Linear(1000, 3),
            )
            self.visits = tapes.Weight(np.zeros(100, np.float32))

        def forward(self, batch):
            return self.body(batch["x"] + self.table(batch["row"] % 7 * 150))

    def crowded_loss(model, batch):
        visits = model.visits[batch["row"]].sum() * len(batch["row"]) ** -1
        return nn.cross_entropy(model(batch), batch["y"]) + visits

    def metrics(model, batch):
        in_order = tapes.Collect(lambda row: row.tolist() == list(range(31)), batch["row"])
        return {"in order": in_order}

    def transform(batch, rng):
        batch["x"] += rng.normal(0, 0.1, batch["x"].shape)
        return batch

    counting = optim.SGD(lambda step: 4 if step % 3 == 2 else 48)  # the batch's rows
    rest = optim.chain(optim.ClipByGlobalNorm(0.5), optim.Adam(0.01))
    return small_job(
        model=Crowded(),
        loss=crowded_loss,
        metrics=metrics,
        transform=transform,
        optimizer=optim.groups({"visits": counting, "*": rest}),
        seed=7,
    )


@pytest.fixture(scope="module")
def expected():
    return train_here(crowded_job())


@pytest.mark.parametrize(
    ("workers", "servers", "transport"),
    [
        *[(1, 1, "ray"), (2, 1, "auto"), (3, 2, "tcp")],
        pytest.param(3, 2, "ray", marks=pytest.mark.slow),
        pytest.param(5, 2, "auto", marks=pytest.mark.slow),
    ],
)
def test_any_cluster_gives_the_same_bits_from_every_row_once(expected, workers, servers, transport):
    job = crowded_job()
    result = train(job, workers=workers, servers=servers, transport=transport, progress=False)
    assert result.fingerprint == expected.fingerprint
    for name in "step", "loss", "samples", "validation":
        assert column(result, name) == column(expected, name)
    np.testing.assert_allclose(result.weights["visits"], -job.epochs, rtol=1e-5)
    assert result.metrics["in order"] == 1
    assert {w.dtype for w in result.weights.values() if w.dtype.kind == "f"} == {np.dtype("f")}
    np.testing.assert_equal(job.train, rows(100))
    assert not job.model.visits.data.any()


@pytest.mark.slow
def test_a_step_is_the_serial_step_and_a_stopped_run_goes_on_elsewhere(tmp_path):
    def masked(model, batch):
        return nn.cross_entropy(model(batch["x"]), batch["y"], ignore_index=-100)

    model = nn.Sequential(*(nn.Linear(6, 6, dtype=float) for _ in range(3)))
    model[1].weight, model[2].unused = model[0].weight, tapes.Weight(np.ones(2))
    data = rows(10, dtype=float)
    data["y"][:3] = -100
    settings = {"batch_size": 8, "micro_batches": 4, "shuffle": False, "validation": None}
    job = small_job(model=model, loss=masked, optimizer=optim.AdamW(0.01), train=data, **settings)
    job.epochs = 1
    train_here(job, run_dir=tmp_path)
    job.epochs = 4
    where = {"run_dir": tmp_path, "resume": True, "checkpoint_every": 2, "progress": False}
    result, (weights, losses) = train(job, workers=2, servers=2, **where), train_serially(job)
    assert_close(result.weights, weights)
    np.testing.assert_allclose(column(result, "loss"), losses)
    np.testing.assert_array_equal(result.weights["2.unused"], 1)


@pytest.mark.parametrize(("name", "transport"), [("cnn", "auto"), ("gpt", "ray")])
@pytest.mark.slow
def test_the_heavier_workloads_have_the_same_bits(name, transport):
    workload = workloads.WORKLOADS[name]
    job = Job(
        model=workload.model(),
        loss=workload.loss,
        optimizer=optim.Adam(1e-3),
        train=workload.data(10, 0),
        batch_size=6,
        micro_batches=3,
        steps=3,
    )
    result = train(job, workers=2, servers=2, transport=transport, progress=False)
    assert result.fingerprint == train_here(job).fingerprint
    assert all((result.weights[name] != each).any() for name, each in initial_weights(job).items())


def test_the_users_exception_comes_back_with_its_traceback():
    class BadRowError(Exception):
        pass

    def fragile(model, batch):
        if 60 in batch["row"]:
            raise BadRowError("row 60 is cursed")
        return loss(model, batch)

    with pytest.raises(BadRowError, match="row 60 is cursed") as raised:
        train(small_job(loss=fragile, shuffle=False), workers=2, progress=False)
    (note,) = raised.value.__notes__
    for words in __file__, "in fragile", "raise BadRowError(", "step 2, slot 1":
        assert words in note


@pytest.mark.parametrize("part", ["model", "loss"])
def test_what_cannot_be_pickled_is_named_before_any_actor_starts(tmp_path, part):
    job = small_job()
    with socket.socket() as held:
        if part == "model":
            job.model[0].connection = held
        else:
            job.loss = lambda model, batch: held and loss(model, batch)
        with pytest.raises(TypeError, match=f"{part}.*pickle"):
            train(job, workers=2, run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
