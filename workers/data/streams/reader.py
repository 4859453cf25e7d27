"""Reads any block of a stream's files, at no cost for what came before it in a run of blocks."""

import threading
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from workers.data.streams.blocks import RowBlock
from workers.data.streams.files import Cursor, File
from workers.data.streams.schema import conform


class BlockReader:
    """State: `_cursors`, the row groups that are read in part, least recently used first."""

    def __init__(self, files: Sequence[File], schema: Any, lanes: int = 1) -> None:
        """`lanes` is the number of places that are read side by side."""
        self.files, self.schema, self._lanes = files, schema, lanes
        self._cursors: dict[Cursor, tuple[int, int]] = {}  # to its file and row group
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockReader, (self.files, self.schema, self._lanes)

    def for_lanes(self, lanes: int) -> "BlockReader":
        """A reader with cursors of its own."""
        return BlockReader(self.files, self.schema, lanes)

    def read(self, block: RowBlock) -> Any:
        """The block as an Arrow table."""
        file, group = self.files[block.file], (block.file, block.group)
        first = block.first - block.first % block.size
        last = min(first + block.size, block.group_rows)
        # To skip ahead with another lane's cursor would send that lane back to the group's start.
        usable = range(0 if self._lanes == 1 else first, first + 1)
        with self._lock:
            found = [c for c, at in self._cursors.items() if at == group and c.position in usable]
            if cursor := max(found, key=lambda each: each.position, default=None):
                del self._cursors[cursor]
        cursor = cursor or Cursor(file, block.group, self.schema.names, block.size)
        table = cursor.read(first, last)
        if last < block.group_rows:
            with self._lock:
                self._cursors[cursor] = group
                while len(self._cursors) > self._lanes + 1:
                    del self._cursors[next(iter(self._cursors))]
        try:
            return conform(table.slice(block.first - first, block.rows), self.schema)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{file.location} does not fit the stream's schema: {error}") from None

    def stop_after(self, block: RowBlock) -> None:
        """Close the cursor that has read `block`, so that it takes the room of none in use."""
        group, position = (block.file, block.group), (block.first // block.size + 1) * block.size
        with self._lock:
            cursors = self._cursors.items()
            self._cursors = {c: at for c, at in cursors if (at, c.position) != (group, position)}
