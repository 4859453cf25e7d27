"""Any column as a NumPy array, keeping every bit, missing value and Python object."""

import sys
from collections import deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapes.devices import from_tensor
from workers.data.gaps import FLOATS_EXACT_TO, mark_gaps, whole_numbers

Arrays = dict[str, np.ndarray]

_SEQUENCES = list, tuple, deque
_DEEPEST = 64  # the most axes that an array can have


def to_array(name: str, values: Any) -> np.ndarray:
    """The column `name`, or one row of it. An array that needs no change is not copied."""
    if isinstance(values, _SEQUENCES):
        return _from_sequence(name, values)
    if not _has_own_gaps(values.__class__):
        return np.asarray(from_tensor(values))
    if isinstance(values, np.ma.MaskedArray):
        return mark_gaps(values.data, np.ma.getmask(values))
    if is_instance(values, "pandas", "DataFrame"):  # several columns as one matrix
        matrix = np.asarray(values)
        if matrix.dtype == np.float64 and _reaches_limit(matrix):
            return _stack([to_array(name, column) for _, column in values.items()]).T
        return matrix
    if is_instance(values, "pandas", "Series") or is_instance(values, "pandas", "Index"):
        is_multi_index = is_instance(values, "pandas", "MultiIndex")  # which has no `array`
        return np.asarray(values) if is_multi_index else _from_pandas(name, values.array)
    if is_instance(values, "pandas.api.extensions", "ExtensionArray"):
        return _from_pandas(name, values)
    if _is_arrow(type(values)):
        from workers.data.arrow import convert_if_lossy

        if (array := convert_if_lossy(name, values)) is not None:
            return array
    return np.asarray(values)


def as_arrays(columns: Mapping[str, Any]) -> Arrays:
    arrays = {}
    for name, values in columns.items():
        arrays[name] = to_array(name, values)
        if arrays[name].ndim == 0:
            raise ValueError(
                f"Column {name!r} is a single {type(values).__name__}, not an array of rows."
            )
    return arrays


def count_rows(arrays: Arrays) -> int:
    """The length that all the columns must have."""
    if not arrays:
        raise ValueError("The data has no columns.")
    for name in arrays:
        if not isinstance(name, str):
            raise TypeError(f"Column names must be strings, not {name!r}.")
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) > 1:
        found = ", ".join(f"{name!r} has {len(array):,}" for name, array in arrays.items())
        raise ValueError(f"Columns must have the same number of rows, but {found}.")
    return lengths.pop()


def from_frame(frame: Any) -> Arrays:
    """A DataFrame's columns. Missing text is None, as in a file, whichever mark pandas has used."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"The DataFrame has several columns named {repeated!r}. Rename them.")
    return {str(label): to_array(str(label), column) for label, column in frame.items()}


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: no value has a class whose library was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _from_sequence(name: str, items: Sequence[Any]) -> np.ndarray:
    try:
        if not _may_hide_gaps(items):
            return _stack(items)
        # A masked scalar has no type, so it takes that of the other rows.
        gaps = np.array([item is np.ma.masked for item in items])
        rows = [to_array(name, item) for item in items if item is not np.ma.masked]
        return mark_gaps(_stack(rows or [np.array(np.nan)])[(~gaps).cumsum() - 1], gaps)
    except ValueError as error:
        raise ValueError(
            f"The rows of column {name!r} differ in shape. Pad them to one shape, beforehand or "
            "in Job(collate=...)."
        ) from error


def _may_hide_gaps(items: Sequence[Any]) -> bool:
    """Whether there is an array, at any depth, whose gaps `np.asarray` would not see."""
    for depth in range(_DEEPEST):
        level: Any = items
        for _ in range(depth):
            level = chain.from_iterable(each for each in level if isinstance(each, _SEQUENCES))
        kinds: set[type] = set(map(type, level))
        if any(map(_has_own_gaps, kinds)):
            return True
        if not any(issubclass(kind, _SEQUENCES) for kind in kinds):
            break
    return False


@lru_cache
def _has_own_gaps(kind: type) -> bool:
    """Masked arrays, and the containers of Arrow and pandas."""
    is_pandas = any(base.__module__.startswith("pandas") for base in kind.__mro__)
    is_masked = issubclass(kind, np.ma.MaskedArray)
    return is_masked or _is_arrow(kind) or (is_pandas and hasattr(kind, "isna"))


def _is_arrow(kind: type) -> bool:
    return hasattr(kind, "__arrow_c_array__") or hasattr(kind, "__arrow_c_stream__")


def _stack(items: Sequence[Any]) -> np.ndarray:
    """NumPy makes floats of integers that lie beside a float, or are signed and unsigned."""
    array = np.asarray(items)
    if array.dtype.kind in "OSU":
        return _mark_text_gaps(array, items)
    if array.dtype != np.float64 or not _reaches_limit(array):
        return array
    if all(isinstance(item, np.ndarray) and item.dtype.kind == "f" for item in items):
        return array
    as_python = np.frompyfunc(lambda item: item.item() if hasattr(item, "item") else item, 1, 1)
    numbers: NDArray[np.object_] = as_python(np.array(items, dtype=object))
    gaps = np.isnan(array)
    if not gaps.all() and all(isinstance(number, int) for number in numbers[~gaps]):
        return mark_gaps(numbers, gaps) if gaps.any() else whole_numbers(numbers)
    is_exact = (gaps | (numbers == array.astype(object))).all()
    return array if is_exact else mark_gaps(numbers, gaps)


def _mark_text_gaps(array: np.ndarray, items: Sequence[Any]) -> np.ndarray:
    """Among text, a NaN or pandas' NA becomes None. NumPy would spell the NaN as 'nan'."""
    if array.dtype.hasobject:
        kinds = set(map(type, array.flat))
        has_text = any(issubclass(kind, str | bytes) for kind in kinds)
        if not has_text or kinds <= {str, bytes, type(None)}:
            return array
    elif not (array == array.dtype.type("nan")).any():
        return array
    is_gap = np.vectorize(_is_nan, otypes=[bool])
    return mark_gaps(array, is_gap(np.array(items, dtype=object)))


def _is_nan(item: Any) -> bool:
    if isinstance(item, float | np.floating):
        return bool(np.isnan(item))
    return is_instance(item, "pandas.api.typing", "NAType")


def _reaches_limit(floats: NDArray[np.float64]) -> bool:
    least, greatest = (end.reduce(floats, None, initial=0) for end in (np.fmin, np.fmax))
    return bool(max(-least, greatest) >= FLOATS_EXACT_TO)


def _from_pandas(name: str, column: Any) -> np.ndarray:
    dtype = column.dtype
    if is_instance(dtype, "pandas", "ArrowDtype"):
        from workers.data.arrow import convert_if_lossy

        if (array := convert_if_lossy(name, column.__arrow_array__())) is not None:
            return array
    elif is_instance(dtype, "pandas", "CategoricalDtype"):
        if len(dtype.categories) and dtype.categories.dtype.kind in "biu":
            return mark_gaps(np.asarray(dtype.categories)[column.codes], column.codes < 0)
    elif dtype.kind in "biu" and (gaps := np.asarray(column.isna())).any():
        plain = dtype.subtype if is_instance(dtype, "pandas", "SparseDtype") else dtype.numpy_dtype
        values = np.zeros(len(column), plain)
        values[~gaps] = column[~gaps]
        return mark_gaps(values, gaps)
    array = np.asarray(column)
    return mark_gaps(array, np.asarray(column.isna())) if array.dtype.hasobject else array
