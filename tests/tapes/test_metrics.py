import tracemalloc
import warnings

import numpy as np
import pytest
from sklearn import metrics as sklearn

from parameter_server import optim
from tapes import metrics, nn
from workers import Job, simulate, train

OF_PREDICTIONS = ["precision", "recall", "f1"]


def tied(*shape, levels=4, seed=0):
    return np.random.default_rng(seed).integers(levels, size=shape)


def softmax(logits):
    powers = np.exp(logits.astype(float))
    return powers / powers.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_auc_is_scikit_learns_with_ties(dtype):
    scores, labels = tied(101, 1), tied(101, levels=2, seed=1)
    found = float(metrics.auc(scores, labels.astype(dtype)))
    assert found == pytest.approx(sklearn.roc_auc_score(labels, scores))


def test_auc_needs_few_bytes_a_row():
    rows = 3_000_000
    labels = tied(rows, levels=2)
    area = metrics.auc((np.arange(rows) % 1000 + 500 * labels).astype(np.float32), labels)
    assert sum(each.nbytes for each in area.arrays) == 5 * rows
    tracemalloc.start()
    found, peak = float(area), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == pytest.approx(7 / 8, abs=1e-3) and peak < 5 * rows + (9 << 20)


@pytest.mark.parametrize("name", OF_PREDICTIONS)
@pytest.mark.parametrize("average", [None, "macro", "micro", "weighted"])
def test_precision_recall_and_f1_are_scikit_learns(name, average):
    logits = tied(60, 200).astype(np.float32)
    logits[:, 6:190] = -1  # some classes are never predicted, and most never occur
    labels = tied(60, levels=9, seed=1)
    expected = getattr(sklearn, f"{name}_score")(
        labels, logits.argmax(axis=1), average=average or "macro", zero_division=0
    )
    assert float(getattr(metrics, name)(logits, labels, average=average)) == pytest.approx(expected)


@pytest.mark.parametrize("name", OF_PREDICTIONS)
@pytest.mark.parametrize("labels", [tied(40, levels=2, seed=1), np.zeros(40), np.ones(40, bool)])
@pytest.mark.parametrize("logits", [tied(40) - 1.0, np.zeros(40)])
def test_two_classes_are_scored_by_the_second(name, labels, logits):
    expected = getattr(sklearn, f"{name}_score")(labels, logits > 0, zero_division=0)
    for given in logits, logits[:, None], np.column_stack([-logits, logits]):
        assert float(getattr(metrics, name)(given, labels)) == pytest.approx(expected)


def test_log_loss_is_scikit_learns_and_is_not_clipped():
    logits, labels = tied(50, 4).astype(np.float32), tied(50, seed=1)
    found = float(metrics.log_loss(logits, labels))
    assert found == pytest.approx(sklearn.log_loss(labels, softmax(logits)), rel=1e-12)
    expected = sklearn.log_loss(labels % 2, softmax(logits[:, :2]))
    assert float(metrics.log_loss(logits[:, 1] - logits[:, 0], labels % 2)) == pytest.approx(
        expected
    )
    assert float(metrics.log_loss(np.array([np.inf, -np.inf, 3000]), np.array([1, 0, 0]))) == 1000


@pytest.mark.parametrize("k", [1, 2, 5])
def test_top_k_accuracy_is_scikit_learns_with_ties(k):
    logits, labels = tied(200, 6).astype(np.float32), tied(200, levels=6, seed=1)
    expected = sklearn.top_k_accuracy_score(labels, logits, k=k)
    assert float(metrics.top_k_accuracy(logits, labels, k)) == pytest.approx(expected)
    assert float(metrics.top_k_accuracy(logits, labels, 9)) == 1


@pytest.mark.parametrize("k", [None, 1, 3, 50])
def test_ndcg_is_scikit_learns_with_ties_as_lists_and_as_items(k):
    scores, relevance = tied(30, 7).astype(np.float32), tied(30, 7, seed=1).astype(np.uint8)
    scores[0], relevance[1] = 2, 0
    expected = pytest.approx(sklearn.ndcg_score(relevance, scores, k=k))
    assert float(metrics.ndcg(scores, relevance, k)) == expected
    order, names = np.random.default_rng(0).permutation(210), np.arange(30).repeat(7).astype(str)
    items = scores.ravel()[order], relevance.ravel()[order]
    assert float(metrics.ndcg(*items, k, queries=names[order])) == expected
    padded = np.pad(scores, [(0, 0), (0, 2)], constant_values=-np.inf)
    assert float(metrics.ndcg(padded, np.pad(relevance, [(0, 0), (0, 2)]), k)) == expected


@pytest.mark.parametrize("name", ["auc", "log_loss", "top_k_accuracy", *OF_PREDICTIONS])
def test_ignored_rows_do_not_count_and_a_nan_does(name):
    metric, labels = getattr(metrics, name), np.array([0, 1, 0, 1, -100])
    scores = np.array([0.5, 0.9, -0.5, -0.3, np.nan])
    if name == "top_k_accuracy":
        scores = np.column_stack([scores, -scores])
    found = float(metric(scores, labels, ignore_index=-100))
    assert found == float(metric(scores[:4], labels[:4]))
    assert np.isnan(float(metric(scores, labels.clip(0))))
    assert np.isnan(float(metric(scores[:4], np.full(4, 7), ignore_index=7)))
    assert np.isnan(float(metric(scores[:0], labels[:0])))


def test_a_ranking_without_meaning_is_nan():
    assert np.isnan(float(metrics.auc(np.arange(4.0), np.ones(4))))
    assert np.isnan(float(metrics.ndcg(np.array([[np.nan, 1]]), np.ones((1, 2)))))
    assert np.isnan(float(metrics.ndcg(np.zeros((0, 2)), np.zeros((0, 2)))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.auc(np.array([0, 1]), np.array([0.25, 1])), r"scores first.*not 0\.25"),
        (lambda: metrics.auc(np.zeros((3, 2)), np.zeros(3)), r"shape \(3, 2\)"),
        (lambda: metrics.auc(np.zeros(2), np.array(["a", "b"])), "numbered from 0"),
        (lambda: metrics.f1(np.zeros((2, 3)), np.array([0, 3])), "from 0 to 2, not 3"),
        (lambda: metrics.f1(np.zeros((2, 3)), np.zeros(2), average="binary"), "macro, micro"),
        (lambda: metrics.recall(np.array([0, 1]), np.zeros(2)), "float logits"),
        (lambda: metrics.log_loss(np.zeros((2, 3)), np.zeros((2, 3))), "one label for each"),
        (lambda: metrics.top_k_accuracy(np.zeros((2, 3)), np.zeros(2), 0), "k must be"),
        (lambda: metrics.top_k_accuracy(np.zeros(2), np.zeros(2)), "for each class"),
        (lambda: metrics.ndcg(np.zeros(2), np.zeros(2)), "`queries`"),
        (lambda: metrics.ndcg(np.zeros(2), np.zeros(2), queries=np.zeros(3)), "a query a row"),
        (lambda: metrics.ndcg(np.zeros((1, 2)), -np.ones((1, 2))), "from 0, not -1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def all_metrics(model, batch):
    logits, y = model(batch["x"]), batch["y"]
    return {
        "auc": metrics.auc(logits[:, 0], y == 0),
        "log_loss": metrics.log_loss(logits, y),
        "top_2": metrics.top_k_accuracy(logits, y, 2),
        "ndcg": metrics.ndcg(logits, batch["x"] > 0, 2),
        "ndcg_by_user": metrics.ndcg(logits[:, 0], y, 3, queries=batch["user"]),
        **{name: getattr(metrics, name)(logits, y) for name in OF_PREDICTIONS},
    }


@pytest.mark.parametrize("how", ["eager", "compiled", "simulated"])
def test_a_run_reports_the_metrics_of_all_rows_though_slots_hold_one_class(how):
    y = np.arange(105) // 40
    x = np.random.default_rng(0).normal(np.eye(3)[y]).astype(np.float32)
    rows = {"x": x, "y": y, "user": np.arange(105) % 5}
    job = Job(
        model=nn.Linear(3, 3),
        loss=lambda model, batch: nn.cross_entropy(model(batch["x"]), batch["y"]),
        metrics=all_metrics,
        optimizer=optim.SGD(0.1),
        train=rows,
        validation=rows,
        batch_size=32,
        micro_batches=4,
        epochs=1,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # as that of a function that runs eagerly
        if how == "simulated":
            result = simulate(job, workers=3)
        else:
            result = train(job, workers=0, progress=False, compile=how == "compiled")
    logits = np.asarray(result.model(x))
    expected = {
        "auc": sklearn.roc_auc_score(y == 0, logits[:, 0]),
        "log_loss": sklearn.log_loss(y, softmax(logits)),
        "top_2": sklearn.top_k_accuracy_score(y, logits, k=2),
        "ndcg": sklearn.ndcg_score(x > 0, logits, k=2),
        "ndcg_by_user": sklearn.ndcg_score(y.reshape(-1, 5).T, logits[:, 0].reshape(-1, 5).T, k=3),
    }
    scores = sklearn.precision_recall_fscore_support(y, logits.argmax(axis=1), average="macro")
    expected |= dict(zip(OF_PREDICTIONS, scores[:3], strict=True))
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected)
