"""Metrics to return from a job's `metrics`. Each is that of all the rows, not a mean of slots.

`float(metric)` is its value on the rows that it was given. See docs/metrics.md.
"""

from tapes.metrics.classification import f1, log_loss, precision, recall, top_k_accuracy
from tapes.metrics.ranking import auc, ndcg

__all__ = ["auc", "f1", "log_loss", "ndcg", "precision", "recall", "top_k_accuracy"]
