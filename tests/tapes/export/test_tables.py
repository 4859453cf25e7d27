import numpy as np
import pytest

from tapes import nn
from tapes.nn.keys import MISSING, keys_of
from tests.tapes.export.running import assert_same, exported, run

RNG = np.random.default_rng(0)
IDS = np.array([2**62 + 1, -(2**63), 7, 2**62, MISSING])
TEXTS = np.array(["café", "b", None, "a"], object)


def filled(layer, ids):
    """The layer with a row for each id, which holds the id's place from 1."""
    keys = keys_of(ids)
    rows = np.argsort(keys)[:, None].repeat(2, 1).astype(np.float32) + 1
    layer.load_state_dict({"keys": np.sort(keys), "weight": rows})
    return layer.eval()


def test_integer_keys_are_exact_and_a_new_one_reads_zeros(tmp_path):
    path = exported(filled(nn.DynamicEmbedding(2), IDS), IDS[:1], tmp_path)
    rows = run(path, np.append(IDS, [2**62 + 2, 0]))["output"]
    assert rows[:, 0].tolist() == [1, 2, 3, 4, 5, 0, 0]


def test_nan_is_the_missing_key(tmp_path):
    path = exported(filled(nn.DynamicEmbedding(2), IDS), np.array([7.0]), tmp_path)
    assert run(path, np.array([np.nan, 7, 8]))["output"][:, 0].tolist() == [5, 3, 0]


def test_a_table_without_rows_reads_zeros(tmp_path):
    assert not run(exported(nn.DynamicEmbedding(2), IDS, tmp_path), IDS)["output"].any()


def test_text_needs_the_text_of_every_key(tmp_path):
    layer = filled(nn.DynamicEmbedding(2), TEXTS)
    with pytest.raises(ValueError, match="the text of 2 of its 4 is unknown"):
        exported(layer, TEXTS[:1], tmp_path)
    path = exported(layer, TEXTS[:1], tmp_path, texts=["a", "b", "unused"])
    rows = run(path, np.array(["café", "b", "", "a", "cafe", "unused"], object))["output"]
    assert rows[:, 0].tolist() == [1, 2, 3, 4, 0, 0]


def test_an_empty_text_and_a_missing_one_are_not_confused(tmp_path):
    texts = np.array(["", None], object)
    with pytest.raises(ValueError, match="cannot both be ids"):
        exported(filled(nn.DynamicEmbedding(2), texts), texts, tmp_path)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_id_out_of_range_is_an_error(sparse, wrong, tmp_path):
    layer, ids = nn.Embedding(5, 2, sparse=sparse), np.array([4, 0], np.int32)
    assert_same(run(path := exported(layer, ids, tmp_path), ids)["output"], layer(ids))
    with pytest.raises(Exception, match="out of data bounds"):
        run(path, np.array([wrong], np.int32))


def lists(lengths):
    return RNG.integers(6, size=sum(lengths)), np.cumsum([0, *lengths[:-1]])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_each_list_column_has_its_own_length(mode, tmp_path):
    fixed = nn.EmbeddingBag(6, 2, mode=mode, padding_idx=0)
    dynamic = filled(nn.DynamicEmbeddingBag(2, mode=mode), np.arange(4))

    def model(batch):
        return fixed(*batch["a"]) + dynamic(batch["b"]) + fixed(batch["matrix"])

    def batch(a, b):
        return {"a": lists(a), "b": lists(b), "matrix": RNG.integers(6, size=(len(a), 3))}

    path = exported(model, batch([2], [2]), tmp_path)
    for each in batch([0], [0]), batch([0, 3, 0, 9, 1, 0], [1, 1, 0, 0, 2, 5]):
        assert_same(run(path, each)["output"], model(each))


def test_lists_that_go_together_keep_one_length(tmp_path):
    layer = nn.EmbeddingBag(6, 2, mode="sum")

    def model(batch):
        return layer(*batch["ids"], batch["weights"][0])

    def batch(lengths):
        ids, offsets = lists(lengths)
        return {"ids": (ids, offsets), "weights": (RNG.random(len(ids), np.float32), offsets)}

    path, other = exported(model, batch([2, 1]), tmp_path), batch([4, 0, 7])
    assert_same(run(path, other)["output"], model(other))
