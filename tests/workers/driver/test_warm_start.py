"""A warm start goes on where another run ended, with other data, other ids or another rate."""

import json
import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from parameter_server import LocalSGD, optim
from tapes import nn
from tests.workers.jobs import initial_weights, simulate_crashes, small_job, train_here
from tests.workers.runs.files import alter, remove, snapshot
from workers import simulate, train
from workers.experiments.replay import replay

ROW_WISE = optim.groups({"items.*": optim.RowWiseAdagrad(0.1), "*": optim.Adam()})


class Clicks(nn.Module):
    def __init__(self, table, head="head"):
        self.items, self.norm = table, nn.BatchNorm1d(4)
        setattr(self, head, nn.Linear(4, 3))
        self.head_name = head

    def forward(self, ids):
        return getattr(self, self.head_name)(self.norm(self.items(ids)))


def days(*numbers, ids=40):
    """Four steps a day."""
    x = np.concatenate([np.random.default_rng(day).integers(ids, size=32) for day in numbers])
    return {"x": x, "y": x % 3}


def job_on(data, table=None, **changes):
    model = Clicks(nn.Embedding(40, 4, sparse=True) if table is None else table)
    settings = {"model": model, "train": data, "validation": None, "shuffle": False, "epochs": 1}
    return small_job(**settings | {"batch_size": 8, "micro_batches": 2} | changes)


@pytest.fixture
def today(tmp_path):
    return train_here(job_on(days(1)), run_dir=tmp_path / "today", checkpoint_every=1)


@pytest.mark.parametrize(
    ("table", "changes"),
    [
        (lambda: nn.Embedding(400, 4, sparse=True), {}),
        (lambda: nn.Embedding(40, 4), {"mode": LocalSGD(2, optim.SGD(0.7, momentum=0.9))}),
        (lambda: nn.DynamicEmbedding(4), {"optimizer": ROW_WISE}),
        (lambda: nn.DynamicEmbedding(4, min_count=2, steps_to_live=3), {}),
        (lambda: nn.DynamicEmbedding(4, max_rows=16), {}),
    ],
    ids=["table", "inner and outer optimizer", "raw ids", "counts and expiry", "eviction"],
)
def test_two_days_in_turn_are_one_run_over_both(tmp_path, table, changes):
    both = train_here(job_on(days(1, 2), table(), **changes))
    train_here(job_on(days(1), table(), **changes), run_dir=tmp_path, checkpoint_every=1, servers=2)
    files, job = snapshot(tmp_path), job_on(days(2), table(), warm_start=tmp_path, **changes)
    tomorrow = simulate(job, workers=2, servers=3)
    assert tomorrow.fingerprint == both.fingerprint
    assert [row["step"] for row in tomorrow.history] == [1, 2, 3, 4]
    assert snapshot(tmp_path) == files


def test_a_crash_before_the_first_checkpoint_goes_back_to_the_warm_start(today):
    job = job_on(days(2, 3, 4), warm_start=today.run_dir)
    assert simulate_crashes(job, workers=2, servers=2).fingerprint == train_here(job).fingerprint


@pytest.mark.parametrize("sparse", [True, False])
def test_new_rows_and_weights_get_initial_values_and_are_reported(today, caplog, sparse):
    model = Clicks(nn.Embedding(50, 4, sparse=sparse), head="other")
    job = job_on(days(2), model=model, optimizer=optim.SGD(0.0, momentum=0.5), seed=3)
    result = train_here(replace(job, warm_start=today.run_dir), servers=3)
    found, initial = result.weights, initial_weights(job)
    np.testing.assert_array_equal(found["items.weight"][:40], today.weights["items.weight"])
    np.testing.assert_array_equal(found["items.weight"][40:], initial["items.weight"][40:])
    np.testing.assert_array_equal(found["other.weight"], initial["other.weight"])
    np.testing.assert_array_equal(found["norm.weight"], today.weights["norm.weight"])
    for words in (
        "10 new rows",
        "no 'other.weight', 'other.bias'",
        "place for 'head.bias'",
        "afresh",
    ):
        assert words in caplog.text
    record = json.loads((result.run_dir / "run.json").read_text())["warm_start"]
    assert (record["step"], record["new_rows"]) == (4, {"items.weight": 10})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (nn.Embedding(39, 4), r"items.weight was float32 \(40, 4\) and is now float32 \(39, 4\)"),
        (nn.Embedding(40, 5), r"is now float32 \(40, 5\)"),
        (nn.Embedding(40, 4, dtype=np.float64), "is now float64"),
        (nn.DynamicEmbedding(4), "items.weight is now keyed by raw ids"),
    ],
)
def test_a_weight_that_does_not_fit_is_refused(today, tmp_path, table, message):
    with pytest.raises(ValueError, match=message):
        train_here(job_on(days(2), table, warm_start=today.run_dir), run_dir=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_what_is_not_an_earlier_run_of_this_model_is_refused(today, tmp_path):
    with pytest.raises(ValueError, match="none of this model's weights"):
        train_here(small_job(warm_start=today.run_dir))
    with pytest.raises(FileNotFoundError, match=r"(?s)not a run directory.*warm_start"):
        train_here(small_job(warm_start=tmp_path / "typo"))
    with pytest.raises(TypeError, match="run_dir"):
        small_job(warm_start=today)
    alter(today.run_dir / "checkpoints/step-000000004/part-00000.safetensors")
    with pytest.raises(ValueError, match=r"step-000000004.*altered.*Restore it"):
        train_here(job_on(days(2), warm_start=today.run_dir))


def test_a_run_that_is_training_is_refused_and_one_that_failed_is_taken(tmp_path, caplog):
    job = job_on(days(2), warm_start=tmp_path)

    def fail(row):
        if row["step"] == 2:
            with pytest.raises(RuntimeError, match="still training"):
                train_here(job)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train_here(job_on(days(1)), run_dir=tmp_path, on_step=fail)
    settings = json.loads((tmp_path / "run.json").read_text())
    settings.pop("result")
    (tmp_path / "run.json").write_text(json.dumps(settings))
    assert train_here(job).steps == 4
    assert "did not end at step" in caplog.text


def test_a_run_without_checkpoints_gives_its_weights(today, caplog):
    job = job_on(days(2), optimizer=optim.SGD(0.1), warm_start=today.run_dir)
    expected = train_here(job).fingerprint
    remove(today.run_dir / "checkpoints")
    assert train_here(job, servers=2).fingerprint == expected
    assert "only its weights" in caplog.text
    alter(today.run_dir / "weights.safetensors")
    with pytest.raises(ValueError, match="altered"):
        train_here(job)


def test_a_resume_needs_the_earlier_run_only_at_step_0(today, tmp_path):
    job = job_on(days(2, 3, ids=45), nn.Embedding(45, 4), warm_start=today.run_dir)
    job.model.items.freeze()
    where = {"run_dir": tmp_path / "tomorrow", "resume": True}
    unbroken = train_here(job)
    np.testing.assert_array_equal(
        unbroken.weights["items.weight"][:40], today.weights["items.weight"]
    )
    train_here(replace(job, epochs=None, steps=2), **where)
    moved = shutil.move(today.run_dir, tmp_path / "moved")
    train_here(replace(job, epochs=None, steps=4), **where)
    alter(tmp_path / "tomorrow/checkpoints/frozen/part-00000.safetensors")
    with pytest.raises(FileNotFoundError, match="today"):
        train_here(job, **where)
    assert train_here(replace(job, warm_start=moved), **where).fingerprint == unbroken.fingerprint

    assert replay(where["run_dir"], replace(job, warm_start=moved)) == unbroken.fingerprint

    thawed = job_on(
        days(4),
        nn.Embedding(45, 4, sparse=True),
        optimizer=optim.SGD(0.0),
        warm_start=where["run_dir"],
    )
    found = train_here(thawed, servers=2).weights["items.weight"]
    np.testing.assert_array_equal(found, unbroken.weights["items.weight"])


@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 1)])
def test_a_dynamic_table_keeps_its_rows_under_another_min_count(tmp_path, before, after):
    first = train_here(
        job_on(days(1, 2), nn.DynamicEmbedding(4, min_count=before)), run_dir=tmp_path
    )
    data = {"x": np.repeat([100, 101], [2, 6]), "y": np.zeros(8, int)}
    job = job_on(data, nn.DynamicEmbedding(4, min_count=after), warm_start=tmp_path)
    found, old = train_here(job, servers=2).weights, first.weights["items.keys"].tolist()
    assert old and found["items.keys"].tolist() == old + ([100, 101] if after == 1 else [101])
    np.testing.assert_array_equal(found["items.weight"][: len(old)], first.weights["items.weight"])


@pytest.mark.parametrize("has_checkpoints", [True, False])
def test_a_dynamic_table_can_be_frozen_and_thawed(tmp_path, has_checkpoints):
    start = None
    for day, is_frozen in enumerate([False, True, False]):
        table, rate = nn.DynamicEmbedding(4), 0.0 if day else 0.1
        job = job_on(days(1), table.freeze() if is_frozen else table, optimizer=optim.SGD(rate))
        result = train_here(replace(job, warm_start=start), run_dir=tmp_path / str(day), servers=2)
        start = result.run_dir
        if not has_checkpoints:
            remove(start / "checkpoints")
        if not day:
            first = result.weights
        for name in "items.keys", "items.weight":
            np.testing.assert_array_equal(result.weights[name], first[name], strict=True)
    with pytest.raises(ValueError, match=r"items\.weight was keyed by raw ids"):
        train_here(job_on(days(1), warm_start=start))


def test_a_resume_keeps_to_its_warm_start(today, tmp_path):
    other = train_here(job_on(days(5)), run_dir=tmp_path / "other").run_dir
    job, where = job_on(days(2), warm_start=today.run_dir), {"run_dir": tmp_path / "new"}
    train_here(job, **where)
    for start, message in (other, "does not hold that state"), (None, "warm_start was .*today"):
        with pytest.raises(ValueError, match=message):
            train_here(replace(job, warm_start=start), resume=True, **where)


def test_a_refused_resume_suggests_it(today):
    with pytest.raises(ValueError, match=r"(?s)training data was.*Job\(warm_start='.*today'\)"):
        train_here(job_on(days(2)), run_dir=today.run_dir, resume=True)


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_no_table_passes_through_the_drivers_memory(tmp_path, is_dynamic):
    """On Ray the shards are in other processes, so all that is traced is the driver's."""
    rows, width = 1 << 16, 256

    def job(**changes):
        table = nn.DynamicEmbedding(width) if is_dynamic else nn.Embedding(rows, width, sparse=True)
        model = nn.Sequential(table, nn.Linear(width, 3))
        return job_on(days(1), model=model, optimizer=optim.SGD(0.1, momentum=0.9), **changes)

    first = job()
    if is_dynamic:
        first.model[0].weight.assign(np.arange(rows), np.ones((rows, width), np.float32))
    today = train_here(first, run_dir=tmp_path / "today")
    tracemalloc.start()
    try:
        tomorrow = train(job(warm_start=today.run_dir), workers=1, servers=2, progress=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < today.weights["0.weight"].nbytes / 2
    np.testing.assert_array_equal(tomorrow.weights["0.weight"][40:], today.weights["0.weight"][40:])
