"""Arrow columns as NumPy arrays, whether from a Parquet file or from memory."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from workers.data.gaps import FLOATS_EXACT_TO, mark_gaps, whole_numbers
from workers.data.ragged import Column, Ragged, from_lengths

_Masked = tuple[np.ndarray, NDArray[np.bool_] | None]  # values, and the gaps among them
VARYING_LISTS = pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType
_LISTS = *VARYING_LISTS, pa.FixedSizeListType
_TEXTS = pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()


def from_table(data: Any) -> dict[str, Column]:
    """The columns of an Arrow table, or of any table that exports to Arrow."""
    table = pa.table(data)
    return {
        name: to_ragged(name, table[name].combine_chunks())
        if _has_uneven_lists(table[name])
        else from_chunks(name, table[name].type, table[name].chunks, len(table))
        for name in data_columns(table.schema)
    }


def _has_uneven_lists(column: Any) -> bool:
    if not isinstance(column.type, VARYING_LISTS):
        return False
    return bool(column.null_count or len(pc.list_value_length(column).unique()) > 1)


def to_ragged(name: str, column: Any) -> Ragged:
    """A null list is an empty one. Whole numbers beside a null become Python integers and None."""
    items = column.flatten()
    if pa.types.is_string(items.type):  # one Python object for each distinct text
        items = items.dictionary_encode()
    values, gaps = split(name, items, 0)
    lengths = pc.list_value_length(column).fill_null(0).to_numpy()
    return from_lengths(
        values if gaps is None else mark_gaps(values, gaps, np.dtype(object)), lengths
    )


def data_columns(schema: Any) -> list[str]:
    if len(set(names := schema.names)) < len(names):
        raise ValueError("Several columns have one name. Rename them.")
    # pandas stores an unnamed index, which is no part of the data, as such a column.
    return [name for name in names if not name.startswith("__index_level_")]


def from_chunks(name: str, kind: Any, chunks: Iterable[Any], rows: int) -> np.ndarray:
    """A column of `rows` rows. Lists of one length become a matrix.

    Numbers are converted as their chunks arrive, so that the column is held only once.
    """
    if not rows:
        return np.empty(0)
    if not pa.types.is_primitive(_leaf(kind)):  # its dtype or its dictionary depends on every row
        whole = pa.chunked_array(list(chunks))
        chunks = whole.chunks if whole.num_chunks == 1 else [whole.combine_chunks()]
    values, gaps, start = np.empty(0), None, 0
    for chunk in filter(len, chunks):
        part, its_gaps = split(name, chunk, start)
        if len(part) == rows:
            values, gaps = part, its_gaps
        else:
            if not start:
                values = np.empty((rows, *part.shape[1:]), part.dtype)
            if part.shape[1:] != values.shape[1:]:
                raise _uneven(name, start)
            values[start : start + len(part)] = part
            if its_gaps is not None:
                gaps = np.zeros(values.shape, bool) if gaps is None else gaps
                gaps[start : start + len(part)] = its_gaps
        start += len(part)
    if start != rows:
        raise ValueError(f"Column {name!r} has {start:,} of {rows:,} rows. It is damaged.")
    return values if gaps is None else mark_gaps(values, gaps)


def convert_if_lossy(name: str, data: Any) -> np.ndarray | None:
    """A column in memory, where `np.asarray` would lose its shape, its gaps or bits of its ids.

    None otherwise. Unlike a file's column, one in memory may hold any Python objects.
    """
    column = pa.chunked_array([pa.array(data)] if hasattr(data, "__arrow_c_array__") else data)
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    if isinstance(kind, pa.FixedShapeTensorType) or (is_whole and column.null_count):
        return from_chunks(name, column.type, column.chunks, len(column))
    if pa.types.is_nested(kind) and _loses_bits(column.combine_chunks()):
        return np.fromiter(column.to_pylist(), object, len(column))
    return None


def _loses_bits(column: Any) -> bool:
    if pa.types.is_struct(column.type):
        return any(map(_loses_bits, column.flatten()))
    if isinstance(column.type, _LISTS):
        return _loses_bits(column.values)
    return bool(pa.types.is_integer(column.type) and column.null_count and _is_large(column))


def _is_large(numbers: Any) -> bool:
    ends = pc.min_max(numbers).as_py().values()
    return any(abs(end or 0) > FLOATS_EXACT_TO for end in ends)


def _leaf(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return _leaf(kind.storage_type)
    return _leaf(kind.value_type) if isinstance(kind, _LISTS) else kind


def split(name: str, column: Any, first_row: int, per_row: int = 1) -> _Masked:
    """The values and gaps of a chunk that starts at `first_row` and has `per_row` items a row."""
    kind = column.type
    if isinstance(kind, pa.FixedShapeTensorType):
        values, gaps = split(name, column.storage, first_row, per_row)
        return _as_tensors(values, kind), None if gaps is None else _as_tensors(gaps, kind)
    if isinstance(kind, pa.BaseExtensionType) and pa.types.is_nested(kind.storage_type):
        return split(name, column.storage, first_row, per_row)
    if pa.types.is_dictionary(kind):
        if not len(column.dictionary) or kind.value_type not in _TEXTS:
            return split(name, column.dictionary_decode(), first_row, per_row)
        words = np.append(column.dictionary.to_numpy(zero_copy_only=False), np.array(None))
        return words[column.indices.cast(pa.int64()).fill_null(-1).to_numpy()], None
    if isinstance(kind, _LISTS):
        lengths = pc.list_value_length(column).fill_null(-1).to_numpy()
        if (uneven := np.flatnonzero((lengths != lengths[:1]) | (lengths < 0))).size:
            raise _uneven(name, first_row + int(uneven[0]) // per_row)
        length = int(lengths.max(initial=0))
        values, gaps = split(name, column.flatten(), first_row, per_row * length)
        shape = (len(column), length, *values.shape[1:])
        return values.reshape(shape), None if gaps is None else gaps.reshape(shape)
    if pa.types.is_nested(kind):
        raise ValueError(f"Column {name!r} holds {kind}. Flatten it, or pass --ignore {name!r}.")
    if pa.types.is_decimal(kind):
        return _decimals(column)
    if column.null_count and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        filled = column.fill_null(False if pa.types.is_boolean(kind) else 0)
        return filled.to_numpy(zero_copy_only=False), _gaps(column)
    return column.to_numpy(zero_copy_only=False), None


def _gaps(column: Any) -> NDArray[np.bool_] | None:
    return column.is_null().to_numpy(zero_copy_only=False) if column.null_count else None


def _decimals(column: Any) -> _Masked:
    """Floats, unless they are whole and too large for that: databases export ids as decimals."""
    if column.type.precision - column.type.scale > 15 and _is_large(column):
        with suppress(pa.ArrowInvalid):  # raised at a fraction
            digits = column.cast(pa.decimal256(76, 0)).cast(pa.string()).fill_null("0")
            numbers = np.fromiter(map(int, digits.to_pylist()), object, len(column))
            return whole_numbers(numbers), _gaps(column)
    return column.cast(pa.float64()).to_numpy(zero_copy_only=False), None


def _as_tensors(flat: np.ndarray, kind: Any) -> np.ndarray:
    """The type gives the shape as stored, and which stored axis each axis of the tensor is."""
    axes = kind.permutation or range(len(kind.shape))
    return flat.reshape(len(flat), *kind.shape).transpose(0, *(axis + 1 for axis in axes))


def _uneven(name: str, row: int) -> ValueError:
    return ValueError(
        f"The list in row {row + 1:,} of column {name!r} is missing, or not as long as the first. "
        f"Pad the lists, or pass --ignore {name!r}. workers.readers.stream takes any lists."
    )
