"""Sequences with lengths: PyTorch's spelling, traces that serve any lengths, and bad input."""

import copy

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.nn.utils import rnn
from tests.tapes.compiler.comparing import compare
from tests.tapes.kernels.cpu.test_rowwise import uniform
from tests.tapes.nn.layer_table.sequences import packed

SEQUENCES = [np.arange(2 * n).reshape(n, 2) + 10 * n for n in (2, 4, 1, 3)]


@pytest.fixture
def theirs():
    import torch

    return torch.nn.utils.rnn, [torch.tensor(each) for each in SEQUENCES]


@pytest.mark.parametrize("options", [(), (True, -1.0), (False, 7, "left")])
@pytest.mark.needs("torch")
def test_padding_is_pytorchs(theirs, options):
    expected = theirs[0].pad_sequence(theirs[1], *options).numpy()
    np.testing.assert_array_equal(rnn.pad_sequence(SEQUENCES, *options), expected, strict=True)


@pytest.mark.needs("torch")
def test_the_fields_are_pytorchs_and_rebuild_the_sequence(theirs):
    ours, expected = rnn.pack_sequence(SEQUENCES, False), theirs[0].pack_sequence(theirs[1], False)
    for field, wanted in zip(ours, expected, strict=True):
        np.testing.assert_array_equal(field, wanted.numpy(), strict=True)
    rebuilt = rnn.PackedSequence(*expected), rnn.PackedSequence(*list(ours)[:3]), copy.copy(ours)
    for sequence in rebuilt:
        for options in (), (True, -1.0, 6):
            padded = theirs[0].pad_packed_sequence(expected, *options)
            for got, want in zip(rnn.pad_packed_sequence(sequence, *options), padded, strict=True):
                np.testing.assert_array_equal(got, want.numpy(), strict=True)


def test_padding_and_packing_are_undone():
    np.testing.assert_equal(rnn.unpack_sequence(rnn.pack_sequence(SEQUENCES, False)), SEQUENCES)
    padded = rnn.pad_sequence(SEQUENCES, True)
    np.testing.assert_equal(rnn.unpad_sequence(padded, [2, 4, 1, 3], True), SEQUENCES)


def test_deltas_pass_through_every_helper():
    def doubled(*sequences):
        data, *layout = rnn.pack_sequence(sequences, False)
        return rnn.pad_packed_sequence(rnn.PackedSequence(data * data, *layout))[0]

    tapes.gradcheck(doubled, *(each / 10 for each in SEQUENCES))


def test_a_batch_keeps_its_length_unless_it_is_given_another():
    sequences = rnn.pack_padded_sequence(np.ones((5, 2)), [3, 1])
    assert rnn.pad_packed_sequence(sequences)[0].sum(1).tolist() == [2, 1, 1, 0, 0]
    assert rnn.pad_packed_sequence(sequences, total_length=3)[0].sum(1).tolist() == [2, 1, 1]


@pytest.mark.parametrize("units", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_one_trace_serves_all_lengths(units):
    def loss(model, batch):
        output, (hidden, cell) = packed(model, batch["x"], batch["lengths"])
        return np.square(output).sum() + hidden.sum() * cell.sum()

    lengths = np.random.default_rng(0).integers(1, 6, (6, 4))
    batches = [{"x": uniform(5, 4, 2, seed=n), "lengths": lengths[n]} for n in range(6)]
    model = nn.LSTM(2, units, 2, bidirectional=True, proj_size=2)
    runs, messages = compare(lambda: tapes.grad(loss), model, batches)
    assert runs == 2 and not messages


def test_a_replay_checks_the_lengths():
    compiled = tapes.compile(lambda x, lengths: rnn.pack_padded_sequence(x, lengths).padded * 2)
    for _ in range(3):
        compiled(np.ones((3, 2)), np.array([3, 1]))
    with pytest.raises(IndexError, match="the length 4 is out of range"):
        compiled(np.ones((3, 2)), np.array([4, 1]))


X = np.ones((3, 2, 4), np.float32)
MISTAKES = {
    "the length 0 is out of range": lambda: rnn.pack_padded_sequence(X, [2, 0]),
    "enforce_sorted=False": lambda: rnn.pack_padded_sequence(X, np.array([1, 2], np.uint8)),
    r"\(2,\) do not fit.*batch_first=True": lambda: rnn.pack_padded_sequence(X, [2, 1], True),
    "must be integers": lambda: rnn.pack_padded_sequence(X, [2.0, 1.0]),
    "total_length=1, the length 2": lambda: rnn.pad_packed_sequence(
        rnn.pack_padded_sequence(X, [2, 1]), total_length=1
    ),
    "needs a PackedSequence": lambda: rnn.pad_packed_sequence(X),
    "use pack_padded_sequence": lambda: rnn.PackedSequence(X, [3, 2]),
    "differ only in their first axis": lambda: rnn.pad_sequence([X, X[0]]),
    "padding_side": lambda: rnn.pad_sequence([X], padding_side="top"),
    "needs 3 axes": lambda: nn.GRU(4, 2)(rnn.pack_padded_sequence(X[0], [2, 2, 1, 1])),
    "proj_size must be": lambda: nn.LSTM(4, 2, proj_size=2),
    "nonlinearity": lambda: nn.RNN(4, 2, 1, True),
    "1 or 2 axes": lambda: nn.GRUCell(4, 2)(X),
    r"2 initial state\(s\)": lambda: nn.LSTMCell(4, 4)(X[0], X[0]),
    "enable_gqa=True": lambda: nn.scaled_dot_product_attention(X.T, X.T[:2], X.T[:2]),
    "must divide": lambda: nn.scaled_dot_product_attention(X, X[:2], X[:2], enable_gqa=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        MISTAKES[message]()
