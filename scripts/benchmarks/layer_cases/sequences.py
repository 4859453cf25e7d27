"""Attention and recurrent layers."""

from typing import Any

from scripts.benchmarks.layer_cases.case import Case, Input, data, function, hidden, module, padding


def attention(*shape: int, **keywords: Any) -> Case:
    return function("scaled_dot_product_attention", *[hidden(*shape)] * 3, **keywords)


def encoder(*shape: int, heads: int, mask: Input | None = None, **settings: Any) -> Case:
    sizes = {"d_model": shape[-1], "nhead": heads, "dim_feedforward": 4 * shape[-1]}
    settings = {"dropout": 0.0, "batch_first": True, **sizes, **settings}
    keywords = {"src_key_padding_mask": mask} if mask else {}
    return Case("TransformerEncoderLayer", (hidden(*shape),), settings, keywords)


def recurrent(layer: str, *shape: int, to: int, **settings: Any) -> Case:
    sizes = {"input_size": shape[-1], "hidden_size": to}
    return module(layer, hidden(*shape), batch_first=True, **sizes, **settings)


CASES = {
    "attention 64 tokens": attention(32, 4, 64, 32),
    "attention 512 tokens": attention(1, 8, 512, 64),
    "attention causal 64 tokens": attention(32, 4, 64, 32, is_causal=True),
    "attention causal 512 tokens": attention(1, 8, 512, 64, is_causal=True),
    "attention masked": attention(8, 8, 128, 32, attn_mask=padding(8, 1, 1, 128, marks=False)),
    "attention biased": attention(8, 8, 128, 32, attn_mask=data(128, 128)),
    "attention with dropout": attention(8, 8, 128, 32, dropout_p=0.1),
    "attention multihead": Case(
        "MultiheadAttention",
        (hidden(16, 64, 128),),
        {"embed_dim": 128, "num_heads": 4, "batch_first": True},
        {"need_weights": False},
        order=(0, 0, 0),
    ),
    "encoder pre-norm": encoder(16, 64, 128, heads=4, activation="gelu", norm_first=True),
    "encoder masked with dropout": encoder(8, 100, 256, heads=8, mask=padding(8, 100), dropout=0.1),
    "lstm 32x50 64 to 128": recurrent("LSTM", 32, 50, 64, to=128),
    "lstm 8x100 16 to 32": recurrent("LSTM", 8, 100, 16, to=32),
    "lstm 16x20 256 to 512": recurrent("LSTM", 16, 20, 256, to=512),
    "lstm two layers both ways": recurrent(
        "LSTM", 16, 40, 64, to=64, num_layers=2, bidirectional=True
    ),
    "gru 32x50 64 to 128": recurrent("GRU", 32, 50, 64, to=128),
}
