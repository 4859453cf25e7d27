"""Gathering the shards' arrays into a checkpoint, and scattering one over any number of shards.

Everything moves a little at a time: the driver never holds a whole table.
"""

import math
from collections.abc import Callable, Iterator, Set
from typing import Any, Protocol, TypeAlias

import numpy as np

from parameter_server.storage.checkpoints import (
    CHANGED,
    OPTIMIZER,
    REMOVED,
    WEIGHTS,
    Checkpoint,
    Chunk,
    chunks_of,
    in_batches,
)
from parameter_server.storage.merging import RowBatch, merged
from parameter_server.storage.row_sets import IDS, RowSet
from parameter_server.storage.shard_state import Contents, Kept, Shapes
from parameter_server.storage.sharding import Layout, Piece, WeightSpec
from parameter_server.storage.tables import row_stores

_READ_BYTES = 1 << 19  # a heap that such messages pass through grows to about a dozen of them
_ID = WeightSpec((), np.dtype(np.int64))

Call: TypeAlias = Callable[..., Any]
"""`(shard, method, *arguments)`: calls a method of that shard's `ShardState`."""


class SavedArrays(Protocol):
    """Arrays to load into shards, as a `Checkpoint` gives them."""

    arrays: dict[str, dict[str, Any]]

    def chunks(self, key: str) -> Iterator[Chunk]: ...

    def rows(self, index: str, keys: list[str]) -> Iterator[RowBatch]: ...


def describe_rows(kept: list[Kept]) -> dict[str, dict[str, Any]]:
    """A manifest's `row_sets`. `kept` is what each shard's `keep` returned."""
    return {
        index: {
            "rows": sum(each.rows[index].total for each in kept),
            "arrays": [*specs] if index.startswith(IDS) else [index, *specs],
        }
        for index, specs in kept[0].contents.rows.items()
    }


def gather(layout: Layout, kept: list[Kept], call: Call, *, is_full: bool) -> Iterator[Chunk]:
    """What the shards have kept."""

    def whole(shard: int, shapes: Shapes) -> Iterator[Chunk]:
        if shapes:
            arrays = call(shard, "read", list(shapes), 0, max(map(math.prod, shapes.values())))
            for (key, shape), values in zip(shapes.items(), arrays, strict=True):
                yield from chunks_of(key, values.reshape(shape))

    for shard, pieces in enumerate(layout.pieces):
        for piece in pieces:
            alike, others = _partition(kept[shard].contents.arrays[piece.name], piece.spec)
            stride = _READ_BYTES // piece.spec.dtype.itemsize // len(alike)
            for start in range(0, piece.spec.size, stride):
                arrays = call(shard, "read", alike, start, start + stride)
                for key, values in zip(alike, arrays, strict=True):
                    yield Chunk(key, layout.dense[piece.name].shape, piece.start + start, values)
            if not piece.start:
                yield from whole(shard, others)
    for name in layout.tables:
        yield from whole(0, kept[0].contents.arrays[name])
    for index in kept[0].rows:
        yield from _gather_rows(index, kept, call, "" if is_full else CHANGED)
        if not is_full:
            removed = np.concatenate([each.rows[index].removed for each in kept])
            yield from chunks_of(REMOVED + index, np.unique(removed))


def _gather_rows(index: str, kept: list[Kept], call: Call, prefix: str) -> Iterator[Chunk]:
    specs = {
        prefix + key: spec for key, spec in {index: _ID, **kept[0].contents.rows[index]}.items()
    }
    stride = max(1, _READ_BYTES // sum(spec.nbytes for spec in specs.values()))
    counts = [each.rows[index].kept for each in kept]

    def batches_of(shard: int) -> Iterator[RowBatch]:
        for _ in range(0, counts[shard], stride):
            ids, *arrays = call(shard, "read_rows", index, stride)
            yield RowBatch(ids, arrays)

    no_ids, *no_rows = (np.zeros((0, *spec.shape), spec.dtype) for spec in specs.values())
    total, first = sum(counts), 0
    batches = merged(map(batches_of, range(len(kept)))) if total else [RowBatch(no_ids, no_rows)]
    for ids, arrays in batches:
        for (key, spec), rows in zip(specs.items(), [ids, *(arrays or ())], strict=True):
            if not key.startswith(IDS):
                yield Chunk(key, (total, *spec.shape), first * spec.size, rows.reshape(-1))
        first += len(ids)


def _partition(shapes: Shapes, spec: WeightSpec) -> tuple[list[str], Shapes]:
    """The arrays that are cut up as their weight is, and the others (counters), which are not."""
    others = {key: shape for key, shape in shapes.items() if shape != spec.shape}
    return [key for key in shapes if key not in others], others


def scatter(layout: Layout, checkpoint: Checkpoint, call: Call) -> None:
    """Load a checkpoint into fresh shards, however many wrote it."""
    if lacking := scatter_what_fits(layout, checkpoint, call):
        raise ValueError(f"{checkpoint.path} has no {lacking[0]}: the optimizer has changed.")


def scatter_what_fits(layout: Layout, source: SavedArrays, call: Call) -> list[str]:
    """Returns the keys for which `source` has no array that fits. Those keep their values."""
    contents = [call(shard, "contents") for shard in range(layout.shards)]
    lacking = _lacking(layout, contents, source)
    for shard, held in enumerate(contents):
        for chunks in in_batches(_shares(layout.pieces[shard], held, source, lacking)):
            call(shard, "write", chunks)
    for table in row_stores(layout).values():
        for rows in table.row_sets():
            if keys := [key for key in contents[0].rows[rows.index] if key not in lacking]:
                _scatter_rows(rows, keys, source, call)
    return sorted(lacking)


def _scatter_rows(rows: RowSet, keys: list[str], source: SavedArrays, call: Call) -> None:
    for batch in source.rows(rows.index, keys):
        for shard, (which, _) in enumerate(rows.spread(batch.ids)):
            ids, arrays = batch.select(which)
            if arrays and len(ids):
                call(shard, "write_rows", rows.index, ids, dict(zip(keys, arrays, strict=True)))


def _lacking(layout: Layout, contents: list[Contents], source: SavedArrays) -> set[str]:
    """Each link of an optimizer gets all of its state for a weight, or none."""
    stored = {key: tuple(entry["shape"]) for key, entry in source.arrays.items()}
    fits: dict[str, bool] = {}
    for pieces, held in zip(layout.pieces, contents, strict=True):
        own = {piece.name: piece.spec.shape for piece in pieces}
        for name, shapes in held.arrays.items():
            for key, shape in shapes.items():
                wanted = stored.get(WEIGHTS + name) if shape == own.get(name) else shape
                fits[key] = WEIGHTS + name in stored and key in stored and stored[key] == wanted
    for specs in contents[0].rows.values():
        fits |= {k: k in stored and stored[k][1:] == spec.shape for k, spec in specs.items()}
    unfit = {_link_of(key) for key, is_fit in fits.items() if not is_fit}
    return {key for key in fits if _link_of(key) in unfit}


def _link_of(key: str) -> str:
    return key.rpartition(".")[0] if key.startswith(OPTIMIZER) else key


def _shares(
    pieces: list[Piece], held: Contents, source: SavedArrays, lacking: Set[str]
) -> Iterator[Chunk]:
    by_name = {piece.name: piece for piece in pieces}
    for name, shapes in held.arrays.items():
        piece = by_name.get(name)
        for key in (key for key in shapes if key not in lacking):
            for chunk in source.chunks(key):
                is_cut = piece and shapes[key] == piece.spec.shape
                share = _of_piece(piece, chunk) if piece and is_cut else chunk
                if len(share.values):
                    yield share


def _of_piece(piece: Piece, chunk: Chunk) -> Chunk:
    first = max(chunk.start, piece.start)
    last = max(first, piece.start + piece.spec.size)
    values = chunk.values[first - chunk.start : last - chunk.start]
    return chunk._replace(start=first - piece.start, values=values)
