"""The order of a stream's rows, and how much is read for it."""

import pickle
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from tests.workers.data.streams.logs import write_parts
from workers.data.sampling import sampler_for
from workers.data.streams import files
from workers.data.streams.blocks import BlockKey
from workers.readers import stream

pytestmark = pytest.mark.usefixtures("small_blocks")


def sampler(data, batch_size, slots, seed=0, shuffle=True):
    settings = {
        "batch_size": batch_size,
        "shuffle": shuffle,
        "seed": seed,
        "transform": None,
        "collate": None,
    }
    return sampler_for(SimpleNamespace(train=data, validation=None, **settings), slots)


def batch(source, step, slots):
    return np.concatenate([source.rows(step, slot) for slot in range(slots)])


def numbered(folder, rows, parts, group_rows=None):
    return stream(write_parts(folder, {"row": np.arange(rows)}, parts, group_rows))


@pytest.mark.parametrize("seed", range(25))
def test_each_epoch_has_every_row_once(tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows, batch_size, parts, group_rows = map(int, rng.integers(1, [600, 200, 6, 200]))
    batch_size = batch_size if seed % 3 else 1 + batch_size % 20
    slots = int(rng.integers(1, min(batch_size, 40) + 1))
    source = sampler(numbered(tmp_path, rows, parts, group_rows), batch_size, slots, seed)
    steps = source.steps_per_epoch
    for epoch in range(2):
        batches = [batch(source, epoch * steps + step, slots) for step in range(steps)]
        assert sorted(np.concatenate(batches)) == list(range(rows))
        assert {len(each) for each in batches[:-1]} <= {batch_size}
    for step, slot in product([steps - 1, steps], range(slots)):
        if len(wanted := source.rows(step, slot)):
            np.testing.assert_array_equal(source.load(wanted, step, slot)["row"], wanted)


def test_the_seed_alone_decides_a_batch(tmp_path):
    data = numbered(tmp_path, 1000, 4, 120)
    first, *others = (batch(sampler(data, 40, slots), 30, slots) for slots in (1, 3, 16))
    assert all(np.array_equal(first, each) for each in others)
    assert not np.array_equal(first, batch(sampler(data, 40, 1, seed=1), 30, 1))
    # Stored runs resume in this order.
    assert first[::5].tolist() == [843, 212, 331, 51, 732, 971, 464, 604]


@pytest.mark.parametrize(("parts", "group_rows"), [(40, None), (40, 60), (1, None)])
def test_a_batch_mixes_rows_that_are_sorted_by_time(tmp_path, parts, group_rows):
    source = sampler(numbered(tmp_path, 8000, parts, group_rows), 64, 2)
    batches = [batch(source, step, 2) for step in range(source.steps_per_epoch)]
    assert min(len(set(rows // 200)) for rows in batches) >= 10
    times = [rows.mean() / 8000 for rows in batches]
    assert min(times) > 0.25 and max(times) < 0.75


def test_without_shuffling_rows_keep_the_order_of_the_files(tmp_path):
    source = sampler(numbered(tmp_path, 300, 3), 64, 3, shuffle=False)
    assert np.concatenate([batch(source, step, 3) for step in range(5)]).tolist() == [*range(300)]


@pytest.fixture
def decoded(monkeypatch):
    """The rows of each batch that pyarrow decodes."""
    counts, batches = [], files._batches

    def counting(*arguments):
        for each in batches(*arguments):
            counts.append(len(each))
            yield each

    monkeypatch.setattr(files, "_batches", counting)
    return counts


def load(source, steps, slots):
    for step, slot in product(steps, slots):
        source.load(source.rows(step, slot), step, slot)


def test_a_worker_reads_its_share_and_a_resume_what_is_left(tmp_path, decoded):
    rows = 32_000
    source = sampler(numbered(tmp_path, rows, 8, 200), 320, 4)
    assert not decoded
    load(source, range(100), [2])
    assert rows / 4 <= sum(decoded) < 1.25 * rows / 4
    decoded.clear()
    load(pickle.loads(pickle.dumps(source)), range(90, 100), [2])
    assert sum(decoded) < 0.1 * rows


def test_lanes_that_share_a_long_row_group_each_skip_once(tmp_path, decoded):
    load(sampler(numbered(tmp_path, 8000, 1), 160, 1), range(50), [0])
    assert sum(decoded) < 8000 * (1 + 2 * 8)  # on the way to this epoch's lanes, and the next's


def test_the_next_block_is_read_before_it_is_needed_and_few_are_held(tmp_path):
    source = sampler(numbered(tmp_path, 8000, 5, 400), 160, 2)
    held = source._order._cache
    load(source, [1], [1])
    for step in range(2, 70):  # into the next epoch
        needed = source._job.train.starts.searchsorted(source.rows(step, 1), "right") - 1
        assert {BlockKey(number, source.epoch(step)) for number in needed} <= held._held.keys()
        load(source, [step], [1])
        assert len(held._held) <= 4 * 8  # a lane may be between two blocks, and so may the next


def test_a_slot_can_be_loaded_with_other_rows(tmp_path):
    source = sampler(numbered(tmp_path, 300, 3), 64, 2)
    source.rows(1, 1)
    assert source.load(np.array([299, 4]), 1, 1)["row"].tolist() == [299, 4]
