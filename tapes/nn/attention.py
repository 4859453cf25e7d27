"""Attention, as a function and as a layer with its projections."""

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, value_of
from tapes.core.tables import NormalRows
from tapes.core.weight import Weight
from tapes.devices import array_module, from_tensor
from tapes.nn.dense import Linear, linear
from tapes.nn.dot_product_attention import Heads, attend
from tapes.nn.module import Module
from tapes.nn.parameters import constant, require_probability, require_real, require_sizes, uniform

Shape = tuple[int, ...]


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`softmax(scale * query @ key.mT + mask) @ value`, over `(..., length, width)`.

    A boolean mask is True where attention is allowed; a float mask is added to the scores. With
    `enable_gqa`, keys and values may have fewer heads, on axis -3, each shared by a group.
    """
    q, k, v = query.shape, key.shape, value.shape
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ValueError(
            f"scaled_dot_product_attention needs a query (..., L, E), a key (..., S, E) and a "
            f"value (..., S, V), not {q}, {k} and {v}."
        )
    for x in query, key, value:
        require_real("scaled_dot_product_attention", x)
    if not q[:-2] == k[:-2] == v[:-2]:
        _check_stacks(q, k, v, enable_gqa)
    masks = [] if attn_mask is None else [attn_mask]
    return attend((query, key, value), None, masks, dropout_p, is_causal, scale)[0]


def _check_stacks(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> None:
    """The axes before the last two must broadcast, once groups of heads are counted as one."""
    stacks = [q[:-2], k[:-2], v[:-2]]
    if enable_gqa and all(stacks):
        stacks = [(*x[:-1], 1) if 0 < x[-1] < q[-3] and not q[-3] % x[-1] else x for x in stacks]
    try:
        np.broadcast_shapes(*stacks)
    except ValueError:
        raise ValueError(
            f"scaled_dot_product_attention: the batches and heads of a query {q}, a key {k} and a "
            f"value {v} do not broadcast. Fewer heads of keys and values need enable_gqa=True, and "
            "their number must divide that of the queries."
        ) from None


class MultiheadAttention(Module):
    """Attention in `num_heads` subspaces, between projections in and out.

    Inputs are `(L, N, E)`, `(N, L, E)` with `batch_first`, or unbatched `(L, E)`. `add_bias_kv` and
    `add_zero_attn` each append a key and a value, learned or zero, that no mask hides.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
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
        draw = NormalRows(std=1 / math.sqrt(embed_dim))
        self.bias_k = Weight.lazy((1, 1, embed_dim), draw, dtype) if add_bias_kv else None
        self.bias_v = Weight.lazy((1, 1, embed_dim), draw, dtype) if add_bias_kv else None
        self.add_zero_attn = add_zero_attn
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
        added = (self.bias_k is not None) + bool(self.add_zero_attn)
        sources = self._project(query, key, value, may_join=not added)
        masks = self._masks(scores, is_batched, attn_mask, key_padding_mask)
        if added:
            sources[1:] = map(self._appended, sources[1:], (self.bias_k, self.bias_v), [along] * 2)
            if is_causal:
                xp = array_module(value_of(sources[0]))
                masks.append(xp.arange(scores[2])[:, None] >= xp.arange(scores[3]))
            masks, is_causal = [_widened(mask, added) for mask in masks], False
        mixed, weights = attend(
            sources,
            Heads(self.num_heads, order),
            masks,
            self.dropout if self.training else 0.0,
            is_causal,
            needs_weights=need_weights,
        )
        output = self.out_proj(mixed.transpose(*map(order.index, range(4))).reshape(query.shape))
        if not need_weights:
            return output, None
        weights = weights.mean(axis=1) if average_attn_weights else weights
        return output, weights if is_batched else weights[0]

    def _check(self, q: Shape, k: Shape, v: Shape) -> None:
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

    def _project(self, query: Any, key: Any, value: Any, may_join: bool) -> list[Any]:
        """The three projections; for self-attention, side by side in one array if they may be."""
        packed, bias, width = self.in_proj_weight, self.in_proj_bias, self.embed_dim
        thirds = [slice(i * width, (i + 1) * width) for i in range(3)]
        if packed is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        elif may_join and query is key is value:
            return [linear(query, packed, bias)]
        else:
            weights = [packed[third] for third in thirds]
        biases = [None if bias is None else bias[third] for third in thirds]
        return list(map(linear, (query, key, value), weights, biases))

    def _appended(self, x: Any, learned: Any, axis: int) -> Any:
        """Projected keys or values, followed by the learned one and the zero one."""
        shape, parts = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), [x]
        if learned is not None:
            parts.append(np.broadcast_to(learned.reshape(-1), shape))
        if self.add_zero_attn:
            parts.append(array_module(value_of(x)).zeros(shape, x.dtype))
        return np.concatenate(parts, axis)

    def _masks(self, shape: Shape, is_batched: bool, pairs: Any, keys: Any) -> list[Any]:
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


def _widened(mask: Any, keys: int) -> Any:
    """A mask that also shows some more keys."""
    margins = [*[(0, 0)] * (mask.ndim - 1), (0, keys)]
    return np.pad(mask, margins, constant_values=mask.dtype.kind == "b")
