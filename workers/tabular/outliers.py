"""Numbers so far from the rest of a column that standardising would flatten the rest."""

import numpy as np
from numpy.typing import NDArray

_GAP = 100
_SENTINEL_GAP = 1e12  # more than real amounts and counts leap, from one value to the next
_MOST_SENTINELS = 3
_LARGEST = float(np.finfo(np.float64).max)  # JSON has no infinity


def find_bounds(sample: NDArray[np.float64]) -> list[float] | None:
    """The bounds past which a value is a sentinel, such as -3.4e38. None if nothing varies.

    Sentinels are a few distinct values, `_SENTINEL_GAP` times the size of all the others and of 1.
    At least two other values must remain, or there is nothing to flatten.
    """
    distinct = np.unique(sample[~np.isnan(sample)])
    if len(distinct) < 2:
        return None
    sizes = np.sort(np.abs(distinct))[1:][-_MOST_SENTINELS - 1 :].clip(min=1)
    is_before_gap = np.append(sizes[1:] / _SENTINEL_GAP > sizes[:-1], True)
    reach = min(_SENTINEL_GAP * float(sizes[is_before_gap.argmax()]), _LARGEST)
    return [-reach, reach]


def find_usual_range(sample: NDArray[np.float64]) -> list[float] | None:
    """The range outside which a value in a matrix of rows is reported, though it may be real."""
    ranges = [found for values in sample.T if (found := _plausible_range(values))]
    return [min(low for low, _ in ranges), max(high for _, high in ranges)] if ranges else None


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
    most_outliers = min(max(3, len(distinct) // 10), (len(distinct) - 1) // 2)
    farthest = distances[-most_outliers - 1 :]
    is_before_gap = np.append(farthest[1:] / _GAP > farthest[:-1], True)
    reach = _GAP * float(farthest[is_before_gap.argmax()])
    return median - reach, median + reach
