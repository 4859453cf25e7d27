"""The loops of softmax and its kin. This module imports Numba, so import it late.

A row's last vector stays in a register, so a row of a few classes is written once.
"""

from typing import Any

import numpy as np
from numpy import float32

from tapes.devices import Array
from tapes.devices.formulas import LANE, vectorized
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, fma, load, load_splat, splat, store, vmax
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import (
    FLOAT,
    LINE,
    MINUS_INFINITY,
    address_of,
    exp,
    first_or,
    head_and_tail,
    keep_zeros,
    load_up_to,
    log,
    max_of_lanes,
    store_before,
    store_lane,
    store_up_to,
    sum_of_lanes,
)

_ROWS, _OUT, _LABELS = any_c_array(2), "float32[:, ::1]", any_c_array(1, "int64")
_GRAIN, _GROUP = 1 << 14, 1 << 10  # elements

_finite_or_zero = vectorized(lambda top: np.where(top == -np.inf, 0, top))
_nonzero_or_one = vectorized(lambda total: np.where(total == 0, 1, total))
_less_at = vectorized(lambda x, lane, term: x - np.where(lane == LANE, term, 0))
_add_size = vectorized(lambda total, x: total + abs(x))


@inlined
def _grain(rows: Array) -> Any:
    return _GRAIN // (rows.shape[1] + 2 * WIDTH) + 1


@inlined
def _row(matrix: Array, i: int) -> Any:
    return address_of(matrix) + i * matrix.shape[1] * FLOAT


@inlined
def _seen(i: int, causal_rows: int, width: int) -> int:
    return min(i % causal_rows + 1, width) if causal_rows else width


@inlined
def _softmax_range(
    first: int,
    last: int,
    scores: Array,
    scale: float32,
    causal_rows: int,
    as_logs: bool,
    out: Array,
    by_row: Array,
) -> None:
    width, tops = scores.shape[1], address_of(by_row)
    totals, group = tops + by_row.strides[0], max(_GROUP // width, 1)
    end = _row(out, last)
    # A row's steps wait for one another, so short rows take each step together.
    for start in range(first, last, group):
        stop = min(start + group, last)
        for i in range(start, stop):
            source, (head, rest) = _row(scores, i), head_and_tail(_seen(i, causal_rows, width))
            top = first_or(load_up_to(source + head, rest) * scale, rest, MINUS_INFINITY)
            for at in range(0, head, LINE):
                top = vmax(top, load(source + at) * scale)
            store_lane(tops + i * FLOAT, max_of_lanes(top))
        for i in range(start, stop):
            source, target, seen = _row(scores, i), _row(out, i), _seen(i, causal_rows, width)
            (head, rest), top = head_and_tail(seen), load_splat(tops + i * FLOAT)
            shift = _finite_or_zero(top)
            tail = load_up_to(source + head, rest) * scale
            total = tail_exps = first_or(exp(tail - shift), rest, 0.0)
            for at in range(0, head, LINE):
                exps = exp(load(source + at) * scale - shift)
                store(target + at, exps)
                total = total + exps
            total = _nonzero_or_one(sum_of_lanes(total))
            store_lane(totals + i * FLOAT, total)
            if as_logs:
                log_total = log(total)
                for at in range(0, head, LINE):
                    store(target + at, load(source + at) * scale - top - log_total)
                store_before(end, target + head, tail - top - log_total)
                continue
            reciprocal = 1.0 / total
            for at in range(0, head, LINE):
                store(target + at, load(target + at) * reciprocal)
            store_before(end, target + head, tail_exps * reciprocal)
            for j in range(seen, width, WIDTH):
                store_before(end, target + j * FLOAT, reciprocal * 0.0)
    for i in range(first, last, WIDTH):
        at, count = i * FLOAT, last - i
        total = load_up_to(totals + at, count)
        # The maximum may have missed a NaN, which the total has not.
        store_up_to(tops + at, load_up_to(tops + at, count) + total * 0.0, count)
        store_up_to(totals + at, log(total), count)


@kernel(signature=f"void({_ROWS}, float32, int64, boolean, optional({_LABELS}), {_OUT}, {_OUT})")
def softmax(
    scores: Array,
    scale: float32,
    causal_rows: int,
    as_logs: bool,
    labels: Array | None,
    out: Array,
    by_row: Array,
) -> None:
    """`by_row` gets the tops and the log totals; with `labels`, the losses in place of the tops."""
    arguments = scores, scale, causal_rows, as_logs, out, by_row
    parallel_for(_softmax_range, len(scores), _grain(scores), arguments)
    if labels is not None:
        for i in range(len(scores)):
            by_row[0, i] = (by_row[0, i] - scores[i, labels[i]]) + by_row[1, i]


@inlined
def _softmax_delta_range(
    first: int, last: int, results: Array, delta: Array, scale: float32, as_logs: bool, out: Array
) -> None:
    width, end = delta.shape[1], _row(out, last)
    for i in range(first, last):
        found, given = _row(results, i), _row(delta, i)
        expected = size = splat(0)
        for j in range(0, width, WIDTH):
            part = load_up_to(given + j * FLOAT, width - j)
            weights = splat(1) if as_logs else load_up_to(found + j * FLOAT, width - j)
            expected, size = fma(part, weights, expected), _add_size(size, part)
        expected, size = sum_of_lanes(expected), sum_of_lanes(size)
        for j in range(0, width, WIDTH):
            part = load_up_to(given + j * FLOAT, width - j)
            result = load_up_to(found + j * FLOAT, width - j)
            part = part - exp(result) * expected if as_logs else (part - expected) * result * scale
            store_before(end, _row(out, i) + j * FLOAT, keep_zeros(part, size))


@kernel(signature=f"void({_ROWS}, {_ROWS}, float32, boolean, {_OUT})")
def softmax_delta(results: Array, delta: Array, scale: float32, as_logs: bool, out: Array) -> None:
    arguments = results, delta, scale, as_logs, out
    parallel_for(_softmax_delta_range, len(delta), _grain(delta), arguments)


@inlined
def _nll_delta_range(
    first: int, last: int, probabilities: Array, labels: Array, delta: Array, out: Array
) -> None:
    width, end = out.shape[1], _row(out, last)
    for i in range(first, last):
        given, source, target = delta[i], _row(probabilities, i), _row(out, i)
        for j in range(0, width, WIDTH):
            part = _less_at(load_up_to(source + j * FLOAT, width - j) * given, labels[i] - j, given)
            store_before(end, target + j * FLOAT, part if given else splat(0))


@kernel(signature=f"void({_ROWS}, {_LABELS}, {any_c_array(1)}, {_OUT})")
def nll_delta(probabilities: Array, labels: Array, delta: Array, out: Array) -> None:
    parallel_for(_nll_delta_range, len(out), 2 * _grain(out), (probabilities, labels, delta, out))
