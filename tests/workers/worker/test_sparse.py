"""Tables that live on the servers alone."""

import tracemalloc

import numpy as np
import pytest

from parameter_server import optim
from parameter_server.protocol.shard import Shard
from parameter_server.storage import checkpoints, resharding
from tapes import nn
from tests.workers.jobs import (
    assert_close,
    column,
    initial_weights,
    simulate_crashes,
    small_job,
    train_here,
)
from workers import load, simulate


class Recommender(nn.Module):
    """It computes ids of its own from what it has looked up, and uses a table twice."""

    def __init__(self, rows, sparse, dtype=np.float32):
        self.items = nn.Embedding(rows, 4, sparse=sparse, dtype=dtype)
        self.bags = nn.EmbeddingBag(7, 4, sparse=sparse, padding_idx=0, dtype=dtype)
        self.head = nn.Linear(4, 3, dtype=dtype)

    def forward(self, ids):
        first = self.items(ids[:, 0])
        chosen = (ids[:, 1] + first.argmax(axis=1)) % len(self.items.weight)
        return self.head(first * self.items(chosen) + self.bags(ids % 7))


def clicks(count, seed=0):
    ids = np.random.default_rng(seed).zipf(1.3, (count, 3)) % 40
    return {"x": ids, "y": ids[:, 0] % 3}


def sparse_job(rows=51, sparse=True, dtype=np.float32, **changes):
    settings = {
        "model": Recommender(rows, sparse, dtype),
        "optimizer": optim.chain(optim.ClipByGlobalNorm(0.2), optim.Adam(0.05)),
        "train": clicks(50),
        "validation": clicks(9, seed=1),
        "batch_size": 24,
        "micro_batches": 3,
        "steps": 6,
        "seed": 2,
    }
    return small_job(**settings | changes)


@pytest.fixture(scope="module")
def expected():
    return train_here(sparse_job())


@pytest.mark.parametrize("servers", [1, 2, 4, 9])
def test_any_shards_give_one_fingerprint(expected, servers):
    result = simulate(sparse_job(), workers=3, servers=servers)
    assert (result.fingerprint, result.metrics) == (expected.fingerprint, expected.metrics)


def test_a_killed_shard_changes_no_bit(expected):
    result = simulate_crashes(sparse_job(), workers=2, servers=2, checkpoint_every=2)
    assert result.fingerprint == expected.fingerprint


def test_a_run_resumes_onto_other_numbers_of_shards(tmp_path, expected):
    for steps, servers in (1, 4), (4, 1), (6, 3):
        result = train_here(sparse_job(steps=steps), servers=servers, run_dir=tmp_path, resume=True)
    assert result.fingerprint == expected.fingerprint


def test_under_sgd_and_one_clip_sparse_tables_are_dense_ones():
    optimizer = optim.chain(optim.ClipByGlobalNorm(0.05), optim.SGD(1.0))
    sparse, dense = (
        train_here(sparse_job(sparse=kind, dtype=float, optimizer=optimizer), servers=2)
        for kind in (True, False)
    )
    assert_close(sparse.weights, dense.weights)
    assert sparse.metrics == pytest.approx(dense.metrics)
    job = sparse_job(dtype=float, optimizer=optimizer, steps=1)
    moved, start = train_here(job, servers=4).weights, initial_weights(job)
    norm = np.sqrt(sum(np.square(moved[name] - start[name]).sum() for name in start))
    assert norm == pytest.approx(0.05, rel=1e-4)


@pytest.mark.parametrize(("ours", "theirs"), [("Adam", "SparseAdam"), ("Adagrad", "Adagrad")])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.needs("torch")
def test_touched_rows_move_as_in_pytorch(ours, theirs):
    import torch

    model = nn.EmbeddingBag(41, 3, sparse=True, dtype=float)
    job = sparse_job(model=model, optimizer=getattr(optim, ours)(0.1), batch_size=5, steps=10)
    job.shuffle = False
    start = torch.tensor(initial_weights(job)["weight"])
    twin = torch.nn.EmbeddingBag.from_pretrained(start, freeze=False, sparse=True)
    optimizer = getattr(torch.optim, theirs)(list(twin.parameters()), 0.1)
    for x, y in zip(*(torch.tensor(job.train[name]).split(5) for name in "xy"), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(twin(x), y).backward()
        optimizer.step()
    assert_close(train_here(job, servers=4).weights, {"weight": twin.weight.detach().numpy()}, 1e-9)


def test_the_trained_model_looks_its_rows_up(expected):
    data = sparse_job().validation
    loss = nn.cross_entropy(expected.model(data["x"]), data["y"])
    assert float(loss) == pytest.approx(expected.metrics["loss"])
    start = initial_weights(sparse_job())["items.weight"]
    np.testing.assert_array_equal(expected.weights["items.weight"][44:], start[44:])


def test_given_and_tied_tables():
    values = np.random.default_rng(0).standard_normal((51, 4), np.float32)
    job = sparse_job()
    job.model.items = nn.Embedding.from_pretrained(values, freeze=False, sparse=True)
    job.model.twin = job.model.items
    result = train_here(job, servers=2)
    np.testing.assert_array_equal(job.model.items.weight.data, values)
    np.testing.assert_array_equal(result.model.twin(np.arange(44, 51)), values[44:])
    np.testing.assert_array_equal(result.weights["twin.weight"], result.weights["items.weight"])
    assert (result.weights["items.weight"][1] != values[1]).all()


def test_a_bad_id_computed_in_mid_run_names_the_table():
    def transform(batch, rng):
        return batch | {"x": batch["x"] + 1000 * (len(batch["x"]) == 1)}

    with pytest.raises((IndexError, ValueError), match=r"'items\.weight'.*id 10\d\d"):
        train_here(sparse_job(transform=transform))


def test_bytes_follow_the_rows_touched_and_only_shards_hold_the_table(tmp_path, monkeypatch):
    def job(rows, steps):
        return sparse_job(rows, optimizer=optim.SGD(0.1), steps=steps)

    small, rows = train_here(job(51, 2), servers=2), 1_000_000
    table_bytes, held, create = rows * 16, [], Shard.__init__
    monkeypatch.setattr(checkpoints, "PART_BYTES", 1 << 17)
    monkeypatch.setattr(resharding, "_READ_BYTES", 1 << 17)

    def untraced(shard, *arguments):
        held.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        create(shard, *arguments)
        tracemalloc.start()

    monkeypatch.setattr(Shard, "__init__", untraced)
    monkeypatch.setattr("parameter_server.storage.tables._ROWS_AT_ONCE", 1 << 14)
    tracemalloc.start()
    try:
        train_here(job(rows, 1), servers=2, run_dir=tmp_path)
        large = train_here(job(rows, 2), servers=2, run_dir=tmp_path, resume=True)
        assert load(tmp_path, job(rows, 2)).model(clicks(2)["x"]).shape == (2, 3)
        held.append(tracemalloc.get_traced_memory()[1])
    finally:
        tracemalloc.stop()
    assert max(held) < table_bytes / 4
    assert large.weights["items.weight"].nbytes == table_bytes
    for name in "bytes_pushed", "bytes_pulled":
        assert column(large, name) == pytest.approx(column(small, name), rel=0.2)
