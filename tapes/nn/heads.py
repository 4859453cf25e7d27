"""The ops of attention, over `(..., length, width)`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapes.core.array_tape import BinaryTape, NaryTape
from tapes.core.dispatch import array_of, value_of
from tapes.devices import Array, array_module, to_device
from tapes.kernels.products import batched_product, gemm_beats_blas
from tapes.kernels.routine import Routine, may_compile
from tapes.nn.activations import scaled_softmax
from tapes.nn.noise import dropout
from tapes.nn.parameters import arrays_of

Split = Callable[..., Sequence[Any]]
"""From some arrays or tapes to views of them: the queries, the keys and the values."""


def attend(
    sources: Sequence[Any],
    split: Split,
    masks: list[Any],
    share_dropped: float,
    is_causal: bool,
    scale: float | None = None,
    *,
    needs_weights: bool = False,
) -> tuple[Any, Any]:
    """The mixed values and, if they are needed, the attention weights."""
    q, k, v = split(*arrays_of(*sources))
    scale = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    if not (masks or share_dropped or needs_weights) and scale > 0 and _can_fuse(q, k, v):
        return _attend_fused(sources, split, q, k, v, scale, is_causal), None
    query, key, value = split(*sources)
    scores = _product(query, np.swapaxes(key, -1, -2))
    if masks:
        scores, scale = scores * scale, 1.0
    for mask in masks:
        scores = _masked(scores, mask)
    weights = dropout(scaled_softmax(scores, scale, is_causal), share_dropped)
    return _product(weights, value), weights


def _product(left: Any, right: Any) -> Any:
    a, b = arrays_of(left, right)
    is_transposed = b.strides[-1] != b.itemsize

    def right_delta(delta: Array) -> Array:
        """Laid out as `right` is."""
        if is_transposed:
            return batched_product(delta.swapaxes(-1, -2), a).swapaxes(-1, -2)
        return batched_product(a.swapaxes(-1, -2), delta)

    return BinaryTape.of(
        batched_product(a, b),
        left,
        right,
        lambda delta: batched_product(delta, b.swapaxes(-1, -2)),
        right_delta,
    )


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


def _attend_fused(
    sources: Sequence[Any],
    split: Split,
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    is_causal: bool,
) -> Any:
    """One op from the sources, which writes their deltas whole instead of slice by slice."""
    from tapes.kernels.cpu import attention as heads

    (batch, count, length, _), panels = q.shape, heads.empty_panels(q, k)
    # The next layer wants the heads side by side.
    mixed = np.empty((batch, length, count, v.shape[3]), np.float32).swapaxes(1, 2)
    heads.attend(q, k, v, scale, is_causal, panels, mixed)
    blank = np.zeros if is_causal and k.shape[2] > length else np.empty
    shapes = [source.shape for source in sources]

    def rule(delta: Array) -> list[Array]:
        deltas = [blank(shape, np.float32) for shape in shapes]
        heads.attend_deltas(q, k, v, delta, scale, is_causal, panels, *split(*deltas))
        return deltas

    return NaryTape.of(mixed, sources, rule)
