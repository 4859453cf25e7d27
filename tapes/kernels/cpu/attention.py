"""Attention without masks or dropout, head by head, so that no score leaves the cache unfinished.

Sixteen queries are taken at a time. Their scores form a panel with a line for each key, so the
softmax runs down the lanes and never across them. This module imports Numba, so import it late.
"""

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.simd import (
    WIDTH,
    at_least,
    load,
    minus,
    multiply_add,
    over,
    plus,
    splat,
    store,
    times,
)
from tapes.kernels.cpu.gemm import (
    FLOAT,
    LINE,
    NO_FLOOR,
    STACK,
    matrix_of,
    multiply,
    part,
    transposed,
    workspace,
)
from tapes.kernels.exponentials import exp_of_negative

_PANELS = "float32[:, :, :, ::1]"
_LOWEST, _TINY = np.finfo(float32).min, np.finfo(float32).tiny


def empty_panels(queries: Array, keys: Array) -> Array:
    """Room for the attention weights: for each head and each 16 queries, a flat panel."""
    batch, heads, length, _ = queries.shape
    return np.empty((batch, heads, -(-length // WIDTH), keys.shape[2] * WIDTH), float32)


@kernel(fastmath={"contract"})
def _softmax(panel: Array, keys: int, scale: float32) -> None:
    """In place, down each lane. `scale` is positive."""
    start = int64(panel.ctypes.data)
    lines = range(start, start + keys * LINE, LINE)
    top = splat(_LOWEST)
    for line in lines:
        top = at_least(top, load(line))
    for line in lines:
        store(line, times(minus(load(line), top), splat(scale)))
    for i in range(keys * WIDTH):
        panel[i] = exp_of_negative(panel[i])
    total = splat(_TINY)  # so that a query which sees nothing gives zeros
    for line in lines:
        total = plus(total, load(line))
    share = over(splat(1), total)
    for line in lines:
        store(line, times(load(line), share))


@kernel
def _softmax_delta(weights: int, deltas: int, keys: int, scale: float32) -> None:
    """From the deltas of a panel's weights to those of its scores, in place."""
    expected = splat(0)
    for at in range(0, keys * LINE, LINE):
        expected = multiply_add(load(weights + at), load(deltas + at), expected)
    for at in range(0, keys * LINE, LINE):
        surplus = minus(load(deltas + at), expected)
        store(deltas + at, times(times(surplus, load(weights + at)), splat(scale)))


@kernel(signature=f"void({STACK}, {STACK}, {STACK}, float32, boolean, {_PANELS}, {STACK})")
def attend(
    q: Array, k: Array, v: Array, scale: float32, is_causal: bool, panels: Array, out: Array
) -> None:
    memory, room, zeros = workspace()
    batch, heads, length, width = q.shape
    for n, h, block in np.ndindex(batch, heads, panels.shape[2]):
        first, panel = block * WIDTH, panels[n, h, block]
        count = min(WIDTH, length - first)
        seen = min(first + count, k.shape[2]) if is_causal else k.shape[2]
        queries, scores = (
            part(matrix_of(q, n, h), first, 0),
            (int64(panel.ctypes.data), LINE, FLOAT),
        )
        shape = seen, width, count
        multiply(matrix_of(k, n, h), transposed(queries), zeros, NO_FLOOR, scores, shape, room)
        for key in range(first + 1 if is_causal else seen, seen):
            for lane in range(key - first):
                panel[key * WIDTH + lane] = -np.inf
        _softmax(panel, seen, scale)
        mixed, shape = part(matrix_of(out, n, h), first, 0), (count, seen, v.shape[3])
        multiply(transposed(scores), matrix_of(v, n, h), zeros, NO_FLOOR, mixed, shape, room)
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
    memory, room, zeros = workspace()
    spare = np.zeros(panels.shape[3], float32)
    pulls = int64(spare.ctypes.data), LINE, FLOAT
    batch, heads, length, width = q.shape
    for n, h, turn in np.ndindex(batch, heads, panels.shape[2]):
        block = panels.shape[2] - 1 - turn  # the last sees the most keys, and starts their sums
        first, weights = block * WIDTH, (int64(panels[n, h, block].ctypes.data), LINE, FLOAT)
        count = min(WIDTH, length - first)
        seen = min(first + count, k.shape[2]) if is_causal else k.shape[2]
        given = part(matrix_of(delta, n, h), first, 0)

        shape = seen, v.shape[3], count
        multiply(matrix_of(v, n, h), transposed(given), zeros, NO_FLOOR, pulls, shape, room)
        _softmax_delta(weights[0], pulls[0], seen, scale)
        total, shape = matrix_of(v_delta, n, h), (seen, count, v.shape[3])
        multiply(weights, given, total if turn else zeros, NO_FLOOR, total, shape, room)
        queries, total = part(matrix_of(q, n, h), first, 0), matrix_of(k_delta, n, h)
        shape = seen, count, width
        multiply(pulls, queries, total if turn else zeros, NO_FLOOR, total, shape, room)
        own, shape = part(matrix_of(q_delta, n, h), first, 0), (count, seen, width)
        multiply(transposed(pulls), matrix_of(k, n, h), zeros, NO_FLOOR, own, shape, room)
    memory[0] = spare[0] = 0  # Numba would free them after their last use
