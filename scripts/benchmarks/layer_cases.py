"""Every built-in layer and loss at ordinary shapes. One case builds the layer of either library."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rng = np.random.Generator


@dataclass(frozen=True)
class Input:
    """One argument of a layer."""

    draw: Callable[[Rng], NDArray[Any]]
    needs_delta: bool = False
    has_channels: bool = False  # on axis 1, so they may lie first or last in memory


@dataclass(frozen=True)
class Case:
    """A class or a function that both libraries have under one name, and what it is given."""

    layer: str
    inputs: tuple[Input, ...]
    settings: dict[str, Any] | None = None  # of a class; None for a function
    keywords: dict[str, Any] = field(default_factory=dict)  # of the call; an Input is drawn
    order: tuple[int, ...] | None = None  # the inputs by position, if one is passed twice

    @property
    def is_random(self) -> bool:
        """With dropout the two libraries' results cannot be compared."""
        options = (self.settings or {}) | self.keywords
        return any(options.get(name) for name in ("p", "dropout", "dropout_p"))


def data(*shape: int, has_channels: bool = False) -> Input:
    return Input(lambda rng: rng.standard_normal(shape, np.float32), False, has_channels)


def hidden(*shape: int) -> Input:
    """The output of an earlier layer."""
    return Input(data(*shape).draw, needs_delta=True)


def maps(*shape: int) -> Input:
    """The output of an earlier convolution."""
    return Input(data(*shape).draw, needs_delta=True, has_channels=True)


def ids(limit: int, *shape: int) -> Input:
    return Input(lambda rng: rng.integers(limit, size=shape))


def fractions(*shape: int) -> Input:
    return Input(lambda rng: rng.random(shape, np.float32))


def padding(*shape: int, marks: bool = True) -> Input:
    """A mask that is `marks` past each sequence's end, which is in its second half."""
    *rows, length = shape
    lengths = length // 2, length + 1, (*rows, 1)
    return Input(lambda rng: (np.arange(length) >= rng.integers(*lengths)) == marks)


def module(layer: str, *inputs: Input, **settings: Any) -> Case:
    return Case(layer, inputs, settings)


def function(layer: str, *inputs: Input, **keywords: Any) -> Case:
    return Case(layer, inputs, None, keywords)


def linear(x: Callable[..., Input], *shape: int, to: int) -> Case:
    return module("Linear", x(*shape), in_features=shape[-1], out_features=to)


def conv(*shape: int, to: int, size: int, is_first: bool = False, **settings: int) -> Case:
    x = data(*shape, has_channels=True) if is_first else maps(*shape)
    settings = {"padding": settings.get("dilation", 1) * (size // 2), **settings}
    sizes = {"in_channels": shape[1], "out_channels": to, "kernel_size": size}
    return module(f"Conv{len(shape) - 2}d", x, **sizes, **settings)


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


def table(layer: str, rows: int, width: int, *shape: int, **settings: Any) -> Case:
    return module(layer, ids(rows, *shape), num_embeddings=rows, embedding_dim=width, **settings)


ACTIVATIONS = "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh", "Softplus"

CASES = {
    "linear 32x64 to 64": linear(hidden, 32, 64, to=64),
    "linear first 128x784 to 256": linear(data, 128, 784, to=256),
    "linear 256x100 to 10": linear(hidden, 256, 100, to=10),
    "linear 32x64x128 to 512": linear(hidden, 32, 64, 128, to=512),
    "linear 256x768 to 768": linear(hidden, 256, 768, to=768),
    "linear 16x2048 to 1000": linear(hidden, 16, 2048, to=1000),
    "conv first 3x3 1 to 32 at 28": conv(64, 1, 28, 28, to=32, size=3, is_first=True),
    "conv first 3x3 3 to 32 at 32": conv(32, 3, 32, 32, to=32, size=3, is_first=True),
    "conv first 7x7/2 3 to 64 at 224": conv(2, 3, 224, 224, to=64, size=7, stride=2, is_first=True),
    "conv patches 4x4/4 3 to 128 at 32": conv(
        32, 3, 32, 32, to=128, size=4, stride=4, padding=0, is_first=True
    ),
    "conv 3x3 16 to 16 at 32": conv(32, 16, 32, 32, to=16, size=3),
    "conv 3x3 32 to 64 at 14": conv(64, 32, 14, 14, to=64, size=3),
    "conv 3x3 64 to 64 at 56": conv(2, 64, 56, 56, to=64, size=3),
    "conv 3x3 512 to 512 at 7": conv(4, 512, 7, 7, to=512, size=3),
    "conv 5x5 6 to 16 at 14": conv(64, 6, 14, 14, to=16, size=5, padding=0),
    "conv strided 3x3/2 64 to 128 at 28": conv(8, 64, 28, 28, to=128, size=3, stride=2),
    "conv 1x1 32 to 64 at 16": conv(32, 32, 16, 16, to=64, size=1),
    "conv 1x1 256 to 64 at 28": conv(8, 256, 28, 28, to=64, size=1),
    "conv strided 1x1/2 64 to 128 at 56": conv(4, 64, 56, 56, to=128, size=1, stride=2),
    "conv depthwise 3x3 64 at 16": conv(32, 64, 16, 16, to=64, size=3, groups=64),
    "conv depthwise 3x3/2 96 at 56": conv(4, 96, 56, 56, to=96, size=3, stride=2, groups=96),
    "conv depthwise 7x7 96 at 14": conv(16, 96, 14, 14, to=96, size=7, groups=96),
    "conv grouped 4x32 at 14": conv(16, 128, 14, 14, to=128, size=3, groups=4),
    "conv grouped 32x4 at 28": conv(4, 128, 28, 28, to=128, size=3, groups=32),
    "conv dilated 3x3 64 to 64 at 28": conv(8, 64, 28, 28, to=64, size=3, dilation=2),
    "conv 1-d first 9 4 to 32 at 1024": conv(16, 4, 1024, to=32, size=9, is_first=True),
    "conv 1-d 5 64 to 128 at 128": conv(32, 64, 128, to=128, size=5),
    "conv 1-d depthwise 15 128 at 128": conv(16, 128, 128, to=128, size=15, groups=128),
    "pool max 2x2": module("MaxPool2d", maps(64, 32, 28, 28), kernel_size=2),
    "pool max 3x3/2": module(
        "MaxPool2d", maps(2, 64, 112, 112), kernel_size=3, stride=2, padding=1
    ),
    "pool max 1-d": module("MaxPool1d", maps(32, 64, 256), kernel_size=2),
    "pool max global": module("AdaptiveMaxPool2d", maps(32, 128, 8, 8), output_size=1),
    "pool max global 1-d": module("AdaptiveMaxPool1d", maps(32, 128, 128), output_size=1),
    "pool average 2x2": module("AvgPool2d", maps(64, 32, 28, 28), kernel_size=2),
    "pool average 3x3": module(
        "AvgPool2d", maps(8, 64, 28, 28), kernel_size=3, stride=1, padding=1
    ),
    "pool average 1-d": module("AvgPool1d", maps(32, 64, 256), kernel_size=4),
    "pool average global": module("AdaptiveAvgPool2d", maps(16, 512, 7, 7), output_size=1),
    "pool average to 4x4": module("AdaptiveAvgPool2d", maps(32, 64, 14, 14), output_size=4),
    "pool average global 1-d": module("AdaptiveAvgPool1d", maps(32, 128, 128), output_size=1),
    "norm batch 256x256": module("BatchNorm1d", hidden(256, 256), num_features=256),
    "norm batch 1-d 64 at 256": module("BatchNorm1d", maps(32, 64, 256), num_features=64),
    "norm batch 16 at 32": module("BatchNorm2d", maps(32, 16, 32, 32), num_features=16),
    "norm batch 64 at 56": module("BatchNorm2d", maps(8, 64, 56, 56), num_features=64),
    "norm batch 512 at 7": module("BatchNorm2d", maps(8, 512, 7, 7), num_features=512),
    "norm layer 2048x128": module("LayerNorm", hidden(32, 64, 128), normalized_shape=128),
    "norm layer 512x768": module("LayerNorm", hidden(4, 128, 768), normalized_shape=768),
    "norm rms 2048x256": module("RMSNorm", hidden(32, 64, 256), normalized_shape=256),
    **{f"activation {name}": module(name, hidden(1024, 512)) for name in ACTIVATIONS},
    "activation GELU tanh": module("GELU", hidden(1024, 512), approximate="tanh"),
    "activation ReLU on maps": module("ReLU", maps(32, 64, 16, 16)),
    "activation SiLU on maps": module("SiLU", maps(32, 64, 16, 16)),
    "dropout 1024x512": module("Dropout", hidden(1024, 512), p=0.1),
    "dropout on maps": module("Dropout", maps(32, 64, 16, 16), p=0.25),
    "softmax 8192x64": module("Softmax", hidden(8192, 64), dim=-1),
    "softmax log 256x1000": module("LogSoftmax", hidden(256, 1000), dim=-1),
    "loss cross-entropy 256x10": function("cross_entropy", hidden(256, 10), ids(10, 256)),
    "loss cross-entropy 2048x256": function("cross_entropy", hidden(2048, 256), ids(256, 2048)),
    "loss cross-entropy 64x50257": function("cross_entropy", hidden(64, 50257), ids(50257, 64)),
    "loss cross-entropy smoothed": function(
        "cross_entropy", hidden(256, 1000), ids(1000, 256), label_smoothing=0.1, ignore_index=0
    ),
    "loss cross-entropy by pixel": function(
        "cross_entropy", maps(4, 21, 64, 64), ids(21, 4, 64, 64)
    ),
    "loss binary": function(
        "binary_cross_entropy_with_logits", hidden(256, 784), fractions(256, 784)
    ),
    **{
        f"loss {name}": function(f"{name}_loss", hidden(256, 784), data(256, 784))
        for name in ("mse", "l1", "huber")
    },
    "embedding 256x128": table("Embedding", 256, 128, 32, 64),
    "embedding 20000x128": table("Embedding", 20_000, 128, 32, 64),
    "embedding sparse": table("Embedding", 200_000, 32, 1024, 8, sparse=True),
    "embedding bag mean": table("EmbeddingBag", 20_000, 64, 512, 20),
    "embedding bag max": table("EmbeddingBag", 20_000, 64, 512, 20, mode="max"),
    "embedding bag sparse": table("EmbeddingBag", 200_000, 32, 512, 20, mode="sum", sparse=True),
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
