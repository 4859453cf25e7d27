"""Attention and recurrent layers."""

import numpy as np

from tests.tapes.nn.layer_table.pairing import function, layer


def self_attention(**options):
    return lambda layer, x, *masks: layer(x, x, x, *masks, **options)


def with_mask(layer, query, key, value, mask):
    return layer(query, key, value, attn_mask=mask, average_attn_weights=False)


FUTURE = np.triu(np.ones((3, 3), bool), 1)
PADDING = np.array([[False, False, True], [False, False, False]])
NOTHING_FOR_ONE_ROW = np.array([[True, False, True, True], [False] * 4, [True] * 4])
attention = "scaled_dot_product_attention"

CASES = [
    function(attention)((2, 3, 2), (2, 4, 2), (2, 4, 3)),
    function(attention, is_causal=True, scale=0.3)((2, 2, 3, 2), (2, 1, 4, 2), (2, 1, 4, 2)),
    function(attention)((2, 3, 2), (2, 4, 2), (2, 4, 3), (3, 4)),
    function(attention, attn_mask=NOTHING_FOR_ONE_ROW)((2, 3, 2), (2, 4, 2), (2, 4, 3)),
    layer("MultiheadAttention", 4, 2)((3, 2, 4), (2, 2, 4), (2, 2, 4)),
    layer("MultiheadAttention", 4, 2, bias=False, call=self_attention())((3, 4)),
    layer("MultiheadAttention", 4, 2, batch_first=True, call=self_attention())((2, 3, 4), PADDING),
    layer("MultiheadAttention", 4, 2, kdim=2, vdim=3, call=with_mask)(
        (3, 2, 4), (2, 2, 2), (2, 2, 3), (4, 3, 2)
    ),
    layer("TransformerEncoderLayer", 4, 2, 3, 0.0)((3, 2, 4), FUTURE, PADDING),
    layer("TransformerEncoderLayer", 4, 1, 3, 0.0, "gelu", 1e-3, True, True)((2, 3, 4)),
    layer("LSTM", 2, 2, 2, bidirectional=True)((3, 1, 2)),
    layer("LSTM", 2, 3, batch_first=True, call=lambda layer, x, *state: layer(x, state))(
        (2, 3, 2), (1, 2, 3), (1, 2, 3)
    ),
    layer("GRU", 2, 2, 2, False, bidirectional=True)((3, 2), (4, 2)),
    layer("GRU", 3, 2, batch_first=True)((2, 3, 3)),
]
