"""The rows of many Parquet files as one data set, of which a few blocks are in memory."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Protocol, TypeAlias

import numpy as np

from workers.data import ragged
from workers.data.formats.files import naming
from workers.data.source import Dataset
from workers.data.streams.blocks import Block, BlockCache, Decoded

Convert: TypeAlias = Callable[[Any], Mapping[str, ragged.Column]]  # from an Arrow table


class Reader(Protocol):
    """A `BlockReader`, whose module needs pyarrow."""

    files: Sequence[Any]
    schema: Any

    def read(self, block: Block, lanes: int) -> Any: ...

    def stop_after(self, block: Block) -> None: ...


class Stream(Dataset):
    """Rows are numbered in the order of the files. Any can be read, but a run of them is cheap.

    State: the cache of decoded blocks, which is not pickled.
    """

    runs_users_code = False

    def __init__(
        self, reader: Reader, blocks: list[Block], convert: Convert, lanes: int = 1, rows: int = 0
    ) -> None:
        """There is room for two blocks of each of the `lanes`, and for batches of `rows` rows."""
        self.files, self.schema, self.blocks = reader.files, reader.schema, blocks
        self.starts = np.cumsum([0, *(block.rows for block in blocks)])  # and the end of the last
        self.length = int(self.starts[-1])
        self._arguments = reader, blocks, convert, lanes, rows
        self._reader, self._convert, self._lanes = reader, convert, lanes
        self._room = (2 * lanes + 2) * max((block.rows for block in blocks), default=0) + 3 * rows
        self._cache = BlockCache(partial(_decode, reader, convert, lanes), self._room)

    def __reduce__(self) -> tuple[Any, ...]:
        return Stream, self._arguments

    def __repr__(self) -> str:
        return f"Stream({self.length:,} rows in {len(self.files):,} files: {self.schema.names})"

    def __getitem__(self, indices: np.ndarray) -> dict[str, Any]:
        rows = np.asarray(indices)
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not len(rows):
            raise TypeError(f"A stream takes an array of row numbers, not {indices!r:.80}.")
        if rows.min() < 0 or rows.max() >= self.length:
            raise IndexError(f"The stream's rows are numbered from 0 to {self.length - 1:,}.")
        rows = rows.astype(np.int64, copy=False)
        numbers = self.starts.searchsorted(rows, "right") - 1
        edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()]
        runs = numbers[edges].tolist()
        if len(runs) > 2 * (len(set(runs)) + self._lanes):  # scattered: visit each block once
            order = np.argsort(rows)
            back = np.argsort(order)
            return {name: ragged.take(x, back) for name, x in self[rows[order]].items()}
        self.prefetch(runs[: 2 * self._lanes])
        parts, first = [], None
        for number, (start, stop) in zip(runs, pairwise([*edges, len(rows)]), strict=True):
            decoded = self._cache.get(self.blocks[number])
            first = first or decoded
            if decoded.layout != first.layout:
                raise TypeError(f"Blocks differ in dtypes: {first.layout} and {decoded.layout}.")
            parts.append(decoded.take(rows[start:stop] - self.starts[number]))
        if self._lanes == 1 and rows[0] and rows[-1] - rows[0] == len(rows) - 1:  # read in order
            self.prefetch(range(runs[-1] + 1, len(self.blocks))[:1])
        assert first
        return first.batch(parts)

    def prefetch(self, numbers: Iterable[int]) -> None:
        """Start to decode those of `blocks`."""
        self._cache.request(self.blocks[number] for number in numbers)

    def stop_after(self, number: int) -> None:
        """What follows that block is not going to be read."""
        self._reader.stop_after(self.blocks[number])

    def with_room(self, lanes: int, rows: int) -> "Stream":
        return Stream(self._reader, self.blocks, self._convert, lanes, rows)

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
        return Stream(self._reader, blocks, self._convert)

    def map(self, convert: Convert) -> "Stream":
        """The same rows, with another function from a block's Arrow table to its columns.

        It runs on the reading threads, treats each row on its own, and keeps to one set of dtypes.
        """
        return Stream(self._reader, self.blocks, convert)

    def tables(self) -> Iterator[Any]:
        """Each block as an Arrow table."""
        return (self._reader.read(block, 1) for block in self.blocks)

    def describe(self) -> dict[str, str]:
        """What tells each file from a changed one, by its name."""
        return {
            file.name: f"{file.rows:,} rows, {file.size:,} bytes, checksum {file.checksum:08x}"
            for file in self.files
        }


def _decode(reader: Reader, convert: Convert, lanes: int, block: Block) -> Decoded:
    table = reader.read(block, lanes)
    with naming(reader.files[block.file].location):
        return Decoded(convert(table))
