"""One face for every kind of data: a length, and named arrays for an array of row numbers."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.readers.mapped import MappedArray, mapped_column

Arrays = dict[str, NDArray[Any]]

_ROW_BY_ROW = "If it gives one row at a time, wrap it in workers.readers.from_rows(data)."


class Dataset(ABC):
    """Picklable rows. A batch is made of fresh, writable, C-contiguous arrays."""

    @property
    def columns(self) -> Arrays | None:
        """The whole columns, where all of them are in memory."""
        return None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, indices: NDArray[np.int64]) -> Arrays: ...


class Columns(Dataset):
    """Named arrays of one length, in memory or memory-mapped."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        arrays = _as_arrays(columns)
        self._length = _common_length(arrays)
        self._columns = {name: mapped_column(array) or array for name, array in arrays.items()}

    @property
    def columns(self) -> Arrays | None:
        held = {name: c for name, c in self._columns.items() if isinstance(c, np.ndarray)}
        return held if len(held) == len(self._columns) else None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, indices: NDArray[np.int64]) -> Arrays:
        return {
            name: _gather(column.open() if isinstance(column, MappedArray) else column, indices)
            for name, column in self._columns.items()
        }


class Batches(Dataset):
    """An object of the user's that gives a mapping for an array of row numbers."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._length = len(source)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, indices: NDArray[np.int64]) -> Arrays:
        batch = self._fetch(indices)
        # The source may hand out its own storage, and a transform may write to its batch.
        arrays = {name: np.array(array, order="C") for name, array in _as_arrays(batch).items()}
        if (length := _common_length(arrays)) != len(indices):
            raise ValueError(
                f"{type(self._source).__name__} gave {length} rows for {len(indices)} indices. "
                + _ROW_BY_ROW
            )
        return arrays

    def _fetch(self, indices: NDArray[np.int64]) -> Mapping[str, Any]:
        kind = type(self._source).__name__
        try:
            batch = self._source[indices]
        except TypeError as error:
            error.add_note(f"{kind} was asked for an array of row numbers. {_ROW_BY_ROW}")
            raise
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"{kind}[indices] gave a {type(batch).__name__}, not a mapping of name to array. "
                + _ROW_BY_ROW
            )
        return batch


class Rows(Batches):
    """An object of the user's that gives one row at a time, as PyTorch's data sets do."""

    def __init__(self, source: Any, names: Sequence[str]) -> None:
        super().__init__(source)
        self._names = tuple(names)

    def _fetch(self, indices: NDArray[np.int64]) -> Mapping[str, Any]:
        rows = [self._named(self._source[index]) for index in indices.tolist()]
        return {name: [np.asarray(row[name]) for row in rows] for name in rows[0]}

    def _named(self, row: Any) -> Mapping[str, Any]:
        if isinstance(row, Mapping):
            return row
        fields = row if isinstance(row, tuple | list) else (row,)
        if len(fields) != len(self._names):
            raise ValueError(
                f"A row has {len(fields)} fields, but the names are {self._names}. "
                "Give one name for each: workers.readers.from_rows(data, names=[...])."
            )
        return dict(zip(self._names, fields, strict=True))


def from_rows(data: Any, names: Sequence[str] = ("x", "y")) -> Dataset:
    """Adapt a data set whose `data[i]` is one row: a mapping, or a tuple that `names` labels."""
    return Rows(data, names)


def as_dataset(data: Any) -> Dataset:
    """Whatever `Job` accepts as data, as a `Dataset`. Arrays in memory are not copied."""
    dataset = _adapt(data)
    if len(dataset) == 0:
        raise ValueError("The data has no rows.")
    return dataset


def _adapt(data: Any) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str | os.PathLike):
        from workers.readers.files import read

        return Columns(read(data))
    if _is_instance(data, "datasets", "DatasetDict"):
        raise TypeError(f"The data holds the splits {list(data)}. Pick one, as in data['train'].")
    if isinstance(data, Mapping):
        return Columns(data)
    if _is_instance(data, "pandas", "DataFrame"):
        if not data.columns.is_unique:
            repeated = data.columns[data.columns.duplicated()][0]
            raise ValueError(f"The DataFrame has several columns named {repeated!r}. Rename them.")
        return Columns({str(name): _from_series(column) for name, column in data.items()})
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        return from_rows(data)
    is_indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not is_indexable or isinstance(data, np.ndarray | list | tuple):
        raise TypeError(
            f"A {type(data).__name__} cannot be used as data. Give a mapping of name to array "
            "({'x': x, 'y': y}), a path, a DataFrame, or an object with __len__ and __getitem__. "
            "For a list of pairs, use workers.readers.from_rows(data)."
        )
    return from_rows(data) if _is_instance(data, "torch.utils.data", "Dataset") else Batches(data)


def _from_series(column: Any) -> NDArray[Any]:
    """Missing text is None, as in a file, whichever of its marks pandas has used."""
    array: NDArray[Any] = column.to_numpy()
    return np.where(column.isna(), np.array(None), array) if array.dtype.hasobject else array


def _is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: no value has a class whose library was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _as_arrays(columns: Mapping[str, Any]) -> Arrays:
    arrays = {}
    for name, values in columns.items():
        if not isinstance(name, str):
            raise TypeError(f"Column names must be strings, not {name!r}.")
        try:
            arrays[name] = np.asarray(values)
        except ValueError as error:
            raise ValueError(
                f"The rows of column {name!r} differ in shape. Pad them to one shape."
            ) from error
        if arrays[name].ndim == 0:
            raise ValueError(
                f"Column {name!r} is a single {type(values).__name__}, not an array of rows."
            )
    return arrays


def _common_length(arrays: Arrays) -> int:
    if not arrays:
        raise ValueError("The data has no columns.")
    lengths = {len(array) for array in arrays.values()}
    if len(lengths) > 1:
        found = ", ".join(f"{name!r} has {len(array):,}" for name, array in arrays.items())
        raise ValueError(f"Columns must have the same number of rows, but {found}.")
    return lengths.pop()


def _gather(array: NDArray[Any], indices: NDArray[np.int64]) -> NDArray[Any]:
    # take() is the quicker, but it first copies the whole of an array that is strided or unaligned.
    if array.flags.c_contiguous and array.flags.aligned:
        return array.take(indices, axis=0)
    return np.ascontiguousarray(array[indices])
