"""Sparse tables: rows drawn by id, pulled by id, and pushed by id."""

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.autodiff.passes import differentiate
from tapes.devices import to_host
from tapes.kernels.rows import argmax_by_id
from tests import strict_array


@pytest.mark.parametrize("width", [1, 7, 32])
def test_a_row_depends_on_seed_name_and_id_alone(width):
    table = nn.Embedding(5000, width, sparse=True).weight
    whole = nn.Embedding(5000, width).weight.initial(3, "users")
    ids = np.random.default_rng(0).integers(5000, size=1237)
    for part in ids, ids[:1], ids[:0]:
        np.testing.assert_array_equal(
            table.initial_lookup(3, "users")(part), whole[part], strict=True
        )
    for seed, name in (4, "users"), (3, "items"):
        assert (table.initial_lookup(seed, name)(ids) != whole[ids]).all()


def test_rows_are_independent_standard_normals():
    rows = nn.Embedding(10**12, 8, sparse=True)(np.arange(10**11, 10**11 + 50_000))
    neighbours = np.hstack([rows[:-1], rows[1:]])
    np.testing.assert_allclose(neighbours.T @ neighbours / len(rows), np.eye(16), atol=0.025)
    assert np.mean(rows**4) == pytest.approx(3, abs=0.06)


def test_given_rows_are_kept():
    given = np.arange(12.0).reshape(4, 3)
    table = nn.Embedding.from_pretrained(given, sparse=True).weight
    assert not table.is_trainable
    np.testing.assert_array_equal(table.initial_lookup(1, "any")(np.array([1, 3])), given[1::2])


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("upload", [np.asarray, strict_array.asarray])
def test_sparse_and_dense_agree_and_only_named_rows_move(kind, upload):
    ids = np.array([[9, 2, 9], [4, 0, 2]], np.uint8)
    dense, sparse = (kind(10, 3, padding_idx=4, sparse=flag) for flag in (False, True))
    pulled = []
    sparse.weight.source = lambda ids: pulled.append(ids.tolist()) or dense.weight.data[ids]

    def run(layer, ids):
        def loss():
            return np.sin(layer(ids)).sum() + layer(ids[:1] // 2).sum()

        return differentiate(loss, rng=np.random.default_rng)

    expected, actual = run(dense, ids), run(sparse, upload(ids))
    delta = actual.deltas[sparse.weight]
    assert pulled == [[0, 2, 4, 9], [1, 4]]
    assert delta.ids.tolist() == [0, 1, 2, 9]
    assert float(actual.value) == pytest.approx(float(expected.value))
    np.testing.assert_allclose(to_host(delta.to_dense(10)), expected.deltas[dense.weight], 1e-6)
    np.testing.assert_equal(sparse.state_dict(), dense.state_dict())
    assert not dense.weight.data[4].any()


def test_a_huge_table_is_never_built():
    layer = nn.Embedding(10**12, 4, sparse=True)
    delta = tapes.grad(lambda layer: layer([10**12 - 1, 5, 5]).sum())(layer)["weight"]
    assert (delta.ids.tolist(), delta.rows[:, 0].tolist()) == ([5, 10**12 - 1], [2, 1])


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("culprit", [-1, 10, 2.5])
def test_a_bad_id_names_the_table_and_the_id(sparse, culprit):
    model = nn.ModuleDict({"users": nn.Embedding(10, 2, sparse=sparse)})
    with pytest.raises((IndexError, TypeError), match=f"'users.weight'.*id {culprit} "):
        model["users"](np.array([3, culprit]))


def test_a_served_table_cannot_be_used_whole():
    layer = nn.Embedding(4, 2, sparse=True)
    layer.weight.source = lambda ids: np.zeros((len(ids), 2), np.float32)
    with pytest.raises(TypeError, match="sparse=False"):
        nn.linear(np.ones(2), layer.weight)


def test_a_large_bags_maximum_is_its_first_largest_row_or_nan():
    rng = np.random.default_rng(0)
    rows, ids = rng.integers(-3, 3, (900, 37)).astype(np.float32), rng.integers(0, 99, 900) * 2
    rows[rng.random(rows.shape) < 0.02], rows[ids == 4] = np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        expected = argmax_by_id.plain(rows, ids, 200)
    np.testing.assert_array_equal(argmax_by_id.cpu(rows, ids, 200), expected)
