"""Checks a metric's labels, and keeps them in the fewest bytes."""

from typing import Any

import numpy as np

from tapes.devices import to_host

IGNORED = -1


def class_codes(metric: str, labels: Any, rows: int, classes: int, ignored: int | None) -> Any:
    """A class from 0 for each row, or `IGNORED`."""
    labels = to_host(labels)
    if labels.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"{metric} takes one label for each of {rows} rows, but the labels have shape "
            f"{labels.shape}."
        )
    if labels.dtype.kind not in "biuf":
        raise TypeError(f"{metric} takes classes numbered from 0 as labels, not {labels.dtype}.")
    labels = labels.ravel()
    kept = np.full(rows, True) if ignored is None else labels != ignored
    is_class = (labels >= 0) & (labels < classes) & (np.floor(labels) == labels)
    if len(strays := labels[kept & ~is_class]):
        raise ValueError(
            f"{metric} takes the scores first, then labels from 0 to {classes - 1}, not "
            f"{strays[0]!s}."
        )
    codes = np.full(rows, IGNORED, np.min_scalar_type(-classes))
    codes[kept] = labels[kept]
    return codes
