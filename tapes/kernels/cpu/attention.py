"""Attention without masks or dropout, head by head, so that the scores stay in cache.

Sixteen queries are taken at a time. Their scores form a panel with one SIMD vector for each key, so
the softmax needs no sum within a vector. This module imports Numba, so import it late.
"""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.simd import (
    WIDTH,
    fma,
    load,
    splat,
    store,
    vadd,
    vdiv,
    vmax,
    vmul,
    vsub,
)
from tapes.kernels.cpu.gemm import (
    FLOAT,
    LINE,
    NO_FLOOR,
    STACK,
    gemm,
    matrix_of,
    submatrix,
    transposed,
    workspace,
)
from tapes.kernels.cpu.vectors import exp

_PANELS = "float32[:, :, :, ::1]"
_LOWEST, _TINY = np.finfo(float32).min, np.finfo(float32).tiny


def empty_panels(queries: Array, keys: Array) -> Array:
    """Memory for the attention weights: for each head and each 16 queries, a flat panel."""
    batch, heads, length, _ = queries.shape
    return np.empty((batch, heads, -(-length // WIDTH), keys.shape[2] * WIDTH), float32)


@kernel(fastmath={"contract"})
def _softmax(panel: Array, keys: int, scale: float32) -> None:
    """In place, over the keys of each query. `scale` is positive."""
    start = int64(panel.ctypes.data)
    lines = range(start, start + keys * LINE, LINE)
    top = splat(_LOWEST)
    for line in lines:
        top = vmax(top, load(line))
    for line in lines:
        store(line, exp(vmul(vsub(load(line), top), splat(scale))))
    total = splat(_TINY)  # so that a query which sees nothing gives zeros
    for line in lines:
        total = vadd(total, load(line))
    reciprocal = vdiv(splat(1), total)
    for line in lines:
        store(line, vmul(load(line), reciprocal))


@kernel
def _softmax_delta(weights: int, deltas: int, keys: int, scale: float32) -> None:
    """From the deltas of a panel's weights to those of its scores, in place."""
    expected = splat(0)
    for at in range(0, keys * LINE, LINE):
        expected = fma(load(weights + at), load(deltas + at), expected)
    for at in range(0, keys * LINE, LINE):
        centered = vsub(load(deltas + at), expected)
        store(deltas + at, vmul(vmul(centered, load(weights + at)), splat(scale)))


@kernel(signature=f"void({STACK}, {STACK}, {STACK}, float32, boolean, {_PANELS}, {STACK})")
def attend(
    q: Array, k: Array, v: Array, scale: float32, is_causal: bool, panels: Array, out: Array
) -> None:
    memory, scratch, zeros = workspace()
    batch, heads, length, width = q.shape
    for n, h, block in np.ndindex(batch, heads, panels.shape[2]):
        first, panel = block * WIDTH, panels[n, h, block]
        count = min(WIDTH, length - first)
        seen = min(first + count, k.shape[2]) if is_causal else k.shape[2]
        queries, scores = (
            submatrix(matrix_of(q, n, h), first, 0),
            (int64(panel.ctypes.data), LINE, FLOAT),
        )
        shape = seen, width, count
        gemm(matrix_of(k, n, h), transposed(queries), zeros, NO_FLOOR, scores, shape, scratch)
        for key in range(first + 1 if is_causal else seen, seen):
            for query in range(key - first):
                panel[key * WIDTH + query] = -np.inf
        _softmax(panel, seen, scale)
        output, shape = submatrix(matrix_of(out, n, h), first, 0), (count, seen, v.shape[3])
        gemm(transposed(scores), matrix_of(v, n, h), zeros, NO_FLOOR, output, shape, scratch)
    memory[0] = 0  # Numba would free it after its last use


@kernel(signature=f"void({f'{STACK}, ' * 4}float32, boolean, {_PANELS}{f', {STACK}' * 3})")
def attend_deltas(
    q: Array,
    k: Array,
    v: Array,
    delta: Array,
    scale: float32,
    is_causal: bool,
    panels: Array,
    q_delta: Array,
    k_delta: Array,
    v_delta: Array,
) -> None:
    """With `is_causal`, the deltas of keys beyond the last query are not written."""
    memory, scratch, zeros = workspace()
    spare = np.zeros(panels.shape[3], float32)
    scores_delta = int64(spare.ctypes.data), LINE, FLOAT
    batch, heads, length, width = q.shape
    for n, h, done in np.ndindex(batch, heads, panels.shape[2]):
        block = panels.shape[2] - 1 - done  # the last sees the most keys, and starts their sums
        first, weights = block * WIDTH, (int64(panels[n, h, block].ctypes.data), LINE, FLOAT)
        count = min(WIDTH, length - first)
        seen = min(first + count, k.shape[2]) if is_causal else k.shape[2]
        given = submatrix(matrix_of(delta, n, h), first, 0)

        shape = seen, v.shape[3], count
        gemm(matrix_of(v, n, h), transposed(given), zeros, NO_FLOOR, scores_delta, shape, scratch)
        _softmax_delta(weights[0], scores_delta[0], seen, scale)
        total, shape = matrix_of(v_delta, n, h), (seen, count, v.shape[3])
        gemm(weights, given, total if done else zeros, NO_FLOOR, total, shape, scratch)
        queries, total = submatrix(matrix_of(q, n, h), first, 0), matrix_of(k_delta, n, h)
        shape = seen, count, width
        gemm(scores_delta, queries, total if done else zeros, NO_FLOOR, total, shape, scratch)
        target, shape = submatrix(matrix_of(q_delta, n, h), first, 0), (count, seen, width)
        gemm(transposed(scores_delta), matrix_of(k, n, h), zeros, NO_FLOOR, target, shape, scratch)
    memory[0] = spare[0] = 0  # Numba would free them after their last use
