"""Checkpoints written by one number of shards and read by another."""

import numpy as np
import pytest

from parameter_server import INDArrayWeights, optim
from parameter_server.storage import checkpoints, resharding
from parameter_server.storage.checkpoints import (
    Checkpoint,
    Store,
    chunks_of,
)
from parameter_server.storage.shard_state import ShardState
from parameter_server.storage.sharding import Layout, WeightSpec
from parameter_server.storage.tables import row_stores
from tests.parameter_server.storage.test_checkpoints import ARRAYS, RNG, assert_same


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(checkpoints, "PART_BYTES", 10_000)
    monkeypatch.setattr(resharding, "_READ_BYTES", 4_000)


def shards_of(count):
    specs = {name: WeightSpec(array.shape, array.dtype) for name, array in ARRAYS.items()}
    tables = {name: specs.pop(name) for name in ("table", "tiny table")}
    layout = Layout(specs, tables, count, split=True, bucket_bytes=1)
    memory, shards = np.zeros(layout.nbytes, np.uint8), []
    states = []
    for shard, pieces in enumerate(layout.pieces):
        arrays = {piece.name: piece.of(memory) for piece in pieces}
        stores = row_stores(layout)
        for store in stores.values():
            store.open(shard, lambda size: np.zeros(size, np.uint8))
        arrays |= {name: store.rows for name, store in stores.items()}
        shards.append(INDArrayWeights(arrays, optim.Adam()))
        states.append(ShardState(shards[-1], stores.values()))
    return layout, memory, shards, states


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_weights_and_state_pass_through_any_number_of_shards(tmp_path, count):
    saved = {}
    for name, weight in INDArrayWeights(ARRAYS, optim.Adam()).items():
        saved[f"weights/{name}"] = weight.data
        for key, array in weight.state.items():
            saved[f"optimizer/{name}/{key}"] = RNG.integers(99, size=array.shape).astype(
                array.dtype
            )
    chunks = [chunk for key, array in saved.items() for chunk in chunks_of(key, array)]
    folder = Store(tmp_path, durable=False)
    folder.write(1, {}, chunks)

    for step, shard_count in enumerate([count, 5 - count], 1):
        layout, memory, shards, states = shards_of(shard_count)

        def call(shard, method, *arguments, states=states):
            return getattr(states[shard], method)(*arguments)

        resharding.scatter(layout, Checkpoint(folder.path(step)), call)
        np.testing.assert_array_equal(layout.views(memory)["large"], ARRAYS["large"])
        for weights, (which, places) in zip(shards, layout.spread(np.arange(1001)), strict=True):
            np.testing.assert_array_equal(weights["table"].data[places], ARRAYS["table"][which])
        kept = [each.keep(copy=True) for each in states]
        memory[:] = 0  # training goes on while the checkpoint is written
        folder.write(step + 1, {}, resharding.gather(layout, kept, call, is_full=True))
        assert_same(Checkpoint(folder.path(step + 1)).read(""), saved)
