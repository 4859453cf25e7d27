"""Dynamic embeddings outside a run: keys, initial rows, deltas, bags and loading."""

from typing import NamedTuple

import numpy as np
import pytest
import xxhash

import tapes
from tapes import nn
from tapes.kernels.keys import distinct_keys, draw_rows
from tapes.nn.keys import MISSING, keys_of

INT64 = np.iinfo(np.int64)


def loaded(layer, keys, seed=0):
    rows = np.random.default_rng(seed).standard_normal((len(keys), layer.embedding_dim), "f")
    layer.load_state_dict({"keys": np.array(keys), "weight": rows})
    return layer.eval(), rows


def test_text_is_keyed_by_xxh3():
    assert keys_of(np.array([""])).view(np.uint64) == [0x2D06800538D394C2]  # its test vector
    expected = xxhash.xxh3_64_intdigest("né".encode())
    for dtype in str, object, np.dtypes.StringDType():
        assert keys_of(np.array(["né"], dtype)).view(np.uint64) == [expected]
    assert keys_of(np.array(["né".encode()])).view(np.uint64) == [expected]
    assert keys_of(np.array([b"\xff"])) == [MISSING]


@pytest.mark.parametrize(
    "ids",
    [
        np.array([7.0, np.nan]),
        np.array([7.0, np.nan], np.float32),
        np.array([7, None]),
        np.array([7.0, float("nan")], object),
        np.array([np.uint8(7), None]),
        np.ma.array([7, 8], mask=[False, True]),
    ],
)
def test_an_id_and_a_gap_have_one_key_however_they_are_held(ids):
    assert keys_of(ids).tolist() == [7, MISSING]


def test_ids_keep_every_bit():
    ids = [INT64.min, INT64.min + 1, -1, 0, 2**53, 2**53 + 1, INT64.max]
    assert keys_of(np.array([*ids, None]))[:-1].tolist() == ids
    assert keys_of(np.array([2**64 - 2], np.uint64)) == keys_of(np.array([2**64 - 2], object)) == -2
    rows = np.asarray(nn.DynamicEmbedding(2)([*ids, None, "", "0"]))
    assert len(np.unique(rows, axis=0)) == len(ids) + 3


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.array([1.5]), "1.5 is not a whole number"),
        (np.array([np.inf]), "inf is not a whole number"),
        (np.array([2.0**60]), "float64, which cannot tell it from its neighbours"),
        (np.array([2**25], np.float32), "float32, which cannot tell"),
        ([2**64], "does not fit in 64 bits"),
        (np.array(["2024-01-01"], "M8[D]"), "not datetime64"),
        ([[1], [2, 3]], "DynamicEmbeddingBag"),
    ],
)
def test_what_is_no_id_is_refused(ids, message):
    with pytest.raises((TypeError, ValueError), match=f"DynamicEmbedding 'weight': .*{message}"):
        nn.DynamicEmbedding(2)(ids)


@pytest.mark.parametrize(
    "bad", [{"std": -1}, {"min_count": 0}, {"steps_to_live": 1.5}, {"max_rows": 0}, {"mode": "x"}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"DynamicEmbeddingBag: {next(iter(bad))} must be"):
        nn.DynamicEmbeddingBag(4, **bad)


def test_initial_rows_are_normal_and_follow_the_name_and_the_key_alone():
    model = nn.ModuleDict({name: nn.DynamicEmbedding(5, std=0.5) for name in "ab"})
    rows = np.asarray(model["a"](np.arange(20_000)))
    assert abs(rows.mean()) < 0.005 and abs(rows.std() - 0.5) < 0.005
    assert abs((abs(rows) > 1).mean() - 0.0455) < 0.003
    assert abs(np.corrcoef(np.c_[rows[1:], rows[:-1]].T) - np.eye(10)).max() < 0.03
    assert np.array_equal(model["a"](np.array([[9, 3]])), rows[None, [9, 3]])
    assert not np.array_equal(model["b"](np.array([9])), rows[[9]])
    assert not np.asarray(model.eval()["a"](np.array([9]))).any()


@pytest.mark.parametrize("width", [1, 4, 7])
def test_the_kernels_give_the_bits_of_their_plain_versions(width):
    rng = np.random.default_rng(width)
    keys = rng.choice([INT64.min, 0, *rng.integers(INT64.min, INT64.max, 500)], 900)
    for found, expected in zip(distinct_keys.cpu(keys), distinct_keys.plain(keys), strict=True):
        assert np.array_equal(found, expected)
    rows, places = np.zeros((2, 900, width), np.float32), rng.permutation(900)
    draw_rows.cpu(keys, 2**62 + 1, 0.3, rows[0], places)
    draw_rows.plain(keys, 2**62 + 1, 0.3, rows[1], places)
    assert rows[0].tobytes() == rows[1].tobytes()


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.needs("torch")
def test_a_bag_matches_pytorch(mode):
    import torch

    keys, places, offsets = (
        np.array([50, -3, 2**60]),
        np.array([0, 2, 2, 1, 0]),
        np.array([0, 3, 3]),
    )
    layer, rows = loaded(nn.DynamicEmbeddingBag(4, mode=mode), keys)
    peer = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(rows), freeze=False, mode=mode)
    expected = peer(torch.tensor(places), torch.tensor(offsets))
    (expected**2).sum().backward()
    np.testing.assert_allclose(layer((keys[places], offsets)), expected.detach(), 1e-6)
    delta = tapes.grad(lambda layer: (layer(keys[places], offsets) ** 2).sum())(layer)["weight"]
    assert delta.ids.tolist() == sorted(keys)
    np.testing.assert_allclose(delta.rows, peer.weight.grad[keys.argsort()], 1e-5)


def test_a_state_holds_sorted_keys_and_loads_into_a_table_of_any_size():
    layer, rows = loaded(nn.DynamicEmbedding(3), ["b", "a", "c"])
    state = nn.Sequential(layer).state_dict()
    assert state.keys() == {"0.keys", "0.weight"} and (np.diff(state["0.keys"] / 2) > 0).all()
    other = nn.Sequential(loaded(nn.DynamicEmbedding(3), [1])[0])
    other.load_state_dict(state)
    assert np.array_equal(other(np.array(["a", "b", "new"])), [rows[1], rows[0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": np.ones((1, 3))}, "needs both 'keys' and 'weight'"),
        ({"keys": [1, 2], "weight": np.ones((1, 3))}, "needs a row of 3 for each"),
        ({"keys": [1, 1], "weight": np.ones((2, 3))}, "the key 1 more than once"),
    ],
)
def test_a_bad_state_changes_nothing(state, message):
    layer, rows = loaded(nn.DynamicEmbedding(3), [5])
    with pytest.raises(ValueError, match=message):
        layer.load_state_dict(state, strict=False)
    assert np.array_equal(layer([5]), rows)


class Lists(NamedTuple):
    values: np.ndarray
    offsets: np.ndarray


@pytest.mark.parametrize(("mode", "traces"), [("mean", 1), ("sum", 1), ("max", 4)])
@pytest.mark.filterwarnings("error")
def test_one_trace_sums_lists_of_any_length(mode, traces):
    def loss(layer, lists):
        runs.append(len(lists.offsets))
        return (layer(lists) ** 2).sum()

    layer, runs = nn.DynamicEmbeddingBag(3, std=1, mode=mode), []
    compiled = tapes.compile(tapes.value_and_grad(loss))
    columns = [Lists(np.arange(n) % 5, np.array([0, 0, n // 2])) for n in (4, 1, 9, 30)] * 3
    found = [compiled(layer, lists) for lists in columns]
    assert len(runs) == 2 * traces  # each is checked once
    for lists, (value, deltas) in zip(columns, found, strict=True):
        expected, wanted = tapes.value_and_grad(loss)(layer, lists)
        assert value == expected and np.array_equal(deltas["weight"].rows, wanted["weight"].rows)


def test_bags_may_be_empty_and_looked_up_under_a_nested_gradient():
    layer, offsets = nn.DynamicEmbeddingBag(2, std=1), np.array([0, 2])
    assert np.array_equal(layer(np.zeros(0, int), np.array([0, 0])), np.zeros((2, 2)))

    def squares(layer, scale=1.0):
        return (scale * layer(["a", "b", "a"], offsets) ** 2).sum()

    def slope(layer):
        return tapes.grad(lambda scale: squares(layer, scale))(np.float32(3))

    nested, plain = (tapes.grad(each)(layer)["weight"] for each in (slope, squares))
    np.testing.assert_allclose(nested.rows, plain.rows, 1e-6)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_finite_differences_agree_for_the_keys_that_have_rows(mode):
    layer = loaded(nn.DynamicEmbeddingBag(2, mode=mode), [-9, 2**60, 4])[0].train()
    assert tapes.gradcheck(lambda layer: layer([4, 77, -9, 4], np.array([0, 3])) ** 2, layer)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_takes_lists_of_any_length(mode):
    layer = nn.DynamicEmbeddingBag(3, mode=mode)
    lists = [[2**62 + 1, None], None, np.array([2**63 + 1], np.uint64), np.nan, ["a"], []]
    expected = layer([2**62 + 1, None, 2**63 + 1, "a"], np.array([0, 2, 2, 3, 3, 4]))
    assert np.array_equal(layer(lists), expected)
    assert np.array_equal(layer([None, None]), np.zeros((2, 3)))
    with pytest.raises(ValueError, match="without offsets"):
        layer(["ab", "c"])
