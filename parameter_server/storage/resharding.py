"""Between the shards' arrays and a checkpoint's, which know nothing of shards.

Everything moves a little at a time: the driver never holds a whole table.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from parameter_server.storage.checkpoints import Checkpoint, Chunk, chunks_of, in_batches
from parameter_server.storage.sharding import Layout, Piece, WeightSpec
from parameter_server.storage.weights import INDArrayWeights
from tapes.devices import Array, array_module, to_device, to_host

WEIGHTS = "weights/"
BUFFERS = "buffers/"
_OPTIMIZER = "optimizer/"
_READ_BYTES = 1 << 19  # a heap that such messages pass through grows to about a dozen of them

Call: TypeAlias = Callable[..., Any]
"""`(shard, method, *arguments)`: calls a method of that shard's `ShardState`."""


class ShardState:
    """A shard's arrays under their checkpoint keys. These methods run on the server."""

    def __init__(self, weights: INDArrayWeights) -> None:
        self._live = {
            name: {WEIGHTS + name: weight.data}
            | {f"{_OPTIMIZER}{name}/{key}": array for key, array in weight.state.items()}
            for name, weight in weights.items()
        }
        self._by_key = {key: each for own in self._live.values() for key, each in own.items()}
        self._kept: dict[str, dict[str, Array]] = {}

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        return {
            name: {key: array.shape for key, array in arrays.items()}
            for name, arrays in self._live.items()
        }

    def keep(self, copy: bool) -> dict[str, dict[str, tuple[int, ...]]]:
        """Hold on to the present values for `read`: by a copy, if training is to go on."""
        self._kept = {
            name: {key: _host_copy(array) if copy else array for key, array in arrays.items()}
            for name, arrays in self._live.items()
        }
        return self.shapes()

    def read(self, name: str, keys: list[str], start: int, stop: int) -> list[np.ndarray]:
        return [to_host(self._kept[name][key].reshape(-1)[start:stop]) for key in keys]

    def release(self) -> None:
        self._kept = {}

    def write(self, chunks: list[Chunk]) -> None:
        for key, _, start, values in chunks:
            flat = self._by_key[key].reshape(-1)
            flat[start : start + len(values)] = to_device(values, array_module(flat))


def _host_copy(array: Array) -> np.ndarray:
    return array.copy() if isinstance(array, np.ndarray) else to_host(array)


def gather(layout: Layout, shapes: list[dict[str, Any]], call: Call) -> Iterator[Chunk]:
    """What the shards have kept. `shapes` is what each one's `keep` returned."""
    for shard, pieces in enumerate(layout.pieces):
        for piece in pieces:
            name = piece.name
            alike, others = _partition(shapes[shard][name], piece.spec)
            stride = _READ_BYTES // piece.spec.dtype.itemsize // len(alike)
            for start in range(0, piece.spec.size, stride):
                arrays = call(shard, "read", name, alike, start, start + stride)
                for key, values in zip(alike, arrays, strict=True):
                    yield Chunk(key, layout.dense[name].shape, piece.start + start, values)
            if not piece.start:
                yield from _gather_whole(shard, name, others, call)
    for name in layout.tables:
        alike, others = _partition(shapes[0][name], layout.table_spec(name))
        yield from _gather_table(layout, name, alike, call)
        yield from _gather_whole(0, name, others, call)


def _partition(shapes: dict[str, Any], spec: WeightSpec) -> tuple[list[str], dict[str, Any]]:
    """The arrays that are cut up as their weight is, and the others (counters), which are not."""
    others = {key: shape for key, shape in shapes.items() if shape != spec.shape}
    return [key for key in shapes if key not in others], others


def _gather_whole(shard: int, name: str, shapes: dict[str, Any], call: Call) -> Iterator[Chunk]:
    if shapes:
        arrays = call(shard, "read", name, list(shapes), 0, max(map(math.prod, shapes.values())))
        for (key, shape), values in zip(shapes.items(), arrays, strict=True):
            yield from chunks_of(key, values.reshape(shape))


def _gather_table(layout: Layout, name: str, keys: list[str], call: Call) -> Iterator[Chunk]:
    shape, dtype = layout.tables[name]
    rows, width = shape[0], math.prod(shape[1:])
    stride = max(1, _READ_BYTES // (width * dtype.itemsize * len(keys)))
    for first in range(0, layout.table_spec(name).shape[0], stride):
        ids = np.arange(first * layout.shards, min((first + stride) * layout.shards, rows))
        joined: dict[str, np.ndarray] = {}
        for shard, (which, places) in enumerate(layout.spread(ids)):
            arrays = call(shard, "read", name, keys, first * width, (first + len(places)) * width)
            for key, values in zip(keys, arrays, strict=True):
                if key not in joined:
                    joined[key] = np.empty((len(ids), width), values.dtype)
                joined[key][which] = values.reshape(-1, width)
        for key, values in joined.items():
            yield Chunk(key, shape, int(ids[0]) * width, values.reshape(-1))


def scatter(layout: Layout, checkpoint: Checkpoint, call: Call) -> None:
    """Load a checkpoint into fresh shards, however many wrote it."""
    for shard, pieces in enumerate(layout.pieces):
        for batch in in_batches(_shares(layout, shard, pieces, checkpoint, call(shard, "shapes"))):
            call(shard, "write", batch)


def _shares(
    layout: Layout, shard: int, pieces: list[Piece], checkpoint: Checkpoint, shapes: dict[str, Any]
) -> Iterator[Chunk]:
    by_name = {piece.name: piece for piece in pieces}
    for name, held in shapes.items():
        if missing := [key for key in held if key not in checkpoint.arrays]:
            raise ValueError(f"{checkpoint.path} has no {missing[0]}: the optimizer has changed.")
        piece = by_name.get(name)
        alike, others = _partition(held, piece.spec if piece else layout.table_spec(name))
        for key in others:
            yield from checkpoint.chunks(key)
        for chunk in (chunk for key in alike for chunk in checkpoint.chunks(key)):
            share = _of_piece(piece, chunk) if piece else _of_table(layout, shard, chunk)
            if len(share.values):
                yield share


def _of_piece(piece: Piece, chunk: Chunk) -> Chunk:
    first = max(chunk.start, piece.start)
    last = max(first, piece.start + piece.spec.size)
    values = chunk.values[first - chunk.start : last - chunk.start]
    return chunk._replace(start=first - piece.start, values=values)


def _of_table(layout: Layout, shard: int, chunk: Chunk) -> Chunk:
    width = math.prod(chunk.shape[1:])
    rows = chunk.values.reshape(-1, width)
    which, places = layout.spread(np.arange(len(rows)) + chunk.start // width)[shard]
    start = int(places[0]) * width if len(places) else 0  # a run of ids is a run of places
    return chunk._replace(start=start, values=rows[which].reshape(-1))
