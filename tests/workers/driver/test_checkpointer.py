"""A finished run has finite weights, and no other checkpoint displaces a finite one."""

import itertools
import json
import sys

import numpy as np
import pytest

from parameter_server import Async, LocalSGD, Sync, optim
from parameter_server.storage.checkpoints import Checkpoint
from parameter_server.storage.shard_state import ShardState
from tapes import Weight, nn
from tests.workers.jobs import train_here
from workers import Best, Job

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class Point(nn.Module):
    def __init__(self, values, dtype=np.float32):
        self.place = Weight(np.array(values, dtype))
        self.register_buffer("total", np.ones(1, np.float32))


def job_for(model, loss, optimizer, steps=5, **more):
    data = {"x": np.array([0, 1, 1, 3])}
    return Job(
        model=model, loss=loss, optimizer=optimizer, train=data, batch_size=4, steps=steps, **more
    )


def finite_steps(run):
    found = map(Checkpoint, sorted(run.glob("checkpoints/step-*")))
    return {
        each.step: all(np.isfinite(array).all() for array in each.read("").values())
        for each in found
    }


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize(
    "optimizer",
    [
        optim.Adam(0.01),
        optim.AdamW(0.01, amsgrad=True),
        optim.Adagrad(0.01),
        optim.RMSprop(0.001, momentum=0.5, centered=True),
        optim.chain(optim.ClipByGlobalNorm(1.0), optim.SGD(0.1, momentum=0.9)),
    ],
)
@pytest.mark.slow
def test_float16_trains_as_float32_does(tmp_path, optimizer, sparse):
    def trained(dtype, steps=5, **where):
        model, slopes = nn.Embedding(5, 3, sparse=sparse), np.array([0, 1e-3, 1], dtype)
        model.weight.data = np.full((5, 3), 0.5, dtype)
        job = job_for(model, lambda m, batch: (m(batch["x"]) * slopes).mean(), optimizer, steps)
        return train_here(job, **where).weights["weight"]

    found = trained(np.float16)
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, trained(np.float32), atol=2e-3)
    trained(np.float16, 2, run_dir=tmp_path)
    np.testing.assert_array_equal(trained(np.float16, run_dir=tmp_path, resume=True), found)


@pytest.mark.parametrize("steps", [4, 9])
@pytest.mark.parametrize("on_nonfinite", ["stop", "skip"])
@pytest.mark.parametrize(
    ("dtype", "rate", "mode"),
    [
        (np.float16, 2e4, Sync()),
        (np.float32, 1e38, Sync()),
        (np.float32, 1e38, Async()),
    ],
)
def test_an_overflow_is_named_and_not_saved(tmp_path, dtype, rate, mode, on_nonfinite, steps):
    job = job_for(Point([0], dtype), lambda m, _: m.place.sum(), optim.SGD(rate), steps)
    job.mode, job.on_nonfinite, job.batch_size = mode, on_nonfinite, 1
    with pytest.raises(FloatingPointError, match=r"'place' is not finite after step 4.*overflowed"):
        train_here(job, run_dir=tmp_path, checkpoint_every=1)
    assert finite_steps(tmp_path) == {1: True, 2: True, 3: True}
    assert not (tmp_path / "weights.safetensors").exists()


def test_an_overflow_of_the_outer_optimizer_is_named():
    job = job_for(Point([0]), lambda m, _: m.place.sum(), optim.SGD(9.0), 2)
    job.mode = LocalSGD(2, optim.SGD(1e38))
    with pytest.raises(FloatingPointError, match="'place' is not finite"):
        train_here(job)


def test_a_buffer_that_overflows_is_named():
    def loss(model, batch):
        model.total = model.total * 1e30
        return model.place.sum()

    with pytest.raises(FloatingPointError, match="buffer 'total' is not finite"):
        train_here(job_for(Point([0]), loss, optim.SGD(0.1)))


def test_state_that_overflows_is_named_and_a_finite_checkpoint_kept(tmp_path, caplog):
    def loss(model, batch):
        return model.place.sum() * (1e30 if model.place.data[0] < -0.15 else 1)

    for steps in 6, 9:
        job = job_for(Point([0]), loss, optim.Adam(0.1), steps)
        result = train_here(job, run_dir=tmp_path, resume=True, checkpoint_every=1)
    assert "After step 3, optimizer/place/adam.mean_square holds infinity" in caplog.text
    assert np.isfinite(result.weights["place"]).all()
    assert finite_steps(tmp_path) == {2: True, 7: False, 8: False, 9: False}


def test_a_mask_may_hold_the_infinity_that_it_began_with():
    model = Point([0, -np.inf])
    model.total = np.array([np.inf])
    result = train_here(job_for(model, lambda m, _: m.place[0], optim.SGD(1.0)))
    assert result.weights["place"].tolist() == [-5, -np.inf]


def test_best_still_gives_the_weights_from_before_an_overflow(tmp_path, caplog, monkeypatch):
    released, release = [], ShardState.release
    monkeypatch.setattr(ShardState, "release", lambda shard: released.append(release(shard)))
    kept, keep = [], ShardState.keep
    monkeypatch.setattr(ShardState, "keep", lambda *given: kept.append(None) or keep(*given))
    job = job_for(Point([0]), lambda m, _: m.place.sum() * 0.1, optim.SGD(1e38), 40)
    job.validation, job.on_nonfinite = job.train, "skip"
    job.metrics, job.best = lambda m, _: {"size": abs(float(m.place.data[0]))}, Best("size")
    with pytest.warns(UserWarning, match="'size', which is inf"):
        first = train_here(job, run_dir=tmp_path)
    assert "'place' is not finite" in caplog.text
    assert len(released) == len(kept) > 0
    assert first.weights["place"] == pytest.approx(-1e37)
    assert train_here(job, run_dir=tmp_path, resume=True).summary() == first.summary()


class Many(nn.Module):
    def __init__(self, count):
        self.parts = [Weight(np.ones(2, np.float32)) for _ in range(count)]


def test_saving_and_resuming_many_weights_takes_calls_in_proportion(tmp_path, monkeypatch):
    def calls(count):
        job = Job(
            model=Many(count),
            loss=lambda model, batch: model.parts[0].sum(),
            optimizer=optim.Adam(),
            train={"x": np.zeros(1)},
            batch_size=1,
            steps=1,
        )
        events = itertools.count()
        sys.setprofile(lambda *_: next(events))
        try:
            for job.steps in 1, 2:
                train_here(job, run_dir=tmp_path / str(count), resume=True)
        finally:
            sys.setprofile(None)
        return next(events)

    headers, loads = [], json.loads
    calls(1)
    monkeypatch.setattr(json, "loads", lambda text: headers.append(text) or loads(text))
    assert calls(160) < 4 * calls(40)
    assert sum("weights/parts.0@0" in str(text) for text in headers) == 2 * 3
