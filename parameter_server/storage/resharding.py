"""Gathering the shards' arrays into a checkpoint, and scattering one over any number of shards.

Everything moves a little at a time: the driver never holds a whole table.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from parameter_server.storage.checkpoints import Checkpoint, Chunk, chunks_of, in_batches
from parameter_server.storage.sharding import Layout, Piece, WeightSpec
from parameter_server.storage.tables import row_stores
from parameter_server.storage.weights import INDArrayWeights
from tapes.devices import Array, array_module, to_device, to_host

WEIGHTS = "weights/"
BUFFERS = "buffers/"
_OPTIMIZER = "optimizer/"
_READ_BYTES = 1 << 19  # a heap that such messages pass through grows to about a dozen of them

Call: TypeAlias = Callable[..., Any]
"""`(shard, method, *arguments)`: calls a method of that shard's `ShardState`."""


class ShardState:
    """A server's side of both. State: its arrays by key, and those kept for a checkpoint."""

    def __init__(self, weights: INDArrayWeights) -> None:
        self._live = {
            name: {WEIGHTS + name: weight.data}
            | {f"{_OPTIMIZER}{name}/{key}": array for key, array in weight.state.items()}
            for name, weight in weights.items()
        }
        self._by_key = {key: each for own in self._live.values() for key, each in own.items()}
        self._kept: dict[str, Array] = {}

    def shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        return {
            name: {key: array.shape for key, array in arrays.items()}
            for name, arrays in self._live.items()
        }

    def keep(self, copy: bool) -> dict[str, dict[str, tuple[int, ...]]]:
        """Keep the present values for `read`. They must be copied if training is to go on."""
        self._kept = {key: _host_copy(x) if copy else x for key, x in self._by_key.items()}
        return self.shapes()

    def read(self, keys: list[str], start: int, stop: int) -> list[np.ndarray]:
        return [to_host(self._kept[key].reshape(-1)[start:stop]) for key in keys]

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

    def read(keys: list[str], shard: int, start: int, stop: int) -> Any:
        return call(shard, "read", keys, start, stop)

    def whole(shard: int, shapes: dict[str, Any]) -> Iterator[Chunk]:
        if shapes:
            arrays = read(list(shapes), shard, 0, max(map(math.prod, shapes.values())))
            for (key, shape), values in zip(shapes.items(), arrays, strict=True):
                yield from chunks_of(key, values.reshape(shape))

    for shard, pieces in enumerate(layout.pieces):
        for name, first, _, spec, _ in pieces:
            alike, others = _partition(shapes[shard][name], spec)
            stride = _READ_BYTES // spec.dtype.itemsize // len(alike)
            for start in range(0, spec.size, stride):
                arrays = read(alike, shard, start, start + stride)
                for key, values in zip(alike, arrays, strict=True):
                    yield Chunk(key, layout.dense[name].shape, first + start, values)
            if not first:
                yield from whole(shard, others)
    for name, table in row_stores(layout).items():
        alike, others = _partition(shapes[0][name], layout.table_spec(name))
        yield from table.export(alike, partial(read, alike), _READ_BYTES)
        yield from whole(0, others)


def _partition(shapes: dict[str, Any], spec: WeightSpec) -> tuple[list[str], dict[str, Any]]:
    """The arrays that are cut up as their weight is, and the others (counters), which are not."""
    others = {key: shape for key, shape in shapes.items() if shape != spec.shape}
    return [key for key in shapes if key not in others], others


def scatter(layout: Layout, checkpoint: Checkpoint, call: Call) -> None:
    """Load a checkpoint into fresh shards, however many wrote it."""
    for shard in range(layout.shards):
        for batch in in_batches(_shares(layout, shard, checkpoint, call(shard, "shapes"))):
            call(shard, "write", batch)


def _shares(layout: Layout, shard: int, checkpoint: Checkpoint, shapes: Any) -> Iterator[Chunk]:
    pieces, tables = {piece.name: piece for piece in layout.pieces[shard]}, row_stores(layout)
    for name, held in shapes.items():
        if missing := [key for key in held if key not in checkpoint.arrays]:
            raise ValueError(f"{checkpoint.path} has no {missing[0]}: the optimizer has changed.")
        piece = pieces.get(name)
        alike, others = _partition(held, piece.spec if piece else layout.table_spec(name))
        for key in others:
            yield from checkpoint.chunks(key)
        for chunk in (chunk for key in alike for chunk in checkpoint.chunks(key)):
            share = _of_piece(piece, chunk) if piece else tables[name].split(chunk, shard)
            if len(share.values):
                yield share


def _of_piece(piece: Piece, chunk: Chunk) -> Chunk:
    first = max(chunk.start, piece.start)
    last = max(first, piece.start + piece.spec.size)
    values = chunk.values[first - chunk.start : last - chunk.start]
    return chunk._replace(start=first - piece.start, values=values)
