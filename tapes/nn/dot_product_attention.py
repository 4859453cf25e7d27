"""The ops of attention, over `(..., length, width)`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, needs_delta, value_of
from tapes.core.primitive import defines
from tapes.core.scope import rng
from tapes.devices import Array, array_module, to_device
from tapes.kernels.cpu.late import LateModule, suits_kernels
from tapes.kernels.products import batched_product
from tapes.nn.activations import scaled_softmax
from tapes.nn.parameters import require_probability
from tapes.nn.regularization import _dropout

_kernels = LateModule("attention")
_LEAST_SIZE = 1 << 11  # of the keys, for Numba to pay
_SHOWN, _HIDDEN = np.float32(0), np.float32(-math.inf)


class Heads(NamedTuple):
    """How projections are cut into heads. `order` transposes them to `(N, heads, L, width)`."""

    number: int
    order: tuple[int, ...]


def _split(sources: Sequence[Any], heads: Heads | None) -> Sequence[Any]:
    """Views of the queries, keys and values. A single source holds all three, side by side."""
    if heads is None:
        return sources
    if len(sources) == 1:
        width = sources[0].shape[-1] // 3
        sources = [sources[0][..., i * width : (i + 1) * width] for i in range(3)]

    def cut(x: Any) -> Any:
        lead = x.shape[:2] if x.ndim == 3 else (1, len(x))
        return x.reshape(*lead, heads.number, x.shape[-1] // heads.number).transpose(heads.order)

    return [cut(x) for x in sources]


def attend(
    sources: Sequence[Any],
    heads: Heads | None,
    masks: list[Any],
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    *,
    needs_weights: bool = False,
) -> tuple[Any, Any]:
    """The mixed values and, if they are needed, the attention weights."""
    q, k, v = _split(arrays_of(*sources), heads)
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    p = require_probability("Dropout's p", dropout_p)
    seed = rng().integers(1 << 32, size=2) if p else None
    settings: Any = {"heads": heads, "scale": scale, "is_causal": is_causal, "p": p, "seed": seed}
    if needs_weights or any(map(needs_delta, masks)) or not _can_fuse(q, k, v):
        return _attend_decomposed(sources, masks, **settings)
    bias = None  # all the masks, as one term to add to the scores
    for mask in masks:
        mask = _checked(value_of(mask), q, (*q.shape[:-1], k.shape[-2]))
        term = np.where(mask, _SHOWN, _HIDDEN) if mask.dtype.kind == "b" else mask.astype(q.dtype)
        bias = term if bias is None else bias + term
    query, key, value = (*sources, None, None)[:3]
    return _attention(query, key, value, bias, **settings), None


def _attend_decomposed(
    sources: Sequence[Any],
    masks: list[Any],
    *,
    heads: Heads | None,
    scale: float,
    is_causal: bool,
    p: float,
    seed: Array | None,
) -> tuple[Any, Any]:
    query, key, value = _split(sources, heads)
    scores = _grouped_matmul(query, np.swapaxes(key, -1, -2))
    if masks:
        scores, scale = scores * scale, 1.0
    for mask in masks:
        mask = _checked(mask, array_of(scores), scores.shape)
        if mask.dtype.kind == "b":
            scores = np.where(mask, scores, -math.inf)
        else:
            scores = scores + mask.astype(scores.dtype)
    weights = scaled_softmax(scores, scale=scale, causal=is_causal)
    weights = _dropout(weights, p=p, key=seed) if p else weights
    return _grouped_matmul(weights, value), weights


def _grouped_matmul(a: Any, b: Any) -> Any:
    """Where `b` has fewer heads, each serves a group of those of `a`, whose rows are joined."""
    if min(a.ndim, b.ndim) < 3 or not 1 < b.shape[-3] < a.shape[-3]:
        return _batched_matmul(a, b)
    (*batch, heads, rows, depth), groups = a.shape, b.shape[-3]
    joined = _batched_matmul(a.reshape(*batch, groups, heads // groups * rows, depth), b)
    return joined.reshape(*joined.shape[:-3], heads, rows, b.shape[-1])


@defines(arrays_of, residuals=["is_transposed"])
def _batched_matmul(a: Array, b: Array) -> tuple[Array, bool]:
    return batched_product(a, b), b.strides[-1] != b.itemsize


def _right_rule(delta: Array, a: Array, is_transposed: bool) -> Array:
    """Laid out in memory as the right side is."""
    if is_transposed:
        return _batched_matmul(delta.swapaxes(-1, -2), a).swapaxes(-1, -2)
    return _batched_matmul(a.swapaxes(-1, -2), delta)


_batched_matmul.backward(lambda delta, b: _batched_matmul(delta, b.swapaxes(-1, -2)), _right_rule)


def _checked(mask: Any, like: Array, shape: tuple[int, ...]) -> Any:
    """A mask for scores of `shape`, on the device of `like`."""
    if value_of(mask) is mask:
        mask = to_device(mask, array_module(like, mask))
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"Attention: a mask of shape {mask.shape} does not fit scores of {shape}.")
    if mask.dtype.kind not in "bf":
        raise TypeError(
            f"Attention: a mask must be boolean or float, not {mask.dtype}. Use .astype(bool)."
        )
    return mask


def _can_fuse(q: Array, k: Array, v: Array) -> bool:
    return (
        suits_kernels(_LEAST_SIZE, k, q, v)
        and max(k.ndim, v.ndim) <= q.ndim <= 4
        and all(x.shape[axis] <= q.shape[axis] for x in (k, v) for axis in range(-x.ndim, -2))
        and (q.shape[-1], k.shape[-2]) == (k.shape[-1], v.shape[-2])
        and min(q.size, v.size) > 0
    )


def _stacks(sources: Sequence[Array | None], heads: Heads | None) -> list[Array]:
    """The queries, keys and values, each with four axes."""
    parts = _split([x for x in sources if x is not None], heads)
    return [x[(None,) * (4 - x.ndim)] for x in parts]


@defines(arrays_of, residuals=["by_key", "weights"])
def _attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    bias: Array | None,
    *,
    heads: Heads | None,
    scale: float,
    is_causal: bool,
    p: float,
    seed: Array | None,
) -> tuple[Array, ...]:
    """One op from the sources, which writes their deltas whole instead of slice by slice."""
    q, k, v = _stacks((query, key, value), heads)
    mixed = _kernels.empty_like(q, v.shape[3])
    by_key, weights = _kernels.attend((q, k, v), bias, (scale, is_causal, p, seed), mixed)
    return mixed if heads else mixed[(0,) * (4 - query.ndim)], by_key, weights


@_attention.joint_backward
def _attention_backward(
    delta: Array,
    query: Array,
    key: Array | None,
    value: Array | None,
    by_key: Array,
    weights: Array,
    heads: Heads | None,
    scale: float,
    is_causal: bool,
    p: float,
    seed: Array | None,
) -> list[Array | None]:
    sources = query, key, value
    deltas = [None if x is None else _kernels.empty_like(x, x.shape[-1]) for x in sources]
    arrays = *_stacks([delta], None), *_stacks(deltas, heads)
    settings = scale, is_causal, p, seed
    _kernels.attend_deltas(_stacks(sources, heads), by_key, weights, settings, arrays)
    return [*deltas, None]


@_attention.decomposed
def _attention_decomposed(query: Any, key: Any, value: Any, bias: Any, **settings: Any) -> Any:
    sources = [x for x in (query, key, value) if x is not None]
    return _attend_decomposed(sources, [] if bias is None else [bias], **settings)[0]
