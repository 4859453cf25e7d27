"""Modules, layers and losses, with PyTorch's names, arguments and weight shapes."""

from typing import TYPE_CHECKING, NoReturn

from tapes.nn import utils as utils
from tapes.nn.activations import (
    ELU,
    GELU,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from tapes.nn.attention import MultiheadAttention, scaled_dot_product_attention
from tapes.nn.containers import ModuleDict, ModuleList, Sequential
from tapes.nn.convolution import Conv1d, Conv2d, conv1d, conv2d
from tapes.nn.dense import Flatten, Identity, Linear, Unflatten, linear
from tapes.nn.dynamic_embeddings import DynamicEmbedding, DynamicEmbeddingBag
from tapes.nn.embeddings import Embedding, EmbeddingBag
from tapes.nn.losses import (
    accuracy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
)
from tapes.nn.module import Module
from tapes.nn.normalization import BatchNorm1d, BatchNorm2d, LayerNorm, RMSNorm
from tapes.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from tapes.nn.recurrent import GRU, LSTM, RNN
from tapes.nn.recurrent_cells import GRUCell, LSTMCell, RNNCell
from tapes.nn.regularization import Dropout, dropout
from tapes.nn.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "Dropout",
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "GRUCell",
    "Identity",
    "LSTMCell",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "RMSNorm",
    "RNNCell",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "Unflatten",
    "accuracy",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "cross_entropy",
    "dropout",
    "elu",
    "gelu",
    "huber_loss",
    "l1_loss",
    "leaky_relu",
    "linear",
    "log_softmax",
    "mse_loss",
    "relu",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]


if not TYPE_CHECKING:  # which would then accept any name

    def __getattr__(name: str) -> NoReturn:
        functions = [each for each in __all__ if each.endswith(("_loss", "entropy", "logits"))]
        advice = f" Losses are functions: {', '.join(functions)}." if name.endswith("Loss") else ""
        advice = " Use tapes.Weight(array)." if name == "Parameter" else advice
        raise AttributeError(f"tapes.nn has no {name!r}.{advice}", name=name)
