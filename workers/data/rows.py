"""Rows that come one at a time, as PyTorch's data sets give them, collated into columns."""

import warnings
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from workers.data.columns import to_array
from workers.data.gaps import FLOATS_EXACT_TO

Names: TypeAlias = "Sequence[str | Names]"

_INTEGERS = int, np.integer
_STACKABLE = np.ndarray, np.generic, int, float, str, list, tuple


def name_fields(row: Any, names: Names) -> Mapping[str, Any]:
    """A row as a flat mapping. `names` is nested as the row's tuples are."""
    if isinstance(row, Mapping):
        return row
    fields = row if isinstance(row, tuple | list) else (row,)
    if len(fields) != len(names):
        if hasattr(row, "_fields"):
            return dict(zip(row._fields, row, strict=True))
        raise ValueError(
            f"A row has {len(fields)} fields, but the names are {names}. "
            "Give one name for each: workers.readers.from_rows(data, names=[...])."
        )
    named: dict[str, Any] = {}
    for name, field in zip(names, fields, strict=True):
        named |= {name: field} if isinstance(name, str) else name_fields(field, name)
    return named


def collate(name: str, rows: Sequence[Mapping[str, Any]]) -> np.ndarray:
    """A new array of the field `name` of each row."""
    try:
        fields = [row[name] for row in rows]
    except KeyError:
        raise KeyError(f"Some rows have the field {name!r} and others lack it.") from None
    if all(isinstance(field, Mapping) for field in fields):
        return np.fromiter(fields, object, len(fields)).view(Records)
    # NumPy converts another library's tensor or image only on its own, not inside a list.
    return to_array(name, [f if isinstance(f, _STACKABLE) else _convert(name, f) for f in fields])


def _convert(name: str, field: Any) -> Any:
    """An object that is no array, such as a time or a mark for a gap, stays as it is."""
    array = to_array(name, field)
    return field if array.dtype.hasobject and not array.ndim else array


class Records(np.ndarray[Any, np.dtype[np.object_]]):
    """A column of mappings. A number picks a row, and a key collates that field as PyTorch does."""

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        rows = self.tolist()
        if key not in rows[0]:
            raise KeyError(key)
        check_stackable(key, rows[0][key])
        return collate(key, rows)

    def __setitem__(self, key: Any, values: Any) -> None:
        if isinstance(key, str):  # into new mappings, as the old ones are the data set's own
            rows = [{**row, key: value} for row, value in zip(self, values, strict=True)]
            key, values = ..., np.fromiter(rows, object, len(rows))
        super().__setitem__(key, values)

    def __contains__(self, key: object) -> bool:
        return key in self.keys() if isinstance(key, str) else super().__contains__(key)

    def keys(self) -> KeysView[str]:
        first: Mapping[str, Any] = self[0]
        return first.keys()

    def items(self) -> Iterator[tuple[str, np.ndarray]]:
        return ((key, self[key]) for key in self.keys())


def check_stackable(name: str, field: Any) -> None:
    """PyTorch makes a column of each part of a tuple or list, where NumPy makes a row of them."""
    if not isinstance(field, tuple | list):
        return
    arrays = [part for part in field if hasattr(part, "shape") or isinstance(part, Mapping)]
    advice = (
        "For a column of each part, give each a key of its own in a dict, or name them as in "
        "workers.readers.from_rows(data, names=[('a', 'b'), 'y']). For one column, make the "
        "field one array, with np.array() or np.stack()."
    )
    holds = f"Column {name!r} holds a {type(field).__name__} of {len(field)} parts in each row"
    if isinstance(field, tuple) and arrays:
        raise ValueError(f"{holds}, but a column is one array. {advice}")
    if isinstance(field, tuple) or any(getattr(part, "shape", ()) for part in arrays):
        warnings.warn(
            f"{holds}. They are stacked row by row, where PyTorch would keep them apart. {advice}",
            stacklevel=2,
        )


def id_dtypes(rows: Sequence[Any], names: Names) -> dict[str, np.dtype[Any]]:
    """The dtype of each column with integers past 2**53, which a batch alone could not tell."""
    dtypes = {}
    for name, first in name_fields(rows[0], names).items():
        if not (_is_gap(first) or isinstance(first, _INTEGERS)) or _are_small(rows, names, name):
            continue
        fields = [name_fields(row, names).get(name) for row in rows]
        if any(isinstance(f, _INTEGERS) and abs(int(f)) > FLOATS_EXACT_TO for f in fields):
            dtypes[name] = to_array(name, fields).dtype
    return dtypes


def _are_small(rows: Sequence[Any], names: Names, name: str) -> bool:
    """Whether a column surely has no number past 2**53. No Python code runs for each row."""
    fields: Iterable[Any] = rows
    for key in _keys_to(name, rows[0], names):
        fields = map(itemgetter(key), fields)
    try:
        return not (np.abs(np.fromiter(fields, np.float64, len(rows))) >= FLOATS_EXACT_TO).any()
    except (LookupError, OverflowError, TypeError, ValueError):  # The rows are not all alike.
        return False


def _keys_to(name: str, row: Any, names: Names) -> list[str | int]:
    """The subscripts that lead from a row to the field that `name_fields` calls `name`."""
    if isinstance(row, Mapping):
        return [name]
    if not isinstance(row, tuple | list):
        return []
    if len(row) != len(names):  # a named tuple
        return [list(name_fields(row, names)).index(name)]
    for place, (inner, field) in enumerate(zip(names, row, strict=True)):
        if not isinstance(inner, str) and name in name_fields(field, inner):
            return [place, *_keys_to(name, field, inner)]
    return [names.index(name)]


def collate_ids(name: str, rows: Sequence[Mapping[str, Any]], dtype: np.dtype[Any]) -> np.ndarray:
    return np.array([None if _is_gap(row[name]) else row[name] for row in rows], dtype)


def _is_gap(field: Any) -> bool:
    return field is None or (isinstance(field, float) and np.isnan(field))
