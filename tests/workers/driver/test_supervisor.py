"""Metrics over every row, when they are taken, `Best`, and the limit on rollbacks."""

import shutil
from dataclasses import replace

import numpy as np
import pytest

import tapes
from parameter_server import LocalSGD, Sync
from parameter_server.storage.checkpoints import Checkpoint, Store
from tapes import nn
from tests.workers.jobs import column, loss, rows, small_job, train_here, walk
from workers import Best, simulate


def auc(labels, scores):
    return (scores[labels][:, None] > scores[~labels]).mean()


def test_101_rows_on_4_workers_give_the_serial_metrics():
    def metrics(model, batch):
        logits, odd = model(batch["x"]), batch["row"] % 2 == 1
        return {
            "accuracy": nn.accuracy(logits, batch["y"]),
            "odd rows": tapes.Mean(batch["row"][odd].sum(), odd.sum()),
            "auc": tapes.Collect(auc, batch["y"] == 0, logits[:, 0]),
            "in order": tapes.Collect(lambda row: row.tolist() == list(range(101)), batch["row"]),
        }

    data = rows(101, seed=1)
    data["y"][:8] = 0  # the first slot holds one class
    job = small_job(metrics=metrics, validation=data, steps=3)
    result = simulate(job, workers=4, repeats=0.2, delays=0.2, worker_failures=0.05)
    logits = result.model(data["x"])
    assert result.metrics == pytest.approx(
        {
            "loss": float(loss(result.model, data)),
            "accuracy": (logits.argmax(axis=1) == data["y"]).mean(),
            "odd rows": 50,
            "auc": auc(data["y"] == 0, logits[:, 0]),
            "in order": 1,
        }
    )


@pytest.mark.parametrize(("every", "steps"), [(None, [3, 6, 7]), (5, [5, 7]), (100, [7])])
def test_validation_runs_when_asked_and_at_the_end_and_changes_no_weight(every, steps):
    result = train_here(small_job(steps=7, validate_every=every))
    assert [row["step"] for row in result.history if "validation" in row] == steps
    assert result.metrics == result.history[-1]["validation"]
    without = train_here(small_job(steps=7, validation=None))
    assert (without.fingerprint, without.metrics) == (result.fingerprint, {})


@pytest.mark.parametrize(
    ("scores", "best", "kept", "steps"),
    [
        ([5, 2, 3, 4, 5, 6, 7, 8], Best("score"), 2, 8),
        ([5, 6, 4, 4, 5, 0, 0, 0], Best("score", patience=2), 3, 5),
        ([np.nan, 1, 3, np.nan, 2, 9, 9], Best("score", "max", patience=2), 3, 5),
    ],
)
@pytest.mark.filterwarnings("ignore:Best watches")
def test_best_keeps_its_weights_and_stops_at_one_step_anywhere(scores, best, kept, steps):
    job = walk(scores, best)
    for result in (
        train_here(job, checkpoint_every=1),
        simulate(job, workers=3, servers=2, server_failures=0.02, drops=0.02),
    ):
        assert (result.weights["place"], result.steps) == (kept, steps)
        assert result.metrics == {"loss": -kept, "score": scores[kept - 1]}
        assert result.stop_reason == ("finished" if steps == len(scores) else "early_stopping")
        assert column(result, "step") == list(range(1, steps + 1))


def test_the_last_checkpoints_are_kept_and_the_best_too(tmp_path):
    train_here(walk([5, 2, 3, 4, 5, 6, 7, 8], Best("score")), run_dir=tmp_path, checkpoint_every=1)
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == [f"step-{step:09d}" for step in (2, 6, 7, 8)]


def test_patience_is_remembered_across_a_resume_and_can_be_extended(tmp_path):
    scores = [5, 4, 6, 6, 6, 6, 1, 2]
    job, where = walk(scores, Best("score", patience=4)), {"run_dir": tmp_path, "resume": True}
    assert train_here(job, on_step=lambda row: row["step"] < 3, **where).steps < 6
    for _ in range(2):
        result = train_here(job, **where)
        assert (result.weights["place"], result.steps) == (2, 6)
    assert train_here(walk(scores, Best("score", patience=5)), **where).weights["place"] == 7


def as_the_first_release_left_it(run, **metadata):
    """It counted the last step's validation, whether that was scheduled or not."""
    store = Store(run / "checkpoints", durable=False)
    last = Checkpoint(shutil.copytree(store.path(store.steps()[0]), run / "copy"))
    del last.metadata["is_finite"]
    chunks = (chunk for key in last.arrays for chunk in last.chunks(key))
    store.write(last.step, last.metadata | metadata, chunks)


@pytest.mark.parametrize("score", [0, 9], ids=["the best so far", "a miss"])
@pytest.mark.parametrize("kind", ["sync", "rounds of 4", "rounds of 5", "first release"])
@pytest.mark.slow
def test_the_extra_validation_of_a_last_step_does_not_count_in_a_longer_run(tmp_path, kind, score):
    scores = [5] * 60
    scores[7], scores[9] = 4, score
    mode = LocalSGD(int(kind[-1])) if "rounds" in kind else Sync()
    job = replace(walk(scores, Best("score", patience=3)), validate_every=4, mode=mode)
    short = train_here(replace(job, steps=10), run_dir=tmp_path)
    assert (short.weights["place"] == 10) == (score == 0)
    if kind == "first release":
        counted = {"misses": 1} if score else {"best_step": 10, "best_metrics": short.metrics}
        as_the_first_release_left_it(tmp_path, **counted)
    again = train_here(replace(job, steps=10), run_dir=tmp_path, resume=True)
    assert again.summary() == short.summary()
    resumed, unbroken = train_here(job, run_dir=tmp_path, resume=True), train_here(job)
    assert (resumed.fingerprint, resumed.steps) == (unbroken.fingerprint, unbroken.steps)
    assert (resumed.metrics, resumed.stop_reason) == (unbroken.metrics, "early_stopping")


def test_best_warns_once_of_a_metric_that_is_nan():
    with pytest.warns(UserWarning, match="'score', which is NaN after step 1") as caught:
        assert train_here(walk([np.nan] * 5, Best("score", patience=2))).steps == 2
    assert len(caught) == 1


def test_best_warns_of_keeping_the_lowest_accuracy():
    with pytest.warns(UserWarning, match="lowest accuracy"):
        train_here(small_job(best=Best("accuracy"), steps=1))


def test_rollbacks_without_progress_end_in_an_error():
    with pytest.raises(RuntimeError, match=r"went back to step 0 .* no further.*server-0 died"):
        simulate(small_job(), workers=2, server_failures=0.9)
