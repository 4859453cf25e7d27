"""The softmax of a panel of attention scores. This module imports Numba, so import it late.

A panel has a row for each key, and in it a lane for each of up to 64 queries. So the softmax needs
no sum within a vector. A panel is given by its address and the bytes between its rows.
"""

from typing import NamedTuple

import numpy as np
from numpy import float32

from tapes.devices.formulas import vectorized
from tapes.devices.jit import inlined
from tapes.devices.simd import WIDTH, fma, load, load_splat, splat, store, vmax
from tapes.kernels.cpu.dropout import dropout_gains
from tapes.kernels.cpu.gemm import MatrixTuple
from tapes.kernels.cpu.masks import Dropout
from tapes.kernels.cpu.vectors import FLOAT, MINUS_INFINITY, exp, first_or, load_up_to

_LOWEST, _TINY = np.finfo(float32).min, np.finfo(float32).tiny

# A score that is hidden may be NaN.
_biased = vectorized(lambda scores, bias: np.where(bias == -np.inf, bias, scores + bias))


class Block(NamedTuple):
    """Some queries of one head."""

    first: int
    size: int
    seen: int  # the keys after these are hidden from all of them
    bias: MatrixTuple  # a row for each key; its address is 0 if there is none
    position: int  # of the first weight among those of all heads, for dropout
    keys: int


@inlined
def softmax(panel: MatrixTuple, block: Block, scale: float32, is_causal: bool) -> None:
    """In place, over the keys of each query. One that sees nothing gets zeros."""
    down, (bias, bias_down, bias_across) = panel[1], block.bias
    for lane in range(0, block.size, WIDTH):
        start, query = panel[0] + lane * FLOAT, block.first + lane
        seen = min(query + WIDTH, block.seen) if is_causal else block.seen
        top = splat(_LOWEST)
        for key in range(seen):
            scores = load(start + key * down) * scale
            if bias:
                at = bias + key * bias_down + lane * bias_across
                term = load_up_to(at, block.size - lane) if bias_across else load_splat(at)
                scores = _biased(scores, term)
            if is_causal and key > query:
                scores = first_or(splat(MINUS_INFINITY), key - query, scores)
            store(start + key * down, scores)
            top = vmax(top, scores)
        total = splat(_TINY)
        for key in range(seen):
            exps = exp(load(start + key * down) - top)
            store(start + key * down, exps)
            total = total + exps
        reciprocal = 1.0 / total
        for key in range(seen):
            store(start + key * down, load(start + key * down) * reciprocal)
        for key in range(seen, block.seen):
            store(start + key * down, splat(0))


@inlined
def softmax_delta(weights: MatrixTuple, deltas: MatrixTuple, block: Block, scale: float32) -> None:
    """From the deltas of the weights to those of the scores, in place."""
    down = weights[1]
    for lane in range(0, block.size, WIDTH):
        found, given = weights[0] + lane * FLOAT, deltas[0] + lane * FLOAT
        expected = splat(0)
        for key in range(block.seen):
            expected = fma(load(found + key * down), load(given + key * down), expected)
        for key in range(block.seen):
            centered = load(given + key * down) - expected
            store(given + key * down, centered * load(found + key * down) * scale)


@inlined
def drop(
    source: MatrixTuple, target: MatrixTuple, other: int, block: Block, dropout: Dropout
) -> None:
    """Dropout from `source` to `target` and, unless `other` is 0, in place at that address."""
    for lane in range(0, block.size, WIDTH):
        position = block.position + lane * block.keys
        for key in range(block.seen):
            at = key * source[1] + lane * FLOAT
            gains = dropout_gains(position + key, block.keys, dropout)
            store(target[0] + at, load(source[0] + at) * gains)
            if other:
                store(other + at, load(other + at) * gains)
