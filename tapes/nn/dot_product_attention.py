"""The ops of attention, over `(..., length, width)`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, value_of
from tapes.core.primitive import defines
from tapes.devices import Array, array_module, to_device
from tapes.kernels.products import batched_product, gemm_beats_blas
from tapes.kernels.routine import Routine, may_compile
from tapes.nn.activations import scaled_softmax
from tapes.nn.regularization import dropout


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
    if not (masks or dropout_p or needs_weights) and scale > 0 and _can_fuse(q, k, v):
        return _attention(*sources, heads=heads, scale=scale, is_causal=is_causal), None
    return _attend_decomposed(sources, heads, masks, dropout_p, is_causal, scale)


def _attend_decomposed(
    sources: Sequence[Any],
    heads: Heads | None,
    masks: list[Any],
    dropout_p: float,
    is_causal: bool,
    scale: float,
) -> tuple[Any, Any]:
    query, key, value = _split(sources, heads)
    scores = _batched_matmul(query, np.swapaxes(key, -1, -2))
    if masks:
        scores, scale = scores * scale, 1.0
    for mask in masks:
        scores = _masked(scores, mask)
    weights = dropout(scaled_softmax(scores, scale=scale, causal=is_causal), dropout_p)
    return _batched_matmul(weights, value), weights


@defines(arrays_of, residuals=["is_transposed"])
def _batched_matmul(a: Array, b: Array) -> tuple[Array, bool]:
    return batched_product(a, b), b.strides[-1] != b.itemsize


def _right_rule(delta: Array, a: Array, is_transposed: bool) -> Array:
    """Laid out in memory as the right side is."""
    if is_transposed:
        return _batched_matmul(delta.swapaxes(-1, -2), a).swapaxes(-1, -2)
    return _batched_matmul(a.swapaxes(-1, -2), delta)


_batched_matmul.backward(lambda delta, b: _batched_matmul(delta, b.swapaxes(-1, -2)), _right_rule)


def _masked(scores: Any, mask: Any) -> Any:
    shape = scores.shape
    if value_of(mask) is mask:
        mask = to_device(mask, array_module(array_of(scores), mask))
    pairs = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"Attention: a mask of shape {mask.shape} does not fit scores of {shape}.")
    if mask.dtype.kind == "b":
        return np.where(mask, scores, -math.inf)
    if mask.dtype.kind != "f":
        raise TypeError(
            f"Attention: a mask must be boolean or float, not {mask.dtype}. Use .astype(bool)."
        )
    return scores + mask.astype(scores.dtype)


def _can_fuse(q: Array, k: Array, v: Array) -> bool:
    return (
        all(type(x) is np.ndarray and (x.dtype, x.ndim) == (np.float32, 4) for x in (q, k, v))
        and may_compile.get()
        and q.shape[:2] == k.shape[:2] == v.shape[:2]
        and min(q.size, k.size, v.size) >= Routine.least_size
        and gemm_beats_blas(q.shape[2], q.shape[3], k.shape[2])
    )


@defines(arrays_of, residuals=["panels"])
def _attention(
    *sources: Array, heads: Heads | None, scale: float, is_causal: bool
) -> tuple[Array, Array]:
    """One op from the sources, which writes their deltas whole instead of slice by slice."""
    from tapes.kernels.cpu import attention

    q, k, v = _split(sources, heads)
    (batch, count, length, _), panels = q.shape, attention.empty_panels(q, k)
    # The next layer wants the heads side by side.
    mixed = np.empty((batch, length, count, v.shape[3]), np.float32).swapaxes(1, 2)
    attention.attend(q, k, v, scale, is_causal, panels, mixed)
    return mixed, panels


@_attention.joint_backward
def _attention_backward(
    delta: Array, sources: list[Array], panels: Array, heads: Any, scale: float, is_causal: bool
) -> list[Array]:
    from tapes.kernels.cpu import attention

    q, k, v = _split(sources, heads)
    blank = np.zeros if is_causal and k.shape[2] > q.shape[2] else np.empty
    deltas = [blank(source.shape, np.float32) for source in sources]
    attention.attend_deltas(q, k, v, delta, scale, is_causal, panels, *_split(deltas, heads))
    return deltas


@_attention.decomposed
def _attention_decomposed(*sources: Any, heads: Heads | None, scale: float, is_causal: bool) -> Any:
    return _attend_decomposed(sources, heads, [], 0.0, is_causal, scale)[0]
