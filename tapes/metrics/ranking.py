"""Metrics of the order of scores, which may be logits, probabilities or anything else."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of
from tapes.core.semigroups import Collect, Mean
from tapes.devices import to_host
from tapes.devices.recording import recorded
from tapes.metrics.labels import class_codes

_SEARCHED_AT_ONCE = 1 << 20


def auc(scores: Any, labels: Any, *, ignore_index: int | None = None) -> Collect:
    """The area under the ROC curve: how often a row labelled 1 outscores one labelled 0.

    A tie counts as half. It is NaN if a class is absent or a score is NaN. Scores have the shape
    `(N,)` or `(N, 1)`. It is exact, and keeps a score and one byte for each row.
    """
    scores, labels = arrays_of(scores, labels)
    return Collect(_area, *_scored_rows(scores, labels, ignore_index))


@recorded
def _scored_rows(scores: Any, labels: Any, ignored: int | None) -> tuple[Any, Any]:
    if not scores.shape or scores.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"auc takes one score for each row, but the scores have shape {scores.shape}. With "
            "two logits a row, pass logits[:, 1] - logits[:, 0]."
        )
    return to_host(scores).flatten(), class_codes("auc", labels, len(scores), 2, ignored)


def _area(scores: np.ndarray, labels: np.ndarray) -> float:
    hits, misses = scores[labels == 1], scores[labels == 0]
    hits.sort()  # so that the searches stay in cache
    misses.sort()
    if not (len(hits) and len(misses)) or np.isnan([hits[-1], misses[-1]]).any():
        return math.nan
    beaten = sum(
        int(misses.searchsorted(hits[start : start + _SEARCHED_AT_ONCE], side).sum())
        for start in range(0, len(hits), _SEARCHED_AT_ONCE)
        for side in ("left", "right")
    )
    return beaten / (2 * len(hits) * len(misses))


def ndcg(
    scores: Any, relevance: Any, k: int | None = None, *, queries: Any = None
) -> Mean | Collect:
    """The discounted gain of a query's first `k` items over the best possible; the queries' mean.

    Each row of `(N, items)` is a query; or each row is an item, and `queries` has its query's id.
    The gain is the relevance. Tied items share their gains, and a query without any scores 0.
    """
    if k is not None and (not isinstance(k, Integral) or k < 1):
        raise ValueError(f"ndcg's k must be None or a whole number from 1, not {k!r}.")
    if queries is None:
        scores, relevance = arrays_of(scores, relevance)
        return Mean(*_ndcg_of_lists(scores, relevance, k))
    items = _items(*arrays_of(scores, relevance, queries))
    return Collect(lambda *rows: _ndcg_of_items(k, *rows), *items)


@recorded
def _ndcg_of_lists(scores: Any, relevance: Any, k: int | None) -> tuple[Any, Any]:
    if scores.ndim != 2 or scores.shape[1] < 2 or scores.shape != relevance.shape:
        raise ValueError(
            f"ndcg takes scores and relevance of one shape (N, items), not {scores.shape} and "
            f"{relevance.shape}. If each row is one item, pass its query's id as `queries`."
        )
    queries = np.arange(len(scores)).repeat(scores.shape[1])
    items = _items(scores.ravel(), relevance.ravel(), queries)
    return _ndcgs(k, *items).sum(), np.int64(len(scores))


@recorded
def _items(scores: Any, relevance: Any, queries: Any) -> tuple[Any, Any, Any]:
    shapes = [each.shape for each in (scores, relevance, queries)]
    if not all(shape and shape in (shapes[0][:1], (*shapes[0][:1], 1)) for shape in shapes):
        raise ValueError(f"ndcg takes a score, a relevance and a query a row, not shapes {shapes}.")
    scores, relevance, queries = (to_host(x).flatten() for x in (scores, relevance, queries))
    if len(strays := relevance[~(relevance >= 0)]):
        raise ValueError(f"ndcg takes the scores first, then relevance from 0, not {strays[0]!s}.")
    return scores, relevance, queries


def _ndcg_of_items(k: int | None, scores: Any, relevance: Any, queries: Any) -> float:
    each = _ndcgs(k, scores, relevance, np.unique(queries, return_inverse=True)[1])
    return float(each.mean()) if len(each) else math.nan


def _ndcgs(k: int | None, scores: Any, relevance: Any, queries: Any) -> Any:
    """One for each query. Those are numbered from 0, without gaps."""
    if not len(scores) or np.isnan(scores).any():
        return np.full(len(scores), math.nan)
    ranked, ideal = (np.lexsort((key, -queries))[::-1] for key in (scores, relevance))
    scores, queries, sizes = scores[ranked], queries[ranked], np.bincount(queries)
    ranks = np.arange(len(queries)) - (sizes.cumsum() - sizes)[queries]
    by_rank = np.zeros(sizes.max())
    # NumPy's log2 rounds differently from one processor to another.
    by_rank[:k] = [1 / math.log2(rank + 2) for rank in range(len(by_rank[:k]))]
    discounts = by_rank[ranks]
    ties = np.cumsum((ranks == 0) | (scores != np.roll(scores, 1))) - 1
    shared = np.bincount(ties, relevance[ranked]) / np.bincount(ties)
    gained = np.bincount(queries, shared[ties] * discounts)
    best = np.bincount(queries, relevance[ideal] * discounts)
    return np.divide(gained, best, out=np.zeros(len(best)), where=best > 0)
