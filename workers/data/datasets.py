"""Every kind of data as a `Dataset`: a length, and named arrays for an array of row numbers."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from tapes.devices.threads import pool
from tapes.kernels import take_rows
from workers.data import ragged
from workers.data.columns import Arrays, as_arrays, count_rows, from_frame, is_instance
from workers.data.formats.files import read
from workers.data.gaps import dtype_with_gaps, mark_gaps
from workers.data.mapped import MappedArray, mapped_column
from workers.data.rows import Names, check_stackable, collate, collate_ids, id_dtypes, name_fields
from workers.data.source import Dataset as Dataset
from workers.data.streams import is_stream_source, stream

_THREADED_BYTES = 1 << 18  # of a batch's column
_ROW_BY_ROW = "If it gives one row at a time, wrap it in workers.readers.from_rows(data)."


class Columns(Dataset):
    """Named arrays of one length, in memory or memory-mapped, and columns of lists."""

    runs_users_code = False

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._lists = {
            name: ragged.checked(name, column)
            for name, column in columns.items()
            if isinstance(column, ragged.Ragged)
        }
        # Among the arrays, a column of lists stands as the numbers of its rows.
        columns = {**columns, **{n: np.arange(len(c.offsets)) for n, c in self._lists.items()}}
        # The gaps of a masked map are marked a batch at a time, so that it is never loaded whole.
        self._gaps = {
            name: (np.asarray(column.mask), dtype_with_gaps(column.data, column.mask))
            for name, column in columns.items()
            if isinstance(column, np.ma.MaskedArray) and column.mask.ndim
            if mapped_column(column.data)
        }
        arrays = as_arrays({**columns, **{name: columns[name].data for name in self._gaps}})
        self.length = count_rows(arrays)
        self._columns = {name: mapped_column(array) or array for name, array in arrays.items()}

    @property
    def columns(self) -> Arrays | None:
        held = {name: c for name, c in self._columns.items() if isinstance(c, np.ndarray)}
        return held if len(held) == len(self._columns) and not self._lists else None

    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]:
        batch: dict[str, Any] = {
            name: _gather(column.open() if isinstance(column, MappedArray) else column, indices)
            for name, column in self._columns.items()
        }
        for name, (gaps, dtype) in self._gaps.items():
            batch[name] = mark_gaps(batch[name], gaps[indices], dtype)
        for name, column in self._lists.items():
            batch[name] = ragged.take(column, batch[name])
        return batch


class BatchedDataset(Dataset):
    """An object of the user's that gives a mapping for an array of row numbers."""

    def __init__(self, source: Any) -> None:
        self._source, self.length = source, len(source)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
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
        # The source may hand out its own storage, and a transform may write to its batch.
        arrays = {name: np.array(array, order="C") for name, array in as_arrays(batch).items()}
        if (length := count_rows(arrays)) != len(indices):
            raise ValueError(f"{kind} gave {length} rows for {len(indices)} indices. {_ROW_BY_ROW}")
        return arrays


class RowDataset(Dataset):
    """An object of the user's that gives one row at a time, as PyTorch's data sets do.

    State: whether a row's fields have been checked, and the cached dtypes of its id columns.
    """

    def __init__(self, source: Any, names: Names) -> None:
        self.source, self.length, self.names = source, len(source), tuple(names)
        self._is_checked = False

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        rows = [name_fields(self.source[index], self.names) for index in indices.tolist()]
        if not self._is_checked:
            for name, field in rows[0].items():
                check_stackable(name, field)
            self._is_checked = True
        batch = {name: collate(name, rows) for name in rows[0]}
        for name in self._id_dtypes.keys() & batch.keys():
            batch[name] = collate_ids(name, rows, self._id_dtypes[name])
        count_rows(batch)
        return batch

    @cached_property
    def _id_dtypes(self) -> dict[str, np.dtype[Any]]:
        """Only a source in memory can be scanned whole."""
        is_in_memory = isinstance(self.source, list | tuple)
        return id_dtypes(self.source, self.names) if is_in_memory else {}


def from_rows(data: Any, names: Names = ("x", "y")) -> Dataset:
    """Adapt a data set whose `data[i]` is one row: a mapping, or a tuple that `names` labels.

    Names nest as the tuples do: `[("user", "item"), "y"]` labels the rows `((user, item), y)`.
    """
    return RowDataset(data, names)


def as_dataset(data: Any) -> Dataset:
    """Whatever `Job` accepts as data, as a `Dataset`. Arrays in memory are not copied."""
    dataset = _adapt(data)
    if len(dataset) == 0:
        raise ValueError("The data has no rows.")
    return dataset


def _adapt(data: Any) -> Dataset:
    if isinstance(data, Dataset):
        return data
    if is_stream_source(data):
        return stream(data)
    if isinstance(data, str | os.PathLike):
        return Columns(read(data))
    if is_instance(data, "datasets", "DatasetDict"):
        raise TypeError(f"The data holds the splits {list(data)}. Pick one, as in data['train'].")
    if is_instance(data, "polars", "LazyFrame") or is_instance(data, "pyarrow.dataset", "Dataset"):
        raise TypeError(
            f"A {type(data).__name__} cannot be used as data. Give the folder or the list of its "
            "Parquet files, which are then streamed, or collect it into a table."
        )
    if isinstance(data, Mapping):
        return Columns(data)
    if is_instance(data, "pandas", "DataFrame"):
        return Columns(from_frame(data))
    if isinstance(data, np.ndarray) and data.dtype.names:
        return Columns({name: data[name] for name in data.dtype.names})
    if hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns"):
        from workers.data.arrow import from_table

        return Columns(from_table(data))
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        return from_rows(data)
    if is_instance(data, "torch.utils.data", "Dataset") and hasattr(data, "__len__"):
        return from_rows(data)
    if is_instance(data, "torch.utils.data", "DataLoader"):
        raise TypeError(
            "A DataLoader cannot be used as data, since the workers make the batches. Give its "
            "`dataset`, and pass its batch_size and collate_fn as the Job's batch_size and collate."
        )
    is_indexable = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if not is_indexable or isinstance(data, np.ndarray | list | tuple):
        raise TypeError(
            f"A {type(data).__name__} cannot be used as data. Give a mapping of name to array "
            "({'x': x, 'y': y}), a path, a DataFrame, or an object with __len__ and __getitem__. "
            "For a list of pairs, use workers.readers.from_rows(data)."
        )
    return BatchedDataset(data)


def _gather(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    # take() is the quicker, but it first copies the whole of an array that is strided or unaligned.
    if not (array.flags.c_contiguous and array.flags.aligned):
        return np.ascontiguousarray(array[indices])
    is_large = pool.wanted > 1 and len(indices) * array.strides[0] >= _THREADED_BYTES
    # The threaded kernel checks no bounds.
    if (
        not is_large
        or indices.dtype.kind != "i"
        or indices.min() < 0
        or indices.max() >= len(array)
    ):
        return array.take(indices, axis=0)
    rows: np.ndarray = take_rows(array.reshape(len(array), -1), indices)
    return rows.reshape(len(indices), *array.shape[1:])
