"""Attention and recurrent layers."""

from typing import Any

import numpy as np

from scripts.benchmarks.layer_cases.case import Case, Input, data, function, hidden, module, padding


def attention(*shape: int, **keywords: Any) -> Case:
    return function("scaled_dot_product_attention", *[hidden(*shape)] * 3, **keywords)


def grouped(batch: int, heads: int, shared: int, *shape: int, **keywords: Any) -> Case:
    inputs = hidden(batch, heads, *shape), *[hidden(batch, shared, *shape)] * 2
    return function("scaled_dot_product_attention", *inputs, **keywords)


def multihead(*shape: int, heads: int, **settings: Any) -> Case:
    settings = {"embed_dim": shape[-1], "num_heads": heads, "batch_first": True, **settings}
    keywords = {"need_weights": False}
    return Case("MultiheadAttention", (hidden(*shape),), settings, keywords, order=(0, 0, 0))


def block(width: int, heads: int) -> dict[str, Any]:
    sizes = {"d_model": width, "nhead": heads, "dim_feedforward": 4 * width}
    return {"dropout": 0.0, "batch_first": True, **sizes}


def encoder(*shape: int, heads: int, mask: Input | None = None, **settings: Any) -> Case:
    settings = block(shape[-1], heads) | settings
    keywords = {"src_key_padding_mask": mask} if mask else {}
    return Case("TransformerEncoderLayer", (hidden(*shape),), settings, keywords)


def encoder_stack(nn: Any, **settings: Any) -> Any:
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(**settings), 2)


def decoder_stack(nn: Any, **settings: Any) -> Any:
    return nn.TransformerDecoder(nn.TransformerDecoderLayer(**settings), 2)


def decoding(layer: Any, rows: int, length: int, width: int, **settings: Any) -> Case:
    """Both inputs are equally long, and the target's future is hidden."""
    future = Input(lambda _: np.triu(np.full((length, length), -np.inf, np.float32), 1))
    inputs = (hidden(rows, length, width),) * 2
    return Case(layer, inputs, block(width, 4) | settings, {"tgt_mask": future})


def recurrent(layer: str, *shape: int, to: int, **settings: Any) -> Case:
    sizes = {"input_size": shape[-1], "hidden_size": to}
    return module(layer, hidden(*shape), batch_first=True, **sizes, **settings)


def packed(layer: str, rows: int, steps: int, width: int, to: int, **settings: Any) -> Case:
    """Sequences of any length up to `steps`, from packing to padding."""

    def build(nn: Any) -> Any:
        class Packed(nn.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                super().__init__()
                self.layer = getattr(nn, layer)(width, to, **settings)

            def forward(self, x: Any, lengths: Any) -> Any:
                sequences = nn.utils.rnn.pack_padded_sequence(x, lengths, True, False)
                return nn.utils.rnn.pad_packed_sequence(self.layer(sequences)[0], True, 0.0, steps)

        return Packed()

    lengths = Input(lambda rng: rng.integers(1, steps + 1, rows))
    return module(build, hidden(rows, steps, width), lengths)


def cell(layer: str, rows: int, width: int, to: int) -> Case:
    inputs = hidden(rows, width), *[hidden(rows, to)] * (2 if layer == "LSTMCell" else 1)
    order = (0, (1, 2)) if layer == "LSTMCell" else None
    return Case(layer, inputs, {"input_size": width, "hidden_size": to}, order=order)


CASES = {
    "attention 64 tokens": attention(32, 4, 64, 32),
    "attention 512 tokens": attention(1, 8, 512, 64),
    "attention causal 64 tokens": attention(32, 4, 64, 32, is_causal=True),
    "attention causal 512 tokens": attention(1, 8, 512, 64, is_causal=True),
    "attention masked": attention(8, 8, 128, 32, attn_mask=padding(8, 1, 1, 128, marks=False)),
    "attention biased": attention(8, 8, 128, 32, attn_mask=data(128, 128)),
    "attention with dropout": attention(8, 8, 128, 32, dropout_p=0.1),
    "attention multihead": multihead(16, 64, 128, heads=4),
    "attention with added keys": multihead(
        16, 64, 128, heads=4, add_bias_kv=True, add_zero_attn=True
    ),
    "attention grouped-query": grouped(4, 8, 2, 128, 64, is_causal=True, enable_gqa=True),
    "attention multi-query": grouped(16, 8, 1, 64, 32),
    "encoder pre-norm": encoder(16, 64, 128, heads=4, activation="gelu", norm_first=True),
    "encoder masked with dropout": encoder(8, 100, 256, heads=8, mask=padding(8, 100), dropout=0.1),
    "encoder stack": module(encoder_stack, hidden(16, 32, 128), **block(128, 4)),
    "decoder layer": decoding("TransformerDecoderLayer", 16, 64, 128),
    "decoder stack": decoding(decoder_stack, 16, 32, 128),
    "transformer": decoding("Transformer", 8, 32, 128, num_encoder_layers=2, num_decoder_layers=2),
    "lstm 32x50 64 to 128": recurrent("LSTM", 32, 50, 64, to=128),
    "lstm 8x100 16 to 32": recurrent("LSTM", 8, 100, 16, to=32),
    "lstm 16x20 256 to 512": recurrent("LSTM", 16, 20, 256, to=512),
    "lstm two layers both ways": recurrent(
        "LSTM", 16, 40, 64, to=64, num_layers=2, bidirectional=True
    ),
    "lstm projected": recurrent("LSTM", 16, 30, 128, to=512, proj_size=128),
    "lstm packed both ways": packed("LSTM", 32, 50, 64, 128, bidirectional=True),
    "lstm cell 32 64 to 128": cell("LSTMCell", 32, 64, 128),
    "lstm cell 64 256 to 512": cell("LSTMCell", 64, 256, 512),
    "gru 32x50 64 to 128": recurrent("GRU", 32, 50, 64, to=128),
    "gru packed": packed("GRU", 16, 20, 256, 512),
    "gru cell 32 64 to 128": cell("GRUCell", 32, 64, 128),
    "rnn 32x50 64 to 128": recurrent("RNN", 32, 50, 64, to=128),
    "rnn relu 16x20 256 to 512": recurrent("RNN", 16, 20, 256, to=512, nonlinearity="relu"),
    "rnn cell 32 64 to 128": cell("RNNCell", 32, 64, 128),
}
