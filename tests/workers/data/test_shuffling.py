"""The order of rows, which stored runs resume in."""

import pickle
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from workers.data import shuffling
from workers.data.sampling import BatchSampler
from workers.data.shuffling import EpochOrders


def order_of(count, seed):
    """By its definition: rows sorted by their draws' high bits, with ties in row order."""
    draws = np.random.PCG64(seed).random_raw(count)
    return np.argsort(draws >> np.uint64(count.bit_length()), kind="stable")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(shuffling, "_LEAST_PIECE_ROWS", 1)
    monkeypatch.setattr(shuffling, "_KEYS_AT_ONCE", 50)


@pytest.mark.parametrize("count", [1, 2, 3, 7, 9, 256, 1001])
def test_any_part_of_any_epoch_in_any_sequence(small_pieces, count):
    orders, rng = EpochOrders(count, np.random.SeedSequence), np.random.default_rng(count)
    for epoch in rng.integers(4, size=100).tolist():
        first, last = sorted(rng.integers(count + 1, size=2).tolist())
        rows = orders.rows(epoch, first, last)
        assert rows.dtype == np.int64
        assert rows.tolist() == order_of(count, epoch)[first:last].tolist()


def test_a_jobs_slots_follow_the_order_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(shuffling, "_LEAST_PIECE_ROWS", 2**18)
    count = 2**21 + 5
    job = SimpleNamespace(
        train=range(count), validation=None, batch_size=2**14, seed=7, shuffle=True, collate=None
    )
    batches = BatchSampler(job, 3)
    for epoch in range(2):
        expected = order_of(count, np.random.SeedSequence(7, spawn_key=(0, epoch, 0)))
        tracemalloc.start()
        for step in range(epoch * batches.steps_per_epoch, (epoch + 1) * batches.steps_per_epoch):
            for rows in map(partial(batches.rows, step), range(3)):
                assert np.array_equal(rows, expected[: len(rows)])
                expected = expected[len(rows) :]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert len(expected) == 0
        assert peak < 7 * count
    assert len(pickle.dumps(batches)) < 2000


def test_no_step_after_the_first_draws_much_more_than_its_share(small_pieces, monkeypatch):
    drawn = []

    class Counting(np.random.PCG64):
        def random_raw(self, size):
            drawn[-1] += size
            return super().random_raw(size)

    monkeypatch.setattr(np.random, "PCG64", Counting)
    orders = EpochOrders(8000, np.random.SeedSequence)
    for epoch in range(3):
        for first in range(0, 8000, 10):
            drawn.append(0)
            orders.rows(epoch, first, first + 10)
    assert max(drawn[1:]) <= 200


def test_an_interrupt_leaves_the_order_as_it_was(small_pieces, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    orders = EpochOrders(1000, np.random.SeedSequence)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(np, "count_nonzero", interrupt)
        orders.rows(0, 0, 10)
    assert np.array_equal(orders.rows(0, 0, 1000), order_of(1000, 0))
