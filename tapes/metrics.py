"""Metrics of all the rows at once, to return from a job's `metrics`."""

from typing import Any

import numpy as np

from tapes.core.semigroups import Collect

__all__ = ["auc"]


def auc(scores: Any, labels: Any, *, ignore_index: int | None = None) -> Collect:
    """The area under the ROC curve: how often a row labelled 1 outscores one labelled 0.

    A tie counts as half. It is NaN if a class is absent or a score is NaN. Scores may be logits or
    probabilities, of shape `(N,)` or `(N, 1)`. Rows labelled `ignore_index` are left out.
    """
    for name, shape in ("scores", np.shape(scores)), ("labels", np.shape(labels)):
        if not shape or shape[1:] not in ((), (1,)) or shape[0] != len(scores):
            raise ValueError(
                f"auc takes one score and one label for each row, but the {name} have shape "
                f"{shape}. With two logits a row, pass logits[:, 1] - logits[:, 0]."
            )
    if ignore_index is None:
        return Collect(_area, scores, labels)
    return Collect(_area_of_kept, scores, labels, labels != ignore_index)


def _area_of_kept(scores: np.ndarray, labels: np.ndarray, kept: np.ndarray) -> float:
    return _area(scores.ravel()[kept.ravel()], labels.ravel()[kept.ravel()])


def _area(scores: np.ndarray, labels: np.ndarray) -> float:
    scores, labels = scores.ravel(), labels.ravel()
    hits, misses = scores[labels == 1], scores[labels == 0]
    if len(hits) + len(misses) < len(labels):
        raise ValueError(
            f"auc takes the scores first, then labels of 0 or 1, not "
            f"{labels[(labels != 0) & (labels != 1)][0]!s}."
        )
    if not (len(hits) and len(misses)) or np.isnan(scores).any():
        return float("nan")
    hits.sort()  # so that the searches stay in cache
    misses.sort()
    beaten = sum(int(misses.searchsorted(hits, side).sum()) for side in ("left", "right"))
    return beaten / (2 * len(hits) * len(misses))
