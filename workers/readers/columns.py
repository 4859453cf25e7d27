"""Any column as a NumPy array, with no bit and no gap lost. Python objects stay as they are."""

import sys
from collections import deque
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.readers.gaps import FLOATS_EXACT_TO, mark_gaps, whole_numbers


def to_array(name: str, values: Any) -> NDArray[Any]:
    """The column `name`, or one row of it. An array that needs no change is not copied."""
    if isinstance(values, np.ma.MaskedArray):
        return mark_gaps(values.data, np.ma.getmask(values))
    if isinstance(values, np.ndarray | np.generic | int | float | str | bytes):
        return np.asarray(values)
    if isinstance(values, list | tuple | deque):
        return _from_sequence(name, values)
    if is_instance(values, "pandas", "DataFrame"):  # several columns as one matrix
        matrix = np.asarray(values)
        if matrix.dtype == np.float64 and _reaches_limit(matrix):
            return _stack([to_array(name, column) for _, column in values.items()]).T
        return matrix
    if is_instance(values, "pandas", "MultiIndex"):
        return np.asarray(values)
    if is_instance(values, "pandas", "Series") or is_instance(values, "pandas", "Index"):
        return _from_pandas(name, values.array)
    if is_instance(values, "pandas.api.extensions", "ExtensionArray"):
        return _from_pandas(name, values)
    if _is_arrow(type(values)):
        from workers.readers.arrow import correct_conversion

        if (array := correct_conversion(name, values)) is not None:
            return array
    return np.asarray(values)


def from_frame(frame: Any) -> dict[str, NDArray[Any]]:
    """A DataFrame's columns. Missing text is None, as in a file, whichever mark pandas has used."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"The DataFrame has several columns named {repeated!r}. Rename them.")
    columns = {}
    for label, column in frame.items():
        array = to_array(name := str(label), column)
        has_objects = array.dtype.hasobject
        columns[name] = mark_gaps(array, np.asarray(column.isna())) if has_objects else array
    return columns


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: no value has a class whose library was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _from_sequence(name: str, items: Sequence[Any]) -> NDArray[Any]:
    try:
        if not _may_hide_gaps(items):
            return _stack(items)
        # A masked scalar has no type, so it takes that of the other rows.
        gaps = np.array([item is np.ma.masked for item in items])
        rows = [to_array(name, item) for item in items if item is not np.ma.masked]
        return mark_gaps(_stack(rows or [np.array(np.nan)])[(~gaps).cumsum() - 1], gaps)
    except ValueError as error:
        raise ValueError(
            f"The rows of column {name!r} differ in shape. Pad them to one shape."
        ) from error


def _may_hide_gaps(items: Sequence[Any]) -> bool:
    """Whether there is an array, at any depth, whose gaps `np.asarray` would not see."""
    kinds = set(map(type, items))
    if any(issubclass(kind, np.ma.MaskedArray) or _is_typed_column(kind) for kind in kinds):
        return True
    if not any(issubclass(kind, list | tuple) for kind in kinds):
        return False
    nested = (item for item in items if isinstance(item, list | tuple))
    return _may_hide_gaps(list(chain.from_iterable(nested)))


def _is_typed_column(kind: type) -> bool:
    return _is_arrow(kind) or (kind.__module__.startswith("pandas") and hasattr(kind, "isna"))


def _is_arrow(kind: type) -> bool:
    return hasattr(kind, "__arrow_c_array__") or hasattr(kind, "__arrow_c_stream__")


def _stack(items: Sequence[Any]) -> NDArray[Any]:
    """NumPy makes floats of integers that lie beside a float, or are signed and unsigned."""
    array = np.asarray(items)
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


def _reaches_limit(floats: NDArray[np.float64]) -> bool:
    least, greatest = (end.reduce(floats, None, initial=0) for end in (np.fmin, np.fmax))
    return bool(max(-least, greatest) >= FLOATS_EXACT_TO)


def _from_pandas(name: str, column: Any) -> NDArray[Any]:
    dtype = column.dtype
    if is_instance(dtype, "pandas", "ArrowDtype"):
        from workers.readers.arrow import correct_conversion

        if (array := correct_conversion(name, column.__arrow_array__())) is not None:
            return array
    elif is_instance(dtype, "pandas", "CategoricalDtype"):
        if len(dtype.categories) and dtype.categories.dtype.kind in "biu":
            return mark_gaps(np.asarray(dtype.categories)[column.codes], column.codes < 0)
    elif dtype.kind in "biu" and (gaps := np.asarray(column.isna())).any():
        plain = dtype.subtype if is_instance(dtype, "pandas", "SparseDtype") else dtype.numpy_dtype
        values = np.zeros(len(column), plain)
        values[~gaps] = column[~gaps]
        return mark_gaps(values, gaps)
    return np.asarray(column)
