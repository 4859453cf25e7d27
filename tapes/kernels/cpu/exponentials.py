"""Softmax, cross-entropy and the activations. Their backward versions keep zero deltas zero."""

import functools

import numpy as np
from numpy import ascontiguousarray, float32

from tapes.devices import Array
from tapes.kernels import exponentials
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.cpu.masks import in_memory_order
from tapes.kernels.exponentials import ACTIVATIONS, FORMULAS, SLOPES

_rows, _elements = LateModule("softmax"), LateModule("activations")
_NOTHING = np.empty(0, float32)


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


def _activation(number: int, x: Array, setting: float = 0.0) -> Array:
    out, flat_out, flat = in_memory_order(x)
    _elements.map_formula(number, _NOTHING, flat, setting, flat_out, _NOTHING)
    return out


def _slope(number: int, delta: Array, x: Array, setting: float = 0.0) -> Array:
    out, flat_out, flat, flat_delta = in_memory_order(x, delta)
    _elements.map_formula(number, flat_delta, flat, setting, flat_out, _NOTHING)
    return out


for _number, _routine in enumerate(ACTIVATIONS + SLOPES):
    _routine.register_cpu(functools.partial(_slope if _routine in SLOPES else _activation, _number))


@exponentials.gelu.register_cpu
def gelu(x: Array) -> tuple[Array, Array]:
    value, flat_value, flat = in_memory_order(x)
    slope, number = np.empty_like(value), FORMULAS.index(exponentials.gelu)
    _elements.map_formula(number, _NOTHING, flat, 0.0, flat_value, slope.ravel("K"))
    return value, slope


@exponentials.logistic_loss.register_cpu
def logistic_loss(target: Array, x: Array) -> tuple[Array, Array]:
    loss, flat_loss, flat, flat_target = in_memory_order(x, target)
    slope, number = np.empty_like(loss), FORMULAS.index(exponentials.logistic_loss)
    _elements.map_formula(number, flat_target, flat, 0.0, flat_loss, slope.ravel("K"))
    return loss, slope


# Their plain versions make many NumPy calls, so Numba pays sooner.
for _routine in (
    *FORMULAS,
    exponentials.softmax,
    exponentials.softmax_delta,
    exponentials.log_softmax,
    exponentials.log_softmax_delta,
    exponentials.nll,
    exponentials.nll_delta,
):
    _routine.least_size = 1 << 10
