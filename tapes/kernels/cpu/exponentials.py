"""Softmax and cross-entropy. Their backward versions keep zero deltas zero."""

import numpy as np
from numpy import ascontiguousarray, float32

from tapes.devices import Array
from tapes.kernels import exponentials
from tapes.kernels.cpu import formulas  # noqa: F401
from tapes.kernels.cpu.late import LateModule

_rows = LateModule("softmax")


@exponentials.softmax.register_cpu
def softmax(scores: Array, scale: float = 1.0, causal: bool = False) -> tuple[Array, Array, Array]:
    out, by_row = _softmax(scores, scale, scores.shape[-2] if causal else 0, False, None)
    top, log_total = by_row.reshape(2, *scores.shape[:-1], 1)
    return out, top, log_total


@exponentials.log_softmax.register_cpu
def log_softmax(scores: Array) -> Array:
    return _softmax(scores, 1.0, 0, True, None)[0]


@exponentials.nll.register_cpu
def nll(scores: Array, labels: Array) -> tuple[Array, Array]:
    probabilities, by_row = _softmax(scores, 1.0, 0, False, ascontiguousarray(labels))
    return by_row[0], probabilities


def _softmax(
    scores: Array, scale: float, causal_rows: int, as_logs: bool, labels: Array | None
) -> tuple[Array, Array]:
    rows = _as_rows(scores)
    out, by_row = np.empty(rows.shape, float32), np.empty((2, len(rows)), float32)
    _rows.softmax(rows, scale, causal_rows, as_logs, labels, out, by_row)
    return out.reshape(scores.shape), by_row


@exponentials.softmax_delta.register_cpu
def softmax_delta(probabilities: Array, delta: Array, scale: float = 1.0) -> Array:
    return _softmax_delta(probabilities, delta, scale, False)


@exponentials.log_softmax_delta.register_cpu
def log_softmax_delta(logs: Array, delta: Array) -> Array:
    return _softmax_delta(logs, delta, 1.0, True)


def _softmax_delta(results: Array, delta: Array, scale: float, as_logs: bool) -> Array:
    rows = _as_rows(results)
    out = np.empty(rows.shape, float32)
    _rows.softmax_delta(rows, _as_rows(delta), scale, as_logs, out)
    return out.reshape(delta.shape)


@exponentials.nll_delta.register_cpu
def nll_delta(probabilities: Array, labels: Array, delta: Array) -> Array:
    out = np.empty(probabilities.shape, float32)
    _rows.nll_delta(*map(ascontiguousarray, (probabilities, labels, delta)), out)
    return out


def _as_rows(x: Array) -> Array:
    return ascontiguousarray(x, float32).reshape(-1, x.shape[-1])


# Their plain versions make many NumPy calls, so Numba pays sooner.
for _routine in (
    exponentials.softmax,
    exponentials.softmax_delta,
    exponentials.log_softmax,
    exponentials.log_softmax_delta,
    exponentials.nll,
    exponentials.nll_delta,
):
    _routine.least_size = 1 << 10
