"""Transformer layers, and stacks of them. Boolean masks are True where hidden."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.nn.activations import gelu, relu
from tapes.nn.attention import MultiheadAttention
from tapes.nn.containers import ModuleList
from tapes.nn.dense import Linear
from tapes.nn.init import xavier_uniform_
from tapes.nn.module import Module
from tapes.nn.normalization import LayerNorm
from tapes.nn.parameters import require_sizes
from tapes.nn.regularization import Dropout

Branch = Callable[[Any], Any]


class _Layer(Module):
    """Attention, then a two-layer network, each with a residual path and a layer norm."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Branch = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        is_function = callable(activation) and not isinstance(activation, type)
        if not is_function and activation not in ("relu", "gelu"):
            raise ValueError(
                f"activation must be 'relu', 'gelu' or a function, not {activation!r}."
            )
        options = {"batch_first": batch_first, "dtype": dtype}
        for name in self._attentions:
            setattr(self, name, MultiheadAttention(d_model, nhead, dropout, bias, **options))
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        for n in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{n}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
        self.dropout, self.norm_first = Dropout(dropout), norm_first
        named: dict[str, Branch] = {"relu": relu, "gelu": gelu}
        self.activation = activation if callable(activation) else named[activation]

    def _through(self, x: Any, *attentions: Branch) -> Any:
        for n, branch in enumerate((*attentions, self._feed_forward), 1):
            norm = getattr(self, f"norm{n}")
            if self.norm_first:
                x = self.dropout(branch(norm(x))) + x
            else:
                x = norm(self.dropout(branch(x)) + x)
        return x

    def _feed_forward(self, x: Any) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))


def _attending(layer: Module, memory: Any, mask: Any, padding: Any, is_causal: bool) -> Branch:
    """Attention to `memory` or, if that is None, to the input itself."""

    def branch(x: Any) -> Any:
        keys = x if memory is None else memory
        options = {"attn_mask": mask, "is_causal": is_causal, "need_weights": False}
        return layer(x, keys, keys, padding, **options)[0]

    return branch


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a two-layer network, each with a residual path and a layer norm."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
    ) -> Any:
        own = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        return self._through(src, own)


class TransformerDecoderLayer(_Layer):
    """An encoder layer that also attends to `memory`, after its self-attention."""

    _attentions = "self_attn", "multihead_attn"

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        if memory is None:
            raise TypeError("A decoder needs a memory. Without one, use an encoder with is_causal.")
        own = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        masks = memory_mask, memory_key_padding_mask, memory_is_causal
        return self._through(tgt, own, _attending(self.multihead_attn, memory, *masks))


class _Stack(Module):
    """Clones of one layer, which all start from the same values, and then an optional norm."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        require_sizes(self, num_layers=num_layers)
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through(self, x: Any, *arguments: Any, **options: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *arguments, **options)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    """A stack of encoder layers. The last two arguments tune only PyTorch, and are unused."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: Any,
        mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool | None = None,
    ) -> Any:
        return self._through(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_Stack):
    """A stack of decoder layers."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        return self._through(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder (Vaswani et al.).

    Every matrix is drawn anew, Xavier-uniform; as in PyTorch, so are those of a custom stack.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Branch = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        def stack(kind: Any, layer: Any, count: int) -> Any:
            sizes = d_model, nhead, dim_feedforward
            settings = dropout, activation, layer_norm_eps, batch_first, norm_first, bias
            norm = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
            return kind(layer(*sizes, *settings, dtype=dtype), count, norm)

        encoder, decoder = custom_encoder, custom_decoder
        if encoder is None:
            encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if decoder is None:
            decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = encoder, decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for weight in self.named_weights().values():
            if weight.ndim > 1:
                xavier_uniform_(weight)

    def forward(
        self,
        src: Any,
        tgt: Any,
        src_mask: Any = None,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        src_key_padding_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, *, dtype: Any = None) -> Array:
        """A float mask that hides what comes later. `is_causal=True` does so without a mask."""
        return np.triu(np.full((sz, sz), -math.inf, np.float32 if dtype is None else dtype), 1)
