"""From the footers of Parquet files to a stream: its schema, its dtypes and its blocks."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from workers.data.arrow import data_columns
from workers.data.formats.files import naming
from workers.data.formats.table import some_of
from workers.data.gaps import FLOATS_EXACT_TO
from workers.data.streams import schema
from workers.data.streams.blocks import RowBlock
from workers.data.streams.dataset import Stream, StreamContents
from workers.data.streams.files import File, column_chunks, naming_damage, open_parquet, read_footer
from workers.data.streams.listing import Listed, list_files, partitions
from workers.data.streams.reader import BlockReader
from workers.system.urls import filesystem, retrying

# These two decide the order of rows, so they must never change.
_BLOCK_BYTES = 1 << 22
_MOST_BLOCK_ROWS = 1 << 16

_FOOTERS_AT_ONCE = 8

_Statistics: TypeAlias = tuple[bool, list[Any]]  # whether a column has nulls, and its ends


class Survey(NamedTuple):
    """What is kept of a footer, which can be large."""

    file: File
    types: dict[str, Any]
    groups: list[int]  # the rows of each row group
    nbytes: Counter[str]  # about how much each column takes in memory
    statistics: dict[str, _Statistics]  # of the columns of whole numbers, where they are known


class Footers:
    """A source's files, surveyed once for any number of streams of their columns.

    `types` has every file's columns, as in the first that has each. A stream compares the files.
    """

    def __init__(self, source: Any, columns: Sequence[str] | None = None) -> None:
        """With `columns`, no others are surveyed."""
        listed = list_files(source)
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as threads:
            surveys = threads.map(partial(survey_file, columns=columns), listed, partitions(listed))
            # Spark and Dask write files without rows, and Dask's may have other types.
            self._surveys = [each for each in surveys if each.file.rows]
        if not self._surveys:
            raise ValueError(f"{source} has no rows of data.")
        self.source = source
        self.types: dict[str, Any] = {}
        for survey in self._surveys:
            self.types |= {n: kind for n, kind in survey.types.items() if n not in self.types}

    def require_alike(self, columns: Sequence[str]) -> None:
        """Name the file that differs from most in these columns, even by having one more."""
        schema.common_types(
            {
                each.file.location: {n: each.types[n] for n in columns if n in each.types}
                for each in self._surveys
            }
        )

    def stream(self, columns: Sequence[str] | None) -> Stream:
        with ThreadPoolExecutor(_FOOTERS_AT_ONCE) as threads:
            return _stream_of(list(threads.map(partial(_narrowed, columns), self._surveys)))


def _stream_of(surveys: list[Survey]) -> Stream:
    types = schema.common_types({each.file.location: each.types for each in surveys})
    names = list(types)
    if not names:
        raise ValueError("The data has no columns.")
    schema.require_readable(names, types)
    gap_dtypes = {}
    for name in filter(lambda name: _is_whole(types[name]), names):
        found = [each.statistics[name] for each in surveys]
        ends = [end for _, some in found for end in some] or [0]
        is_large = max(map(abs, ends)) > FLOATS_EXACT_TO
        if pa.types.is_decimal(types[name]):
            types[name] = _type_for_ids(min(ends), max(ends)) if is_large else pa.float64()
        if _is_whole(types[name]) and any(has_nulls for has_nulls, _ in found):
            gap_dtypes[name] = np.dtype(object if is_large else np.float64)
    types |= {name: pa.float64() for name in names if pa.types.is_decimal(types[name])}

    files = [each.file for each in surveys]
    nbytes = sum(each.nbytes[name] for each in surveys for name in names)
    row_bytes = max(nbytes // sum(file.rows for file in files), 1)
    block_rows = min(max(_BLOCK_BYTES // row_bytes, 1), _MOST_BLOCK_ROWS)
    reader = BlockReader(files, pa.schema({name: types[name] for name in names}))
    convert = partial(schema.to_columns, gap_dtypes)
    return StreamContents(reader, _blocks(surveys, block_rows), convert).stream()


def _blocks(surveys: list[Survey], most_rows: int) -> list[RowBlock]:
    """Each row group is cut into blocks of about one size."""
    blocks = []
    for file, survey in enumerate(surveys):
        for group, rows in enumerate(survey.groups):
            size = -(-rows // -(-rows // most_rows)) if rows else 1
            for first in range(0, rows, size):
                blocks.append(RowBlock(file, group, rows, size, first, min(first + size, rows)))
    return blocks


def survey_file(
    listed: Listed, partition: dict[str, Any], columns: Sequence[str] | None = None
) -> Survey:
    with naming_damage(listed.location):
        return retrying(partial(_survey, listed, partition, columns), listed.location)


def _survey(listed: Listed, partition: dict[str, Any], columns: Sequence[str] | None) -> Survey:
    location = listed.location
    metadata, size, checksum = read_footer(location)
    stored = open_parquet(pa.BufferReader(b""), metadata).schema_arrow
    with naming(location):
        types = {name: schema.plain_type(stored.field(name).type) for name in data_columns(stored)}
    partition = {name: value for name, value in partition.items() if name not in types}
    types |= {name: value.type for name, value in partition.items()}
    rows = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
    file = File(location, listed.name, size, checksum, sum(rows), partition)

    nbytes = Counter(dict.fromkeys(partition, 8 * file.rows))
    statistics: dict[str, _Statistics]
    statistics = {name: (True, []) for name, kind in types.items() if pa.types.is_null(kind)}
    for name, value in partition.items():
        statistics[name] = (False, [value.as_py()]) if value.is_valid else (True, [])
    wanted = set(types if columns is None else columns) & types.keys() - partition.keys()
    names = [field.name for field in stored for _ in range(_leaves(field.type))]
    leaves = [leaf for leaf, name in enumerate(names) if name in wanted]
    for leaf, chunks in column_chunks(metadata, size, leaves).items():
        name = names[leaf]
        nbytes[name] += sum(max(8 * c.num_values, c.total_uncompressed_size) for c in chunks)
        if _is_whole(types[name]) and (found := _statistics(chunks)):
            statistics[name] = found
    return Survey(file, types, rows, nbytes, statistics)


def _narrowed(columns: Sequence[str] | None, survey: Survey) -> Survey:
    """Only those columns. Statistics that the footer lacks are read, and kept in `survey` too."""
    file, types = survey.file, survey.types
    if columns is not None:
        if absent := [name for name in columns if name not in types]:
            raise ValueError(
                f"{file.location} has no column {absent[0]!r}. Its columns are {some_of(types)}."
            )
        types = {name: types[name] for name in columns}
    for name, kind in types.items():
        if _is_whole(kind) and name not in survey.statistics:
            with naming_damage(file.location):
                survey.statistics[name] = retrying(partial(_scan, file, name), file.location)
    return survey._replace(types=types)


def _leaves(kind: Any) -> int:
    """How many of Parquet's columns hold one of Arrow's."""
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaves(kind.field(each).type) for each in range(kind.num_fields)) or 1


def _statistics(chunks: list[Any]) -> _Statistics | None:
    """None unless the footer tells."""
    nulls, ends = 0, []
    for chunk in filter(lambda chunk: chunk.num_values, chunks):
        if (found := chunk.statistics) is None or not found.has_null_count:
            return None
        if found.has_min_max:
            ends += [found.min, found.max]
        elif found.null_count < chunk.num_values:
            return None
        nulls += found.null_count
    return nulls > 0, [min(ends), max(ends)] if ends else []


def _scan(file: File, name: str) -> _Statistics:
    metadata, (store, path) = file.checked_metadata(), filesystem(file.location)
    nulls, ends = 0, []
    with store.open_input_file(path) as source:
        for batch in open_parquet(source, metadata).iter_batches(columns=[name]):
            nulls += batch[name].null_count
            ends += [end for end in pc.min_max(batch[name]).as_py().values() if end is not None]
    return nulls > 0, ends


def _is_whole(kind: Any) -> bool:
    """Whether a column's dtype depends on its nulls, or on how large its numbers are."""
    is_wide_decimal = pa.types.is_decimal(kind) and kind.precision - kind.scale > 15
    return bool(pa.types.is_integer(kind) or pa.types.is_boolean(kind) or is_wide_decimal)


def _type_for_ids(least: Any, greatest: Any) -> Any:
    """Databases export ids as decimals. Those past 64 bits become text."""
    if least != int(least) or greatest != int(greatest):
        return pa.float64()
    if least >= -(2**63) and greatest < 2**63:
        return pa.int64()
    return pa.uint64() if least >= 0 and greatest < 2**64 else pa.string()
