"""The one schema of a stream's files, and its blocks as NumPy arrays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from workers.data.arrow import VARYING_LISTS, split, to_ragged
from workers.data.gaps import mark_gaps
from workers.data.ragged import Column
from workers.system.urls import Location

_SHARED_TEXTS = 1 << 15
_PLAIN = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}


def plain_type(kind: Any) -> Any:
    """A type without what differs between writers, such as the width of its offsets."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, VARYING_LISTS):
        return pa.list_(plain_type(kind.value_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    return kind if isinstance(kind, pa.BaseExtensionType) else _PLAIN.get(kind, kind)


def common_types(files: Mapping[Location, Mapping[str, Any]]) -> dict[str, Any]:
    """Each column's type. The file that differs from most others is the one that is named."""
    names = Counter(frozenset(types) for types in files.values()).most_common(1)[0][0]
    model = next(location for location, types in files.items() if types.keys() == names)
    advice = (
        "Write it again, or leave the column out: with --ignore, or in Python with "
        "workers.readers.stream(..., columns=)."
    )
    for location, types in files.items():
        if odd := sorted(types.keys() ^ names):
            has, model_has = ("lacks", "has") if odd[0] in names else ("has", "lacks")
            raise ValueError(
                f"{location} has another schema: it {has} the column {odd[0]!r}, which {model} "
                f"{model_has}. {advice}"
            )
    common = {}
    for name in files[model]:
        kinds = {location: types[name] for location, types in files.items()}
        known = {location: kind for location, kind in kinds.items() if not _is_blank(kind)}
        common[name] = usual = Counter((known or kinds).values()).most_common(1)[0][0]
        for location, kind in known.items():
            if kind != usual:
                like = next(other for other in known if known[other] == usual)
                raise ValueError(
                    f"{location} has another schema: its column {name!r} holds {kind}, and that "
                    f"of {like} holds {usual}. {advice}"
                )
    return common


def _is_blank(kind: Any) -> bool:
    """pandas gives no type to a column that has only nulls or empty lists."""
    return bool(pa.types.is_null(kind.value_type if pa.types.is_list(kind) else kind))


def conform(table: Any, schema: Any) -> Any:
    """A file's block, with the stream's columns and types."""
    columns = [table.column(name) for name in schema.names]
    return pa.Table.from_arrays(columns, schema=schema)  # which casts them


def to_columns(gap_dtypes: Mapping[str, np.dtype[Any]], table: Any) -> dict[str, Column]:
    """`gap_dtypes` has the whole-number columns with a null in any block of the stream."""
    columns: dict[str, Column] = {}
    for name, chunks in zip(table.column_names, table.columns, strict=True):
        column = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
        if pa.types.is_list(column.type):
            columns[name] = to_ragged(name, column)
            continue
        if pa.types.is_string(column.type):
            columns[name] = _texts(column)
            continue
        values, gaps = split(name, column, 0)
        if gaps is not None or name in gap_dtypes:
            gaps = np.zeros(values.shape, bool) if gaps is None else gaps
            values = mark_gaps(values, gaps, gap_dtypes.get(name, np.dtype(object)))
        columns[name] = values
    return columns


def _texts(column: Any) -> np.ndarray:
    """One object for each text, mostly in all blocks, so that a batch has few to hash."""
    encoded = column.dictionary_encode(null_encoding="encode")
    words = encoded.dictionary.to_numpy(zero_copy_only=False)
    if len(words) <= _SHARED_TEXTS // 4:
        words = np.fromiter(map(_shared, words), object, len(words))
    texts: np.ndarray = words.take(encoded.indices.to_numpy())
    return texts


@lru_cache(_SHARED_TEXTS)
def _shared(text: str | None) -> str | None:
    return text


def require_readable(names: Sequence[str], types: Mapping[str, Any]) -> None:
    for name in names:
        kind = types[name]
        kind = kind.value_type if pa.types.is_list(kind) else kind
        while pa.types.is_fixed_size_list(kind):
            kind = kind.value_type
        if pa.types.is_nested(kind):
            raise ValueError(
                f"Column {name!r} holds {types[name]}. Flatten it, or name the columns to use: "
                "workers.readers.stream(..., columns=)."
            )
