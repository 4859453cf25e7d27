"""Dense layers, activations, normalisation, tables and losses."""

from collections.abc import Callable
from typing import Any

from scripts.benchmarks.layer_cases.case import (
    Case,
    Input,
    data,
    fractions,
    function,
    hidden,
    ids,
    maps,
    module,
)


def linear(x: Callable[..., Input], *shape: int, to: int) -> Case:
    return module("Linear", x(*shape), in_features=shape[-1], out_features=to)


def group_norm(groups: int, *shape: int) -> Case:
    x = maps(*shape) if len(shape) > 2 else hidden(*shape)
    return module("GroupNorm", x, num_groups=groups, num_channels=shape[1])


def instance_norm(*shape: int, **settings: Any) -> Case:
    return module(f"InstanceNorm{len(shape) - 2}d", maps(*shape), num_features=shape[1], **settings)


def chances(*shape: int) -> Input:
    """The output of a sigmoid."""
    return Input(fractions(*shape).draw, needs_delta=True)


def table(layer: str, rows: int, width: int, *shape: int, **settings: Any) -> Case:
    return module(layer, ids(rows, *shape), num_embeddings=rows, embedding_dim=width, **settings)


def sparse_table(layer: str, rows: int, width: int, *shape: int, **settings: Any) -> Case:
    """Its rows are stored, as on a server. Until then, ours would draw them at each look-up."""

    def build(nn: Any) -> Any:
        built = getattr(nn, layer)(rows, width, sparse=True, **settings)
        built.load_state_dict(built.state_dict())
        return built

    return module(build, ids(rows, *shape))


ACTIVATIONS = "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh", "Softplus"
MORE_ACTIVATIONS = (
    "ReLU6",
    "Hardtanh",
    "Hardsigmoid",
    "Hardswish",
    "Mish",
    "LogSigmoid",
    "GLU",
    "PReLU",
)

CASES = {
    "linear 32x64 to 64": linear(hidden, 32, 64, to=64),
    "linear first 128x784 to 256": linear(data, 128, 784, to=256),
    "linear 256x100 to 10": linear(hidden, 256, 100, to=10),
    "linear 32x64x128 to 512": linear(hidden, 32, 64, 128, to=512),
    "linear 256x768 to 768": linear(hidden, 256, 768, to=768),
    "linear 16x2048 to 1000": linear(hidden, 16, 2048, to=1000),
    "norm batch 256x256": module("BatchNorm1d", hidden(256, 256), num_features=256),
    "norm batch 1-d 64 at 256": module("BatchNorm1d", maps(32, 64, 256), num_features=64),
    "norm batch 6 at 24": module("BatchNorm2d", maps(64, 6, 24, 24), num_features=6),
    "norm batch 16 at 32": module("BatchNorm2d", maps(32, 16, 32, 32), num_features=16),
    "norm batch 64 at 56": module("BatchNorm2d", maps(8, 64, 56, 56), num_features=64),
    "norm batch 512 at 7": module("BatchNorm2d", maps(8, 512, 7, 7), num_features=512),
    "norm batch 3-d 32 at 16": module("BatchNorm3d", maps(4, 32, 16, 16, 16), num_features=32),
    "norm group 32 of 128 at 32": group_norm(32, 8, 128, 32, 32),
    "norm group 8 of 32 at 128, one image": group_norm(8, 1, 32, 128, 128),
    "norm group 32 of 512 at 4": group_norm(32, 32, 512, 4, 4),
    "norm group 1 of 24 at 27": group_norm(1, 16, 24, 27, 27),
    "norm group 8 of 256x256": group_norm(8, 256, 256),
    "norm instance 1-d 80 at 400": instance_norm(16, 80, 400, track_running_stats=True),
    "norm instance 64 at 64": instance_norm(4, 64, 64, 64),
    "norm instance 3 at 127": instance_norm(8, 3, 127, 127),
    "norm instance 3-d 16 at 32": instance_norm(2, 16, 32, 32, 32, affine=True),
    "norm layer 2048x128": module("LayerNorm", hidden(32, 64, 128), normalized_shape=128),
    "norm layer 512x768": module("LayerNorm", hidden(4, 128, 768), normalized_shape=768),
    "norm rms 2048x256": module("RMSNorm", hidden(32, 64, 256), normalized_shape=256),
    **{
        f"activation {name}": module(name, hidden(1024, 512))
        for name in ACTIVATIONS + MORE_ACTIVATIONS
    },
    "activation GELU tanh": module("GELU", hidden(1024, 512), approximate="tanh"),
    "activation ReLU on maps": module("ReLU", maps(32, 64, 16, 16)),
    "activation SiLU on maps": module("SiLU", maps(32, 64, 16, 16)),
    "activation PReLU on maps": module("PReLU", maps(32, 64, 16, 16), num_parameters=64),
    "activation PReLU 12 at 33": module("PReLU", maps(16, 12, 33, 33), num_parameters=12),
    "dropout 1-d 128 at 200": module("Dropout1d", maps(32, 128, 200), p=0.1),
    "dropout 2-d 64 at 16": module("Dropout2d", maps(32, 64, 16, 16), p=0.25),
    "dropout 2-d 20 at 27": module("Dropout2d", maps(32, 20, 27, 27), p=0.25),
    "dropout 3-d 16 at 16": module("Dropout3d", maps(4, 16, 16, 16, 16), p=0.25),
    "vectors logsumexp 256x1000": function("logsumexp", hidden(256, 1000), dim=-1),
    "vectors normalize 1024x256": function("normalize", hidden(1024, 256)),
    "vectors normalize maps": function("normalize", maps(8, 64, 32, 32)),
    "vectors cosine 1024x256": function("cosine_similarity", hidden(1024, 256), hidden(1024, 256)),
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
        for name in ("mse", "l1", "huber", "smooth_l1")
    },
    "loss binary of chances": function(
        "binary_cross_entropy", chances(256, 784), fractions(256, 784)
    ),
    "loss kl 256x1000": function(
        "kl_div", hidden(256, 1000), fractions(256, 1000), reduction="batchmean"
    ),
    "loss nll 256x10": function("nll_loss", hidden(256, 10), ids(10, 256)),
    "loss nll 2048x256": function("nll_loss", hidden(2048, 256), ids(256, 2048)),
    "loss nll by pixel": function("nll_loss", hidden(4, 21, 64, 64), ids(21, 4, 64, 64)),
    "embedding 256x128": table("Embedding", 256, 128, 32, 64),
    "embedding 20000x128": table("Embedding", 20_000, 128, 32, 64),
    "embedding sparse": sparse_table("Embedding", 200_000, 32, 1024, 8),
    "embedding bag mean": table("EmbeddingBag", 20_000, 64, 512, 20),
    "embedding bag max": table("EmbeddingBag", 20_000, 64, 512, 20, mode="max"),
    "embedding bag sparse": sparse_table("EmbeddingBag", 200_000, 32, 512, 20, mode="sum"),
}
