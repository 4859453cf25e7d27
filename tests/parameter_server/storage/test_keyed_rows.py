"""The hash index and its memory, against a dict."""

import sys
import weakref

import numpy as np
import pytest

from parameter_server import optim
from parameter_server.storage.dynamic_tables import DynamicTable
from parameter_server.storage.keyed_rows import KeyedRows
from parameter_server.storage.partitions import Partitions, hashes
from parameter_server.storage.regions import GrowingArray
from parameter_server.storage.sharding import Layout, WeightSpec
from parameter_server.storage.weights import INDArrayWeights
from parameter_server.transport import segments
from tapes import SparseRows
from tapes.nn.keyed_tables import InitialRows, Retention


def awkward_keys():
    """Pairs with one tag, and crowds at both ends of the index, so that probing wraps around."""
    keys = np.arange(-200_000, 200_000)
    keys = keys[hashes(keys).argsort()]
    pairs = np.flatnonzero(np.diff(hashes(keys) >> 32) == 0)
    assert len(pairs) > 5
    return np.unique([*keys[pairs], *keys[pairs + 1], *keys[:60], *keys[-60:], *keys[::700]])


@pytest.mark.parametrize(("steps_to_live", "limit"), [(3, None), (None, 300), (5, 200)])
def test_keys_come_and_go_as_in_a_dict(steps_to_live, limit):
    rng, universe = np.random.default_rng(0), awkward_keys()
    ranks = dict(zip(universe.tolist(), hashes(universe).tolist(), strict=True))
    rows, last_seen = KeyedRows("", "", "", {}, Partitions("", limit, 1), steps_to_live, limit), {}
    rows.open(0)
    for step in range(60):
        keys = np.unique(rng.choice(universe, rng.integers(250)))
        places, absent = rows.find(keys)
        places[absent] = rows.vacancies(len(absent))
        change = rows.plan(step, places, keys[absent], places[absent])
        assert np.array_equal(rows.find(keys)[1], absent)  # planning changes nothing
        size = rows.size_after(change)
        rows.apply(change)

        last_seen |= dict.fromkeys(keys.tolist(), step)
        alive = [key for key in last_seen if step - last_seen[key] < (steps_to_live or np.inf)]
        alive.sort(key=lambda key: (last_seen[key], ranks[key]), reverse=True)
        last_seen = {key: last_seen[key] for key in alive[:limit]}
        places, _ = rows.find(universe)
        assert universe[places >= 0].tolist() == sorted(last_seen) and size == len(last_seen)
        assert rows.ids_at(places[places >= 0]).tolist() == sorted(last_seen)
        assert np.array_equal(rows.in_order(), places[places >= 0])
    assert len(rows.keys) < 2 * len(universe)  # places are used again


@pytest.mark.parametrize("limit", [None, 10, 3 * 4096])
@pytest.mark.parametrize("shards", [1, 2, 7])
def test_each_shard_holds_one_range_of_tags(limit, shards):
    partitions, keys = Partitions("table", limit, shards), np.arange(20_000) << 40
    spread = partitions.spread(keys)
    assert np.array_equal(np.sort(np.concatenate([own for _, own in spread])), keys)
    for shard, (_, own) in enumerate(spread):
        assert all(tag in partitions.tags_on(shard) for tag in (hashes(own) >> 32).tolist())
        assert limit or len(own) == pytest.approx(len(keys) / shards, rel=0.1)


def test_an_array_keeps_its_rows_as_it_grows():
    growing = GrowingArray(np.ones((2, 3), np.float32))
    growing.reserve(400_000)[-1] = 2
    rows = growing.reserve(3_000_000)
    assert rows.sum() == 12 and rows[1, 2] == 1 and rows[399_999, 0] == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")
def test_an_attached_table_follows_the_shard_as_it_grows():
    dynamic = {"t": (Retention(), InitialRows(0, 1.0))}
    layout = Layout({}, {"t": WeightSpec((0, 5), np.dtype("f"))}, 1, split=True, dynamic=dynamic)
    table, view = DynamicTable(layout, "t"), DynamicTable(layout, "t")
    table.open(0, segments.allocate)
    weights = INDArrayWeights({"t": table.rows}, optim.SGD(1.0))
    table.bind(weights["t"])
    names = [segments.locate(array)[0] for array in table.share(segments.GrowingSegment)]
    view.attach(lambda: [segments.attach_anew(name) for name in names])
    for step, count in enumerate([10, 1000, 1001, 150_000]):
        keys = np.arange(count)
        before = view.look_up(keys, training=True)
        change = table.plan(SparseRows(keys, np.ones((count, 5), np.float32)), step)
        assert not view.look_up(keys[-1:]).any()
        weights.apply({"t": change.delta}, 1, step)
        change.finish()
        assert np.array_equal(view.look_up(keys), before - 1)
    freed = weakref.ref(table.rows)
    del table, weights, change
    assert freed() is None  # at once, or a rollback would hold two tables
