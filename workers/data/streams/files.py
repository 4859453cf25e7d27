"""One Parquet file of a stream: how it is recognised, and read a block at a time."""

import socket
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from workers.system.urls import Location, filesystem, retrying

_TAIL_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 18  # for each column of a large row group
_BLOCKS_AT_ONCE = 8  # a row group of so few takes less memory decoded than its open reader does
_FETCHED_AT_ONCE = 1 << 24  # a row group up to this size takes one request to a store


class Footer(NamedTuple):
    metadata: Any
    size: int
    checksum: int  # of the file's last 64 KiB, or of the footer if that is longer


@dataclass(frozen=True, eq=False)
class File:
    """A file as it was when the stream was opened."""

    location: Location
    name: str
    size: int
    checksum: int
    rows: int
    partition: dict[str, Any]  # the columns that its path gives, as Arrow scalars

    def checked_metadata(self) -> Any:
        """The footer, unless the file has changed. A copy with another date is the same file."""
        store, path = filesystem(self.location)
        info, node = store.get_file_info(path), socket.gethostname()
        if not info.is_file:
            raise FileNotFoundError(
                f"{self.location} has vanished, or was never on {node}. Every node needs the "
                "stream's files, unchanged during the run."
            )
        if info.size != self.size:
            change = f"it has {info.size:,} bytes on {node}, and had {self.size:,}"
        elif (footer := _cached_footer(self, info.mtime_ns)).checksum != self.checksum:
            change = f"it has the same size on {node}, and another checksum"
        else:
            return footer.metadata
        raise ValueError(
            f"{self.location} has changed since the stream was opened: {change}. Put it back, "
            "and resume the run."
        )


def read_footer(location: Location) -> Footer:
    store, path = filesystem(location)
    if not store.get_file_info(path).is_file:
        raise FileNotFoundError(f"{location} has vanished, or is a link to nothing.")
    with store.open_input_file(path) as file:
        size = file.size()
        tail = file.read_at(min(size, _TAIL_BYTES), max(size - _TAIL_BYTES, 0))
        if not tail.endswith(b"PAR1"):
            raise ValueError(
                f"{location} is cut short, still being written, encrypted or not Parquet: its "
                f"{size:,} bytes do not end in a footer."
            )
        if len(tail) < (length := int.from_bytes(tail[-8:-4], "little") + 8) <= size:
            tail = file.read_at(length, size - length)
        return Footer(pq.read_metadata(pa.BufferReader(tail)), size, zlib.crc32(tail))


@lru_cache(32)
def _cached_footer(file: File, modified: int) -> Footer:
    return read_footer(file.location)


@contextmanager
def naming_damage(location: Location) -> Iterator[None]:
    """pyarrow raises OSError for bad content too. So this goes outside `retrying`, not inside."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        is_of_system = isinstance(error, OSError) and (type(error) is not OSError or error.errno)
        if is_of_system or isinstance(error, MemoryError):
            raise
        raise ValueError(f"{location} is damaged or cut short ({error}).") from error


def open_parquet(file: Any, metadata: Any, **options: Any) -> Any:
    """Spark's INT96 times are read in microseconds, as nanoseconds would end in the year 2262."""
    return pq.ParquetFile(file, metadata=metadata, coerce_int96_timestamp_unit="us", **options)


def column_chunks(metadata: Any, size: int, leaves: list[int]) -> dict[int, list[Any]]:
    """The metadata of these Parquet columns, in each row group that has rows.

    pyarrow's accessors abort the process on a chunk that contradicts the schema, where its reader
    raises. So a reader plans its requests first, on a closed stand-in for the file's `size` bytes.
    """
    groups = {n: g for n in range(metadata.num_row_groups) if (g := metadata.row_group(n)).num_rows}
    with pa.BufferReader(pa.foreign_buffer(0, size)) as stand_in:
        reader = open_parquet(stand_in, metadata, pre_buffer=True).reader
    with suppress(pa.ArrowInvalid):  # for the closed file; a bad chunk is an OSError
        next(reader.iter_batches(1, list(groups), leaves, use_threads=False), None)
    chunks = {leaf: [group.column(leaf) for group in groups.values()] for leaf in leaves}
    for leaf, some in chunks.items():
        column = metadata.schema.column(leaf)
        if any(chunk.physical_type != column.physical_type for chunk in some):
            raise pa.ArrowInvalid(f"its footer gives the column {column.path!r} two types")
    return chunks


class Cursor:
    """Reads a row group from its start, as Parquet demands, `block_rows` at a time.

    State: `_batches`, the open reader, which is at the row `position` of the group.
    """

    def __init__(self, file: File, group: int, columns: Sequence[str], block_rows: int) -> None:
        self.position = 0
        self._file, self._group, self._columns = file, group, columns
        stored = [name for name in columns if name not in file.partition]
        self._open = partial(_batches, file, group, stored, block_rows)
        self._batches: Iterator[Any] | None = None

    def read(self, first: int, last: int) -> Any:
        """The table of one whole block, at or after `position`."""
        with naming_damage(self._file.location):
            table = retrying(lambda: self._attempt(first, last), self._file.location)
        for name, value in self._file.partition.items():
            if name in self._columns:
                table = table.append_column(name, pa.repeat(value, last - first))
        return table

    def _attempt(self, first: int, last: int) -> Any:
        batches, self._batches = self._batches, None  # a reader that has failed is not used again
        if batches is None:
            batches, self.position = self._open(), 0
        parts = []
        try:
            while self.position < last:
                if (batch := next(batches, None)) is None:
                    raise pa.ArrowInvalid(f"row group {self._group} ends early")
                if self.position >= first:
                    parts.append(batch)
                self.position += len(batch)
        finally:
            self._file.checked_metadata()  # it may have been written to while it was open
        self._batches = batches
        table = pa.Table.from_batches(parts)
        table.validate(full=True)  # Parquet's reader takes any bytes for UTF-8
        return table


def _batches(file: File, group: int, columns: list[str], rows: int) -> Iterator[Any]:
    metadata, (store, path) = file.checked_metadata(), filesystem(file.location)
    is_small = metadata.row_group(group).total_byte_size <= _FETCHED_AT_ONCE
    with store.open_input_file(path) as source:
        reader = open_parquet(
            source,
            metadata,
            pre_buffer=is_small and store.type_name != "local",
            buffer_size=_BUFFER_BYTES,
            page_checksum_verification=True,
        )
        if (count := metadata.row_group(group).num_rows) > _BLOCKS_AT_ONCE * rows:
            yield from reader.iter_batches(rows, [group], columns, use_threads=False)
            return
        table = reader.read_row_group(group, columns, use_threads=False)
        del reader
    for start in range(0, count, rows):
        yield from table.slice(start, min(rows, count - start)).to_batches()
