"""Attention and recurrent layers."""

import sys

import numpy as np

from tapes import nn
from tests.tapes.nn.layer_table.pairing import function, layer


def self_attention(**options):
    return lambda layer, x, *masks: layer(x, x, x, *masks, **options)


def causal(layer, x, padding, future):
    return layer(x, x, x, padding, attn_mask=future, is_causal=True)


def with_mask(layer, query, key, value, mask):
    return layer(query, key, value, attn_mask=mask, average_attn_weights=False)


def rnn_utils(layer):
    """Those of the layer's library."""
    return (nn if isinstance(layer, nn.Module) else sys.modules["torch"].nn).utils.rnn


def packed(layer, x, lengths, *state):
    """Runs a recurrent layer on a padded batch."""
    rnn, batch_first = rnn_utils(layer), layer.batch_first
    sequences = rnn.pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
    output, last = layer(sequences, state[0] if len(state) == 1 else state or None)
    steps = x.shape[int(batch_first)]
    return rnn.pad_packed_sequence(output, batch_first, 0.5, steps + 1)[0], last


def with_state(layer, x, *state):
    return layer(x, state)


FUTURE = np.triu(np.ones((3, 3), bool), 1)
PADDING = np.array([[False, False, True], [False, False, False]])
NOTHING_FOR_ONE_ROW = np.array([[True, False, True, True], [False] * 4, [True] * 4])
attention = "scaled_dot_product_attention"

CASES = [
    function(attention)((2, 3, 2), (2, 4, 2), (2, 4, 3)),
    function(attention, is_causal=True, scale=0.3)((2, 2, 3, 2), (2, 1, 4, 2), (2, 1, 4, 2)),
    function(attention)((2, 3, 2), (2, 4, 2), (2, 4, 3), (3, 4)),
    function(attention, attn_mask=NOTHING_FOR_ONE_ROW)((2, 3, 2), (2, 4, 2), (2, 4, 3)),
    function(attention, enable_gqa=True)((4, 2, 2), (2, 3, 2), (2, 3, 1)),
    layer("MultiheadAttention", 2, 1, 0.0, False, True, True, call=causal)(
        (3, 2, 2), PADDING, FUTURE
    ),
    layer("MultiheadAttention", 4, 2)((3, 2, 4), (2, 2, 4), (2, 2, 4)),
    layer("MultiheadAttention", 4, 2, bias=False, call=self_attention())((3, 4)),
    layer("MultiheadAttention", 4, 2, batch_first=True, call=self_attention())((2, 3, 4), PADDING),
    layer("MultiheadAttention", 4, 2, kdim=2, vdim=3, call=with_mask)(
        (3, 2, 4), (2, 2, 2), (2, 2, 3), (4, 3, 2)
    ),
    layer("TransformerEncoderLayer", 4, 2, 3, 0.0)((3, 2, 4), FUTURE, PADDING),
    layer("TransformerEncoderLayer", 4, 1, 3, 0.0, "gelu", 1e-3, True, True)((2, 3, 4)),
    layer("TransformerDecoderLayer", 3, 1, 2, 0.0, bias=False)((3, 1, 3), (2, 1, 3), FUTURE),
    layer("RNN", 2, 2, nonlinearity="relu")((2, 2)),
    layer("RNN", 1, 2, bias=False, bidirectional=True, call=packed)((3, 2, 1), np.array([1, 3])),
    layer("LSTM", 1, 2, bias=False, proj_size=1, call=packed)((2, 2, 1), np.array([1, 2])),
    layer("RNNCell", 2, 3)((2, 2), (2, 3)),
    layer("LSTMCell", 2, 2, False, call=with_state)((2, 2), (2, 2), (2, 2)),
    layer("GRUCell", 2, 2)((2,)),
    layer("LSTM", 2, 2, 2, bidirectional=True)((3, 1, 2)),
    layer("LSTM", 2, 3, batch_first=True, call=with_state)((2, 3, 2), (1, 2, 3), (1, 2, 3)),
    layer("GRU", 2, 2, 2, False, bidirectional=True)((3, 2), (4, 2)),
    layer("GRU", 3, 2, batch_first=True)((2, 3, 3)),
]
