"""Attention, and the transformer layer around it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of
from tapes.devices import from_tensor
from tapes.nn.activations import gelu, relu
from tapes.nn.dense import Linear, linear
from tapes.nn.dot_product_attention import Heads, attend
from tapes.nn.module import Module
from tapes.nn.normalization import LayerNorm
from tapes.nn.parameters import constant, require_probability, require_sizes, uniform
from tapes.nn.regularization import Dropout


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    """`softmax(scale * query @ key.mT + mask) @ value`, over `(..., length, width)`.

    A boolean mask is True where attention is allowed; a float mask is added to the scores.
    """
    q, k, v = query.shape, key.shape, value.shape
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ValueError(
            f"scaled_dot_product_attention needs a query (..., L, E), a key (..., S, E) and a "
            f"value (..., S, V), not {q}, {k} and {v}."
        )
    masks = [] if attn_mask is None else [attn_mask]
    return attend((query, key, value), None, masks, dropout_p, is_causal, scale)[0]


class MultiheadAttention(Module):
    """Attention in `num_heads` subspaces, between projections in and out.

    Inputs are `(L, N, E)`, `(N, L, E)` with `batch_first`, or unbatched `(L, E)`.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        dtype: Any = np.float32,
    ) -> None:
        kdim, vdim = (embed_dim if width is None else width for width in (kdim, vdim))
        require_sizes(self, embed_dim=embed_dim, num_heads=num_heads, kdim=kdim, vdim=vdim)
        if embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: num_heads={num_heads} must divide embed_dim={embed_dim}."
            )
        self.embed_dim, self.kdim, self.vdim, self.num_heads = embed_dim, kdim, vdim, num_heads
        self.dropout, self.batch_first = require_probability("dropout", dropout), batch_first

        def glorot(outputs: int, inputs: int) -> Any:
            return uniform((outputs, inputs), (outputs + inputs) / 6, dtype)

        self.in_proj_weight = None
        if kdim == vdim == embed_dim:
            self.in_proj_weight = glorot(3 * embed_dim, embed_dim)
        else:
            self.q_proj_weight = glorot(embed_dim, embed_dim)
            self.k_proj_weight = glorot(embed_dim, kdim)
            self.v_proj_weight = glorot(embed_dim, vdim)
        self.in_proj_bias = constant((3 * embed_dim,), 0, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias=False, dtype=dtype)
        self.out_proj.bias = constant((embed_dim,), 0, dtype) if bias else None

    def forward(
        self,
        query: Any,
        key: Any,
        value: Any,
        key_padding_mask: Any = None,
        need_weights: bool = True,
        attn_mask: Any = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Any, Any]:
        """The output, and the attention weights or None. Boolean masks are True where hidden."""
        self._check(query.shape, key.shape, value.shape)
        is_batched = query.ndim == 3
        order = (0, 2, 1, 3) if self.batch_first or not is_batched else (1, 2, 0, 3)
        along = int(is_batched and self.batch_first)
        batch = query.shape[1 - along] if is_batched else 1
        scores = batch, self.num_heads, query.shape[along], key.shape[along]
        mixed, weights = attend(
            self._project(query, key, value),
            Heads(self.num_heads, order),
            self._masks(scores, is_batched, attn_mask, key_padding_mask),
            self.dropout if self.training else 0.0,
            is_causal,
            needs_weights=need_weights,
        )
        output = self.out_proj(mixed.transpose(*map(order.index, range(4))).reshape(query.shape))
        if not need_weights:
            return output, None
        weights = weights.mean(axis=1) if average_attn_weights else weights
        return output, weights if is_batched else weights[0]

    def _check(self, q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
        widths, batch = (self.embed_dim, self.kdim, self.vdim), 0 if self.batch_first else 1
        if not (
            len(q) == len(k) in (2, 3)
            and k[:-1] == v[:-1]
            and (q[-1], k[-1], v[-1]) == widths
            and (len(q) == 2 or q[batch] == k[batch])
        ):
            layout = "(N, L, E)" if self.batch_first else "(L, N, E), as batch_first is False"
            raise ValueError(
                f"MultiheadAttention: a query {q}, key {k} and value {v} do not fit the widths "
                f"{widths} and the layout {layout}."
            )

    def _project(self, query: Any, key: Any, value: Any) -> list[Any]:
        """The three projections; for self-attention, side by side in one array."""
        packed, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        thirds = [slice(i * width, (i + 1) * width) for i in range(3)]
        if packed is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif query is key is value:
            return [linear(query, packed, bias)]
        else:
            weights = [packed[third] for third in thirds]
        biases = [None if bias is None else bias[third] for third in thirds]
        return list(map(linear, (query, key, value), weights, biases))

    def _masks(self, shape: tuple[int, ...], is_batched: bool, pairs: Any, keys: Any) -> list[Any]:
        """The two masks, fit for scores of `shape`, and True where allowed."""
        batch, heads, targets, sources = shape
        by_pair = {(targets, sources): shape[2:], (batch * heads, targets, sources): shape}
        by_key = {(batch, sources) if is_batched else (sources,): (batch, 1, 1, sources)}
        masks = []
        for name, mask, fits in ("attn_mask", pairs, by_pair), ("key_padding_mask", keys, by_key):
            if mask is None:
                continue
            if mask.shape not in fits:
                raise ValueError(
                    f"MultiheadAttention: {name} has shape {mask.shape}, but these inputs need "
                    f"{' or '.join(map(str, fits))}."
                )
            mask = from_tensor(mask).reshape(fits[mask.shape])
            masks.append(~array_of(mask) if mask.dtype.kind == "b" else mask)
        return masks


class TransformerEncoderLayer(Module):
    """Self-attention, then a two-layer network, each with a residual path and a layer norm."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Any], Any] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        if not callable(activation) and activation not in ("relu", "gelu"):
            raise ValueError(
                f"activation must be 'relu', 'gelu' or a function, not {activation!r}."
            )
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, dtype=dtype
        )
        self.linear1 = Linear(d_model, dim_feedforward, bias, dtype=dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        self.norm1 = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype)
        self.dropout, self.norm_first = Dropout(dropout), norm_first
        named: dict[str, Callable[[Any], Any]] = {"relu": relu, "gelu": gelu}
        self.activation = activation if callable(activation) else named[activation]

    def forward(
        self,
        src: Any,
        src_mask: Any = None,
        src_key_padding_mask: Any = None,
        is_causal: bool = False,
    ) -> Any:
        def attend(x: Any) -> Any:
            options = {"attn_mask": src_mask, "is_causal": is_causal, "need_weights": False}
            return self.self_attn(x, x, x, src_key_padding_mask, **options)[0]

        def feed_forward(x: Any) -> Any:
            return self.linear2(self.dropout(self.activation(self.linear1(x))))

        x = src
        for branch, norm in (attend, self.norm1), (feed_forward, self.norm2):
            if self.norm_first:
                x = self.dropout(branch(norm(x))) + x
            else:
                x = norm(self.dropout(branch(x)) + x)
        return x
