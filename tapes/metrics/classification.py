"""Metrics of logits `(N, C)` and labels `(N,)`. Logits `(N,)` or `(N, 1)` are those of class 1."""

import math
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from tapes.core.dispatch import arrays_of
from tapes.core.semigroups import Collect, Mean
from tapes.devices import to_host
from tapes.devices.recording import recorded
from tapes.metrics.labels import IGNORED, class_codes

Average: TypeAlias = Literal["binary", "macro", "micro", "weighted"]

_NOT_A_NUMBER = -1  # the prediction of a row with a NaN
_WEIGHT_OF_RECALL = {"precision": 0.0, "recall": 1.0, "f1": 0.5}


def log_loss(logits: Any, labels: Any, *, ignore_index: int | None = None) -> Mean:
    """The mean of `-log p(label)`, in float64 and without clipping."""
    logits, labels = arrays_of(logits, labels)
    return Mean(*_log_losses(logits, labels, ignore_index))


def top_k_accuracy(
    logits: Any, labels: Any, k: int = 5, *, ignore_index: int | None = None
) -> Mean:
    """The share of labels among the `k` largest logits. A tie goes to the higher class."""
    if not isinstance(k, Integral) or k < 1:
        raise ValueError(f"top_k_accuracy's k must be a whole number from 1, not {k!r}.")
    logits, labels = arrays_of(logits, labels)
    return Mean(*_top_k_hits(logits, labels, k, ignore_index))


def precision(
    logits: Any, labels: Any, *, average: Average | None = None, ignore_index: int | None = None
) -> Collect:
    """The share of a class's predictions that are right, or 0 if it has none.

    The prediction is the largest logit's class. By default `average` is "binary", which scores
    class 1, for two classes, and "macro" for more.
    """
    return _of_predictions("precision", logits, labels, average, ignore_index)


def recall(
    logits: Any, labels: Any, *, average: Average | None = None, ignore_index: int | None = None
) -> Collect:
    """The share of a class's rows that are predicted, or 0 if it has none. See `precision`."""
    return _of_predictions("recall", logits, labels, average, ignore_index)


def f1(
    logits: Any, labels: Any, *, average: Average | None = None, ignore_index: int | None = None
) -> Collect:
    """The harmonic mean of a class's precision and recall. See `precision`."""
    return _of_predictions("f1", logits, labels, average, ignore_index)


def _checked(metric: str, logits: Any, labels: Any, ignored: int | None) -> tuple[Any, Any]:
    """A logit for each class, on the host, and the labels' codes."""
    logits = to_host(logits)
    if logits.ndim not in (1, 2) or logits.dtype.kind != "f":
        raise ValueError(
            f"{metric} takes float logits (N, C) or (N,) first and the labels second, but the "
            f"first is {logits.dtype} of shape {logits.shape}."
        )
    if logits.shape[1:] in ((), (1,)):
        logits = np.column_stack([np.zeros_like(logits), logits])
    return logits, class_codes(metric, labels, len(logits), logits.shape[1], ignored)


def _margins(metric: str, logits: Any, labels: Any, ignored: int | None) -> tuple[Any, Any]:
    """How far each logit of a kept row is above its label's; and those labels."""
    logits, labels = _checked(metric, logits, labels, ignored)
    logits, labels = logits[labels != IGNORED], labels[labels != IGNORED, None]
    own = np.take_along_axis(logits, labels, axis=1)
    margins = np.zeros(logits.shape)  # equal infinities tie
    return np.subtract(logits, own, out=margins, where=logits != own, dtype=np.float64), labels


@recorded
def _log_losses(logits: Any, labels: Any, ignored: int | None) -> tuple[Any, Any]:
    margins, _ = _margins("log_loss", logits, labels, ignored)
    with np.errstate(invalid="ignore"):
        return np.logaddexp.reduce(margins, axis=1).sum(), np.int64(len(margins))


@recorded
def _top_k_hits(logits: Any, labels: Any, k: int, ignored: int | None) -> tuple[Any, Any]:
    if logits.shape[1:] in ((), (1,)):
        raise ValueError(f"top_k_accuracy needs a logit for each class, not shape {logits.shape}.")
    margins, labels = _margins("top_k_accuracy", logits, labels, ignored)
    is_ahead = np.where(np.arange(margins.shape[1]) > labels, margins >= 0, margins > 0)
    hits = np.where(np.isnan(margins).any(axis=1), np.nan, is_ahead.sum(axis=1) < k)
    return hits.sum(), np.int64(len(hits))


def _of_predictions(
    metric: str, logits: Any, labels: Any, average: Average | None, ignored: int | None
) -> Collect:
    logits, labels = arrays_of(logits, labels)
    predictions, labels = _predict(metric, logits, labels, ignored)
    classes = max((*logits.shape[1:], 2))
    known = [each for each in get_args(Average) if each != "binary" or classes == 2]
    if average not in (None, *known):
        raise ValueError(
            f"With {classes} classes, {metric}'s average is one of {', '.join(known)}, "
            f"not {average!r}."
        )
    settings = _WEIGHT_OF_RECALL[metric], average or known[0], classes
    return Collect(lambda *rows: _score(*settings, *rows), predictions, labels)


@recorded
def _predict(metric: str, logits: Any, labels: Any, ignored: int | None) -> tuple[Any, Any]:
    logits, labels = _checked(metric, logits, labels, ignored)
    predictions = np.where(np.isnan(logits).any(axis=1), _NOT_A_NUMBER, logits.argmax(axis=1))
    return predictions.astype(labels.dtype), labels


def _score(weight: float, average: str, classes: int, predictions: Any, labels: Any) -> float:
    """Hits over a weighted mean of a class's predictions and its rows."""
    predictions, labels = predictions[labels != IGNORED], labels[labels != IGNORED]
    if not len(labels) or _NOT_A_NUMBER in predictions:
        return math.nan
    counted = labels[predictions == labels], predictions, labels
    hits, predicted, actual = (np.bincount(each, minlength=classes) for each in counted)
    if average == "micro":
        return float(hits.sum() / len(labels))
    chances = (1 - weight) * predicted + weight * actual
    scores = np.divide(hits, chances, out=np.zeros(classes), where=chances > 0)
    if average == "binary":
        return float(scores[1])
    shares = actual if average == "weighted" else predicted + actual > 0
    return float(np.average(scores, weights=shares))
