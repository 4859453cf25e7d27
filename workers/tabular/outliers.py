"""Numbers so far from the rest of a column that standardising would flatten the rest."""

import numpy as np
from numpy.typing import NDArray

_GAP = 100


def find_bounds(sample: NDArray[np.float64]) -> list[float] | None:
    """The least and the greatest plausible value in a matrix of rows. None if nothing varies."""
    ranges = [found for values in sample.T if (found := _plausible_range(values))]
    if not ranges:
        return None
    lows, highs = zip(*ranges, strict=True)
    limit = float(np.finfo(np.float64).max)  # JSON has no infinity
    return [max(min(lows), -limit), min(max(highs), limit)]


def _plausible_range(values: NDArray[np.float64]) -> tuple[float, float] | None:
    """An outlier lies `_GAP` times as far from the median as all the ordinary values do.

    Only distinct values count, as a sentinel such as -9999 may fill most of a column. A heavy
    tail has no such gap, and a gap with many values beyond it is the data's own.
    """
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) < 2:
        return None
    median = float(distinct[len(distinct) // 2])
    distances = np.sort(np.abs(distinct - median))
    most_outliers = min(max(3, len(distinct) // 100), (len(distinct) - 1) // 2)
    farthest = distances[-most_outliers - 1 :]
    is_before_gap = np.append(farthest[1:] / _GAP > farthest[:-1], True)
    reach = _GAP * float(farthest[is_before_gap.argmax()])
    return median - reach, median + reach
