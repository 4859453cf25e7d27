"""A free second axis, for padded sequences."""

import numpy as np
import pytest

import tapes
from tapes import nn
from tests.tapes.export.running import assert_same, exported, run, session_of
from tests.tapes.nn.layer_table.sequences import packed

WORDS = {"x": "words"}


def ids(*shape):
    return np.random.default_rng(0).integers(1, 9, shape)


class Text(nn.Module):
    def __init__(self):
        self.words, self.places = nn.Embedding(9, 8), nn.Embedding(12, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.conv, self.lstm = nn.Conv1d(8, 4, 3, padding=1), nn.LSTM(8, 4, batch_first=True)
        self.bag = nn.EmbeddingBag(9, 4, padding_idx=1)

    def pooled(self, x):
        return (self.words(x) * (x > 1)[..., None]).sum(1) / x.shape[1]

    def convolved(self, x):
        return self.conv(self.words(x).transpose(0, 2, 1)).max(-1)

    def bagged(self, x):
        return self.bag(x)

    def attended(self, x):
        return self.encoder(self.words(x), src_key_padding_mask=x == 1).mean(1)

    def placed(self, x):
        length = x.shape[1]
        later = np.triu(np.ones((length, length), bool), 1)
        return self.encoder(self.words(x) + self.places(np.arange(length)), src_mask=later)


@pytest.mark.parametrize("width", [2, 12])
@pytest.mark.parametrize("name", ["pooled", "convolved", "bagged", "attended"])
def test_any_length(name, width, tmp_path):
    model = getattr(Text().eval(), name)
    path = exported(model, ids(4, width), tmp_path, lengths=WORDS)
    assert session_of(path).get_inputs()[0].shape == ["batch", "words"]
    for x in ids(1, 1), ids(3, 7), ids(2, 40):
        assert_same(run(path, x)["output"], model(x))


def test_positions_reach_as_far_as_the_example(tmp_path):
    model = Text().eval().placed
    path = exported(model, ids(4, 10), tmp_path, lengths=WORDS)
    assert session_of(path).get_inputs()[0].shape == ["batch", "words_up_to_10"]
    for x in ids(1, 1), ids(3, 4), ids(2, 10):
        assert_same(run(path, x)["output"], model(x))
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        run(path, ids(2, 11))


def test_two_lengths_that_are_equal_in_the_example(tmp_path):
    def model(batch):
        return batch["a"].sum(1) / batch["a"].shape[1] + batch["b"].shape[1] * batch["b"][:, 0]

    path = exported(model, {"a": ids(4, 6), "b": ids(4, 6)}, tmp_path, lengths={"a": "m", "b": "n"})
    batch = {"a": ids(3, 2), "b": ids(3, 15)}
    assert_same(run(path, batch)["output"], model(batch))


@pytest.mark.parametrize("units", [3, 40])
def test_packed_sequences_take_any_lengths_within_the_examples(units, tmp_path):
    words = nn.Embedding(9, 4)
    lstm = nn.LSTM(4, units, batch_first=True, bidirectional=True, proj_size=2)

    def model(batch):
        output, (_, cell) = packed(lstm, words(batch["x"]), batch["n"])
        return output * cell.sum((0, 2))[:, None, None]

    path = exported(model, {"x": ids(2, 3), "n": np.array([3, 1])}, tmp_path)
    batch = {"x": ids(5, 3), "n": np.array([1, 2, 3, 2, 1])}
    assert_same(run(path, batch)["output"], model(batch))


def test_a_transformer_takes_any_two_lengths(tmp_path):
    words, layer = nn.Embedding(9, 4), nn.Transformer(4, 2, 1, 1, 8, batch_first=True).eval()

    def model(batch):
        source, target = words(batch["a"]), words(batch["b"])
        return layer(source, target, memory_key_padding_mask=batch["a"] == 1, tgt_is_causal=True)

    path = exported(model, {"a": ids(4, 6), "b": ids(4, 9)}, tmp_path, lengths={"a": "m", "b": "n"})
    batch = {"a": ids(3, 11), "b": ids(3, 2)}
    assert_same(run(path, batch)["output"], model(batch))


def test_what_depends_on_the_length_otherwise_is_refused(tmp_path):
    text = Text().eval()
    for model, words in [
        (lambda x: text.lstm(text.words(x))[0], "a fixed length"),
        (lambda x: nn.pad(text.words(x).mT, (1, 1), "reflect"), "a fixed length"),
        (lambda x: x.sum(1) / min(x.shape[1], 4), "gives another"),
        (lambda x: x.sum(1) / min(x.shape[1], 16), "gives another"),
    ]:
        with pytest.raises(ValueError, match=words):
            exported(model, ids(4, 12), tmp_path, lengths=WORDS)
    assert not list(tmp_path.iterdir())


def test_the_length_of_a_packed_sequence_is_not_freed(tmp_path):
    text = Text().eval()

    def model(batch):
        words = nn.utils.rnn.pack_padded_sequence(text.words(batch["x"]), batch["n"], True, False)
        return text.lstm(words)[1][0][0]

    with pytest.raises(ValueError, match="leave out `lengths`"):
        exported(model, {"x": ids(2, 5), "n": np.array([5, 3])}, tmp_path, lengths=WORDS)


@pytest.mark.parametrize(
    ("lengths", "words"),
    [
        (["a"], "must name"),
        ({"c": "n"}, r"only \['a', 'b'\] have"),
        ({"a": "batch"}, "a new name"),
        ({"a": 1}, "a new name"),
        ({"a": "n", "b": "n"}, "differ in the axis"),
    ],
)
def test_lengths_that_do_not_fit(lengths, words, tmp_path):
    example = {"a": ids(4, 2), "b": ids(4, 3), "c": ids(4)}
    with pytest.raises((TypeError, ValueError), match=words):
        tapes.to_onnx(lambda batch: batch, example, tmp_path / "model.onnx", lengths=lengths)
