"""The layout of weights and rows over shards."""

import random

import numpy as np
import pytest

from parameter_server.optim.stepping import BLOCK
from parameter_server.storage.sharding import Layout, WeightSpec

FLOAT32 = np.dtype(np.float32)


@pytest.mark.parametrize("split", [True, False])
def test_every_element_lies_on_one_shard(split):
    rng = random.Random(0)
    for _ in range(40):
        shapes = [(), (3,), (0, 2), (7, 5), (BLOCK + 1,), (5, BLOCK), (10, 1000)]
        dense = {
            f"w{n}": WeightSpec(rng.choice(shapes), np.dtype(rng.choice("efd")))
            for n in range(rng.randint(1, 5))
        }
        shards, bucket_bytes = rng.choice([1, 2, 3, 7, 30]), rng.choice([None, 1, 20_000])
        layout = Layout(dense, {}, shards, split=split, bucket_bytes=bucket_bytes)
        memory = np.zeros(layout.nbytes, np.uint8)
        for spans, pieces in zip(layout.spans, layout.pieces, strict=True):
            assert len({piece.name for piece in pieces}) == len(pieces)
            for piece in pieces:
                assert piece.start % BLOCK == 0
                assert piece.offset % 64 == 0
                span = spans[piece.bucket]
                assert span.start <= piece.offset <= span.stop - piece.spec.nbytes
                assert split or piece.spec == dense[piece.name]
                flat = piece.of(memory).reshape(-1)
                flat += 1 + np.arange(piece.start, piece.start + flat.size) % 97
        for view in layout.views(memory).values():
            np.testing.assert_array_equal(view.reshape(-1), 1 + np.arange(view.size) % 97)


def test_one_large_array_is_shared_evenly():
    layout = Layout({"w": WeightSpec((100, BLOCK), FLOAT32)}, {}, 4, split=True)
    assert [piece.spec.size for (piece,) in layout.pieces] == [25 * BLOCK] * 4


def layers(*blocks):
    return {f"w{n}": WeightSpec((size, BLOCK), FLOAT32) for n, size in enumerate(blocks)}


def test_buckets_fill_from_the_last_weight_and_every_shard_has_a_share_of_each():
    layout = Layout(layers(2, 8, 2, 4, 2), {}, 2, split=True, bucket_bytes=5 * BLOCK * 4)
    assert layout.names == [["w0"], ["w1", "w2"], ["w3", "w4"]]
    for spans in layout.spans:
        assert [(span.stop - span.start) // (BLOCK * 4) for span in spans] == [1, 5, 3]


def test_weights_that_stay_whole_are_dealt_evenly_over_the_buckets():
    layout = Layout(layers(*[4] * 6), {}, 3, split=False, bucket_bytes=1)
    assert [len(pieces) for pieces in layout.pieces] == [2, 2, 2]


@pytest.mark.parametrize("shards", [1, 2, 3, 4, 8])
def test_every_row_has_one_place_and_strides_do_not_pile_up(shards):
    layout = Layout({}, {"table": WeightSpec((24_001, 2), FLOAT32)}, shards, split=True)
    ids, found = np.arange(24_001), []
    for shard, (which, places) in enumerate(layout.spread(ids)):
        np.testing.assert_array_equal(layout.ids_at(shard, places), ids[which])
        assert (np.diff(places) > 0).all()
        assert places[-1] < layout.table_spec("table").shape[0]
        found += ids[which].tolist()
    assert sorted(found) == ids.tolist()
    for stride in 1, 2, 8, 24:
        sizes = [len(places) for _, places in layout.spread(ids[::stride])]
        assert max(sizes) < 1.3 * min(sizes)
