"""Attention, head by head, so that the scores stay in cache. This imports Numba, so import it late.

Arrays are `(batch, heads, length, width)`. Queries are taken in blocks, whose scores form a panel.
A short sequence's weights are kept for the backward pass, and a long one's are computed again.
Keys and values may have fewer heads than the queries, or a batch of one, and are then shared.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, splat
from tapes.kernels.cpu import attention_panels
from tapes.kernels.cpu.attention_panels import Block
from tapes.kernels.cpu.dropout import DROPOUT
from tapes.kernels.cpu.gemm import (
    NO_FLOOR,
    STACK,
    MatrixTuple,
    gemm,
    matrix_of,
    submatrix,
    transposed,
    workspace,
)
from tapes.kernels.cpu.maps import layout
from tapes.kernels.cpu.masks import Dropout, dropout_settings
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.cpu.vectors import FLOAT, LINE, MINUS_INFINITY, address_of, store_up_to

_GRAIN = 1 << 18  # scores times width
_LEAST_GROUPS = 8  # to keep threads busy; with fewer, each head is a group
_NONE = np.empty((0, 0, 0, 0), float32)
_PROBLEM = f"Tuple(({f'{STACK}, ' * 5}float32, boolean, boolean, {DROPOUT}, int64))"

Settings = tuple[float, bool, float, Any]
"""The scale; whether it is causal; and the `p` and `key` of `masks.drop` on the weights."""


class Problem(NamedTuple):
    """What both passes read. `bias` and `weights` may be empty."""

    q: Array
    k: Array
    v: Array
    bias: Array  # (batch, heads, keys, queries)
    weights: Array  # (batch, heads, blocks, a panel)
    scale: float
    is_causal: bool
    drops: bool
    dropout: Dropout
    block_size: int


def attend(qkv: Any, bias: Array | None, settings: Settings, out: Array) -> tuple[Array, Array]:
    """Write `out`, whose rows are dense. Returns `Problem.bias` and `Problem.weights`."""
    (batch, heads, queries, width), keys = qkv[0].shape, qkv[1].shape[2]
    by_key = weights = _NONE
    if keys <= 4 * width:  # they then take no more memory than the inputs and the result
        size = _block_size(queries, settings[1])
        weights = aligned_empty(batch, heads, -(-queries // size), keys * size)
    if bias is not None:
        *stack, rows, columns = (1,) * (4 - bias.ndim) + bias.shape
        by_key = bias.reshape(-1, rows, columns)
        by_key = layout.transposed(by_key) if rows > 1 else by_key
        by_key = by_key.reshape(*stack, columns, rows)
    _attend(out, _fields(qkv, by_key, weights, settings))
    return by_key, weights


def attend_deltas(qkv: Any, by_key: Array, weights: Array, settings: Settings, arrays: Any) -> None:
    """`arrays` are the delta of `out`, and then the three to write, whose rows are dense."""
    (delta, q_delta, *targets), (batch, heads) = arrays, qkv[0].shape[:2]
    # One thread sums the deltas of what a group of heads shares. What groups share is summed here.
    groups = math.lcm(*(x.shape[1] for x in targets))
    stack = batch, groups if batch * groups >= _LEAST_GROUPS else heads
    own = [x if x.shape[:2] == stack else aligned_empty(*stack, *x.shape[2:]) for x in targets]
    _attend_deltas(delta, q_delta, *own, _fields(qkv, by_key, weights, settings))
    for parts, target in zip(own, targets, strict=True):
        if parts is not target:
            n, h, *matrix = target.shape
            parts.reshape(n, batch // n, h, -1, *matrix).sum((1, 3), out=target)


def empty_like(x: Array, width: int) -> Array:
    """With dense rows, and else laid out as `x` is: heads cut from one row join without a copy."""
    order = *sorted(range(x.ndim - 1), key=lambda axis: -abs(x.strides[axis])), x.ndim - 1
    out = aligned_empty(*(x.shape[axis] for axis in order[:-1]), width)
    return out.transpose([order.index(axis) for axis in range(x.ndim)])


def _block_size(queries: int, is_causal: bool) -> int:
    """Smaller blocks skip more of what is above the diagonal, but multiply more slowly."""
    return min(-(-queries // WIDTH), 2 if is_causal and queries <= 256 else 4) * WIDTH


def _fields(qkv: Any, bias: Array, weights: Array, settings: Settings) -> tuple[Any, ...]:
    """A `Problem`'s, in a plain tuple, which a signature can name."""
    (q, k, _), (scale, is_causal, p, seed) = qkv, settings
    if bias.size:
        bias = np.broadcast_to(bias, (*q.shape[:2], k.shape[2], q.shape[2]))
    dropout, size = dropout_settings(p, seed if p else (0, 0)), _block_size(q.shape[2], is_causal)
    return *qkv, bias, weights, scale, bool(is_causal), p > 0, dropout, size


@inlined
def _shared(problem: Problem, stack: Array, n: int, h: int) -> Any:
    """The keys or the values of one head of the queries."""
    batch, heads = problem.q.shape[:2]
    return matrix_of(stack, n * stack.shape[0] // batch, h * stack.shape[1] // heads)


@inlined
def _block(problem: Problem, n: int, h: int, first: int) -> Block:
    (_, heads, queries, _), keys = problem.q.shape, problem.k.shape[2]
    count = min(problem.block_size, queries - first)
    seen = min(first + count, keys) if problem.is_causal else keys
    bias = int64(0), int64(0), int64(0)
    if problem.bias.size:
        bias = submatrix(matrix_of(problem.bias, n, h), 0, first)
        # Padding, and a causal mask, hide the last keys.
        while seen > 1 and _is_hidden(problem.bias, n, h, seen - 1, first, count if bias[2] else 1):
            seen -= 1
    return Block(first, count, seen, bias, ((n * heads + h) * queries + first) * keys, keys)


@inlined
def _is_hidden(bias: Array, n: int, h: int, key: int, first: int, count: int) -> bool:
    shown = 0
    for query in range(first, first + count):
        shown += bias[n, h, key, query] != MINUS_INFINITY
    return shown == 0


@inlined
def _spare_panels(problem: Problem) -> tuple[Array, MatrixTuple, MatrixTuple, MatrixTuple]:
    """An array to keep alive, and three panels in it."""
    down = problem.block_size * FLOAT
    size, across = problem.k.shape[2] * down, int64(FLOAT)
    memory = np.zeros(3 * size + LINE, np.uint8)
    at = (address_of(memory) + LINE - 1) // LINE * LINE
    return memory, (at, down, across), (at + size, down, across), (at + 2 * size, down, across)


@inlined
def _panel_of(problem: Problem, n: int, h: int, block: Block, spare: MatrixTuple) -> MatrixTuple:
    """Where a block's weights are."""
    if not problem.weights.size:
        return spare
    at = submatrix(matrix_of(problem.weights, n, h), block.first // problem.block_size, 0)[0]
    return at, spare[1], spare[2]


@kernel(no_cpython_wrapper=True)
def _weigh(
    problem: Problem,
    n: int,
    h: int,
    block: Block,
    panel: MatrixTuple,
    zeros: MatrixTuple,
    scratch: int,
) -> None:
    queries = transposed(submatrix(matrix_of(problem.q, n, h), block.first, 0))
    shape = block.seen, problem.q.shape[3], block.size
    gemm(_shared(problem, problem.k, n, h), queries, zeros, NO_FLOOR, panel, shape, scratch)
    attention_panels.softmax(panel, block, problem.scale, problem.is_causal)


@inlined
def _grain(problem: Problem) -> Any:
    return _GRAIN // (problem.q.shape[2] * problem.q.shape[3] * problem.k.shape[2]) + 1


@inlined
def _attend_heads(first: int, last: int, problem: Problem, out: Array) -> None:
    memory, scratch, zeros = workspace()
    panels, spare, dropped, _ = _spare_panels(problem)
    for head in range(first, last):
        n, h = divmod(head, out.shape[1])
        for query in range(0, out.shape[2], problem.block_size):
            block = _block(problem, n, h, query)
            weights = _panel_of(problem, n, h, block, spare)
            _weigh(problem, n, h, block, weights, zeros, scratch)
            if problem.drops:
                attention_panels.drop(weights, dropped, 0, block, problem.dropout)
                weights = dropped
            values = _shared(problem, problem.v, n, h)
            target = submatrix(matrix_of(out, n, h), query, 0)
            shape = block.size, block.seen, out.shape[3]
            gemm(transposed(weights), values, zeros, NO_FLOOR, target, shape, scratch)
    memory[0] = panels[0] = 0  # Numba would free them after their last use


@kernel(signature=f"void({STACK}, {_PROBLEM})")
def _attend(out: Array, fields: Any) -> None:
    problem = Problem(*fields)
    parallel_for(_attend_heads, out.shape[0] * out.shape[1], _grain(problem), (problem, out))


@inlined
def _clear(matrix: MatrixTuple, first: int, last: int, width: int) -> None:
    for i in range(first, last):
        for j in range(0, width, WIDTH):
            store_up_to(matrix[0] + i * matrix[1] + j * FLOAT, splat(0), width - j)


@inlined
def _head_deltas(first: int, last: int, problem: Problem, arrays: Any) -> None:
    delta, q_delta, k_delta, v_delta = arrays
    memory, scratch, zeros = workspace()
    panels, spare, dropped, deltas = _spare_panels(problem)
    (_, heads, queries, width), value_width = q_delta.shape, delta.shape[3]
    latest = (queries - 1) // problem.block_size * problem.block_size
    group = heads // k_delta.shape[1]
    for head in range(first * group, last * group):
        n, h = divmod(head, heads)
        q = matrix_of(problem.q, n, h)
        k, v = _shared(problem, problem.k, n, h), _shared(problem, problem.v, n, h)
        k_total, v_total = matrix_of(k_delta, n, h // group), matrix_of(v_delta, n, h // group)
        for query in range(latest, -1, -problem.block_size):
            block, given = _block(problem, n, h, query), submatrix(matrix_of(delta, n, h), query, 0)
            count, seen, k_start, v_start = block.size, block.seen, k_total, v_total
            if query == latest and not h % group:  # it tends to see the most keys: it starts
                k_start = v_start = zeros
                _clear(k_total, seen, block.keys, width)
                _clear(v_total, seen, block.keys, value_width)
            weights = used = _panel_of(problem, n, h, block, spare)
            if not problem.weights.size:
                _weigh(problem, n, h, block, weights, zeros, scratch)
            gemm(v, transposed(given), zeros, NO_FLOOR, deltas, (seen, value_width, count), scratch)
            if problem.drops:
                attention_panels.drop(weights, dropped, deltas[0], block, problem.dropout)
                used = dropped
            gemm(used, given, v_start, NO_FLOOR, v_total, (seen, count, value_width), scratch)
            attention_panels.softmax_delta(weights, deltas, block, problem.scale)
            own, target = submatrix(q, query, 0), submatrix(matrix_of(q_delta, n, h), query, 0)
            gemm(deltas, own, k_start, NO_FLOOR, k_total, (seen, count, width), scratch)
            gemm(transposed(deltas), k, zeros, NO_FLOOR, target, (count, seen, width), scratch)
    memory[0] = panels[0] = 0


@kernel(signature=f"void({f'{STACK}, ' * 4}{_PROBLEM})")
def _attend_deltas(
    delta: Array, q_delta: Array, k_delta: Array, v_delta: Array, fields: Any
) -> None:
    problem, arrays = Problem(*fields), (delta, q_delta, k_delta, v_delta)
    batch, groups = k_delta.shape[:2]
    grain = (_grain(problem) - 1) * groups // delta.shape[1] + 1
    parallel_for(_head_deltas, batch * groups, grain, (problem, arrays))
