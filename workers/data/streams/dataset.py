"""The rows of many Parquet files as one data set, of which a few blocks are in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from workers.data import ragged
from workers.data.formats.files import naming
from workers.data.source import Dataset
from workers.data.streams.blocks import BlockCache, BlockKey, Decoded, RowBlock, join

Convert: TypeAlias = Callable[[Any], Mapping[str, ragged.Column]]  # from an Arrow table


class Reader(Protocol):
    """A `BlockReader`, whose module needs pyarrow."""

    files: Sequence[Any]
    schema: Any

    def for_lanes(self, lanes: int) -> "Reader": ...

    def read(self, block: RowBlock) -> Any: ...

    def stop_after(self, block: RowBlock) -> None: ...


class StreamContents(NamedTuple):
    """A stream's open files, the rows that it has of them, and how those become columns."""

    reader: Reader
    blocks: list[RowBlock]
    convert: Convert

    def stream(self) -> "Stream":
        return Stream(sum(block.rows for block in self.blocks), lambda: self)


class Stream(Dataset):
    """Rows are numbered in the order of the files. Any can be read, but a run of them is cheap.

    State: `contents`, loaded when more than the length is first needed, and the cache of decoded
    blocks, which is not pickled.
    """

    runs_users_code = False

    def __init__(self, length: int, load: Callable[[], StreamContents]) -> None:
        self.length, self._load = length, load

    @cached_property
    def contents(self) -> StreamContents:
        reader, blocks, convert = self._load()
        return StreamContents(reader.for_lanes(1), blocks, convert)

    @property
    def files(self) -> Sequence[Any]:
        return self.contents.reader.files

    @property
    def schema(self) -> Any:
        return self.contents.reader.schema

    @property
    def blocks(self) -> list[RowBlock]:
        return self.contents.blocks

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each block, and the end of the last."""
        return np.cumsum([0, *(block.rows for block in self.blocks)])

    @cached_property
    def _cache(self) -> BlockCache:
        return BlockCache(partial(_decode, *self.contents), self.blocks)

    def __reduce__(self) -> tuple[Any, ...]:
        return StreamContents.stream, (self.contents,)

    def __repr__(self) -> str:
        return f"Stream({self.length:,} rows in {len(self.files):,} files: {self.schema.names})"

    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]:
        rows = np.asarray(indices)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not len(rows):
            raise TypeError(f"A stream takes an array of row numbers, not {indices!r:.80}.")
        if rows.min() < 0 or rows.max() >= self.length:
            raise IndexError(f"The stream's rows are numbered from 0 to {self.length - 1:,}.")
        rows = rows.astype(np.int64, copy=False)
        if (rises := np.diff(rows)).min(initial=0) < 0:  # each block is visited once
            order = np.argsort(rows)
            back = np.argsort(order)
            return {name: ragged.take(x, back) for name, x in self[rows[order]].items()}
        is_run, parts, start = bool((rises == 1).all()), [], 0
        while start < len(rows):
            number = int(self.starts.searchsorted(rows[start], "right")) - 1
            stop = int(rows.searchsorted(self.starts[number + 1]))
            places = rows[start:stop] - self.starts[number]
            # A run is likely to go on, unless it is a look at the first rows.
            goes_on = is_run and rows[0] > 0 and number + 1 < len(self.blocks)
            (block,) = self._cache.get(
                0, [BlockKey(number)], [BlockKey(number + 1)] if goes_on else []
            )
            parts.append(block.take(slice(places[0], places[-1] + 1) if is_run else places))
            start = stop
        return join(parts)

    def select(self, ranges: Iterable[tuple[int, int]]) -> "Stream":
        """The rows from each start up to its stop."""
        blocks = []
        for start, stop in ranges:
            if not 0 <= start <= stop <= self.length:
                raise IndexError(f"The stream has {self.length:,} rows, not {start} to {stop}.")
            first, last = self.starts.searchsorted([start + 1, stop])
            for number in range(first - 1, last if start < stop else 0):
                block = self.blocks[number]
                shift = block.first - int(self.starts[number])
                ends = max(block.first, int(start) + shift), min(block.last, int(stop) + shift)
                blocks.append(block._replace(first=ends[0], last=ends[1]))
        return self.contents._replace(blocks=blocks).stream()

    def map(self, convert: Convert) -> "Stream":
        """The same rows, with another function from a block's Arrow table to its columns.

        It runs on the reading threads, treats each row on its own, and keeps to one set of dtypes.
        """
        return self.contents._replace(convert=convert).stream()

    def tables(self) -> Iterator[Any]:
        """Each block as an Arrow table."""
        return (self.contents.reader.read(block) for block in self.blocks)

    def describe(self) -> dict[str, str]:
        """What tells each file from a changed one, by its name."""
        return {
            file.name: f"{file.rows:,} rows, {file.size:,} bytes, checksum {file.checksum:08x}"
            for file in self.files
        }


def read_columns(reader: Reader, convert: Convert, block: RowBlock) -> Mapping[str, ragged.Column]:
    table = reader.read(block)
    with naming(reader.files[block.file].location):
        return convert(table)


def _decode(reader: Reader, blocks: list[RowBlock], convert: Convert, key: BlockKey) -> Decoded:
    return Decoded(read_columns(reader, convert, blocks[key.number]))
