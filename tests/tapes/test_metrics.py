import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from parameter_server import optim
from tapes import metrics, nn
from workers import Job, train


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32])
def test_auc_is_scikit_learns_with_ties(dtype):
    scores, labels = np.random.default_rng(0).integers([[5], [2]], size=(2, 101))
    found = float(metrics.auc(scores[:, None], labels.astype(dtype)))
    assert found == pytest.approx(roc_auc_score(labels, scores))


def test_auc_leaves_out_ignored_rows_and_is_nan_where_it_has_no_meaning():
    scores = np.array([0.1, 0.9, 0.5, 0.3])
    assert float(metrics.auc(scores, np.array([0, -1, 0, 1]), ignore_index=-1)) == 0.5
    assert np.isnan(float(metrics.auc(scores, np.ones(4))))
    assert np.isnan(float(metrics.auc(np.array([np.nan, 0]), np.array([1, 0]))))


def test_auc_refuses_swapped_arguments_and_a_logit_for_each_class():
    with pytest.raises(ValueError, match=r"scores first.*not 0\.25"):
        float(metrics.auc(np.array([0, 1]), np.array([0.25, 1])))
    with pytest.raises(ValueError, match=r"shape \(3, 2\)"):
        metrics.auc(np.zeros((3, 2)), np.zeros(3))


@pytest.mark.parametrize("compile", [False, True])
def test_a_run_reports_the_auc_of_all_rows_though_slots_hold_one_class(compile):
    y = (np.arange(101) > 60).astype(np.float32)[:, None]
    rows = {"x": np.random.default_rng(0).normal(y).astype(np.float32), "y": y}
    job = Job(
        model=nn.Linear(1, 1),
        loss=lambda model, batch: nn.binary_cross_entropy_with_logits(
            model(batch["x"]), batch["y"]
        ),
        metrics=lambda model, batch: {"auc": metrics.auc(model(batch["x"]), batch["y"])},
        optimizer=optim.SGD(0.1),
        train=rows,
        validation=rows,
        batch_size=32,
        micro_batches=4,
        epochs=1,
    )
    result = train(job, workers=0, progress=False, compile=compile)
    assert result.metrics["auc"] == pytest.approx(roc_auc_score(y, result.model(rows["x"])))
