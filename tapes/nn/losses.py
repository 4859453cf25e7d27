"""Losses and accuracy. Where elements count unequally, the mean is a `Mean(total, count)`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, needs_delta, value_of
from tapes.core.primitive import defines
from tapes.core.semigroups import Mean
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array, array_module, fail_if, to_device
from tapes.devices.recording import recorded
from tapes.kernels import exponentials
from tapes.kernels.cpu.late import suits_kernels
from tapes.nn.activations import log_softmax, softplus
from tapes.nn.parameters import require_probability
from tapes.ops.elementwise import keeping_zeros

# A constant array cannot be indexed by a trace's proxy.
_look_up: Callable[[Array, Array], Array] = recorded(operator.getitem)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """`-log softmax(input)[target]`, for logits `(N, C, ...)` or `(C,)`.

    `target` holds integer labels, or probabilities shaped like the logits. With labels and either
    class weights or `ignore_index`, the mean is a `Mean`.
    """
    smoothing = require_probability("label_smoothing", label_smoothing)
    logits, labels, weights = arrays_of(input, target, weight)
    axis = _class_axis("cross_entropy", logits)
    classes = logits.shape[axis]
    by_class: Any = 1
    if weights is not None:
        if weights.shape != (classes,) or needs_delta(weight):
            raise ValueError(
                f"cross_entropy: logits of shape {logits.shape} need {classes} constant class "
                f"weights, not a {type(weight).__name__} of shape {weights.shape}."
            )
        weights = weights.astype(logits.dtype, copy=False)
        by_class = weights.reshape(-1, *[1] * (logits.ndim - axis - 1))

    if labels.shape == logits.shape and labels.dtype.kind == "f":
        targets = _like(input, target) * (1 - smoothing) + smoothing / classes
        return _reduce(-(log_softmax(input, axis) * targets * by_class).sum(axis), reduction)

    labels, kept = checked_labels("cross_entropy", logits, labels, ignore_index)
    is_plain = reduction == "mean" and weights is kept is None
    if is_plain and labels.size and logits.dtype.itemsize > 2:  # a float16 sum would overflow
        return _nll(input, labels, axis=axis, averaged=True, smoothing=smoothing)
    even = smoothing if weights is None else 0.0
    losses = _nll(input, labels, axis=axis, averaged=False, smoothing=even)
    counts = None if weights is None else _look_up(weights, labels)
    if counts is not None:
        losses = losses * counts
    if smoothing and weights is not None:
        spread = -(log_softmax(input, axis) * by_class).mean(axis)
        losses = (1 - smoothing) * losses + smoothing * spread
    if kept is not None:
        losses = np.where(kept, losses, 0)
        counts = kept.astype(logits.dtype) if counts is None else counts * kept
    if counts is not None and reduction == "mean":
        return Mean(losses.sum(), counts.sum())
    return _reduce(losses, reduction)


@defines(arrays_of, residuals=["probabilities"])
def _nll(
    logits: Array, labels: Array, *, axis: int, averaged: bool, smoothing: float
) -> tuple[Array, Array]:
    """Each label's negative log-probability, or their mean.

    The kernels trust the labels, so they must be checked, and a copy that nobody can change.
    """
    by_class = logits if axis == logits.ndim - 1 else np.moveaxis(logits, axis, -1)
    rows, chosen = by_class.reshape(-1, logits.shape[axis]), labels.ravel()
    losses, probabilities = exponentials.nll(rows, chosen)
    if smoothing:
        own = rows[array_module(rows).arange(len(rows)), chosen]
        losses = losses + smoothing * (own - rows.mean(axis=1))
    return losses.sum() / labels.size if averaged else losses.reshape(labels.shape), probabilities


@_nll.joint_backward
def _nll_backward(
    delta: Array, labels: Array, probabilities: Array, axis: int, averaged: bool, smoothing: float
) -> tuple[Array, None]:
    by_row = array_module(probabilities).empty(labels.size, probabilities.dtype)
    by_row[...] = delta / labels.size if averaged else delta.ravel()
    share = exponentials.nll_delta(probabilities, labels.ravel(), by_row)
    if not suits_kernels(exponentials.nll_delta.least_size, probabilities):  # which keeps the zeros
        share = keep_zeros(share, by_row[:, None])
    if smoothing:
        share -= by_row[:, None] * (smoothing / share.shape[1])
        share[array_module(share).arange(len(share)), labels.ravel()] += by_row * smoothing
    share = share.reshape(*labels.shape, probabilities.shape[1])
    return share if axis == labels.ndim else np.moveaxis(share, -1, axis), None


@_nll.decomposed
def _nll_decomposed(
    logits: Any, labels: Array, *, axis: int, averaged: bool, smoothing: float
) -> Any:
    logs = log_softmax(logits, axis)
    chosen = np.take_along_axis(logs, np.expand_dims(labels, axis), axis)
    if smoothing:
        chosen = (1 - smoothing) * chosen + smoothing * logs.mean(axis, keepdims=True)
    return -chosen.mean() if averaged else -chosen.reshape(labels.shape)


def accuracy(input: Any, target: Any, *, ignore_index: int | None = None) -> Any:
    """The share of labels that have the largest logit; a `Mean` with `ignore_index`.

    Logits of shape `(N,)` or `(N, 1)` are binary: a positive one predicts 1.
    """
    logits, labels = arrays_of(input, target)
    xp = array_module(logits)
    if logits.shape[1:] in ((), (1,)) and labels.shape in (logits.shape, logits.shape[:1]):
        logits = logits.reshape(-1, 1)
        logits = xp.concatenate([xp.zeros_like(logits), logits], axis=1)
        labels = xp.rint(labels.ravel()).astype(np.int64)
    labels, kept = checked_labels("accuracy", logits, labels, ignore_index)
    right = logits.argmax(axis=_class_axis("accuracy", logits)) == labels
    return right.mean() if kept is None else Mean((right & kept).sum(), kept.sum())


def _class_axis(function: str, logits: Array) -> int:
    if not logits.ndim or logits.dtype.kind != "f":
        raise ValueError(
            f"{function} takes float logits (N, C, ...) first and the labels second, but the "
            f"first is {logits.dtype} of shape {logits.shape}."
        )
    return min(1, int(logits.ndim) - 1)


@recorded
def checked_labels(
    function: str, logits: Array, labels: Array, ignored: int | None
) -> tuple[Array, Any]:
    """A checked copy, with 0 for ignored labels; and which are kept, if any can be ignored."""
    axis = _class_axis(function, logits)
    classes, wanted = logits.shape[axis], logits.shape[:axis] + logits.shape[axis + 1 :]
    if labels.shape != wanted:
        flatten = " For classes on the last axis, pass logits.reshape(-1, C) and labels.ravel()."
        raise ValueError(
            f"{function}: logits of shape {logits.shape} need labels of shape {wanted}, not "
            f"{labels.shape}.{flatten if labels.shape == logits.shape[:-1] else ''}"
        )
    if labels.dtype.kind not in "iub":
        raise TypeError(
            f"{function}: labels must be integers, not {labels.dtype}. Use .astype(np.int64)."
        )
    labels, kept = labels.astype(np.int64), None
    if ignored is not None:
        kept = labels != ignored
        labels = labels * kept
    outside = labels.view(np.uint64) >= classes  # a negative label is huge

    def error() -> Exception:
        label = int(labels.ravel()[outside.argmax()])
        fix = (
            f"pass ignore_index={label} to skip it" if label < 0 else "give the model more outputs"
        )
        return IndexError(
            f"{function}: label {label} is out of range for {classes} classes. "
            f"Number the labels from 0 to {classes - 1}, or {fix}."
        )

    fail_if(outside.any(), error)
    return labels, kept


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Any:
    """`-target * log sigmoid(input) - (1 - target) * log sigmoid(-input)`, without overflow.

    `weight` scales each element's loss and `pos_weight` its first term; both broadcast.
    """
    input, target = _pair("binary_cross_entropy_with_logits", input, target)
    if pos_weight is None:
        losses = _logistic_loss(input, target)
    else:
        losses = _logistic_loss_decomposed(input, target, _like(input, pos_weight))
    return _reduce(losses if weight is None else losses * _like(input, weight), reduction)


@defines(arrays_of, residuals=["slope"])
def _logistic_loss(x: Array, target: Array) -> tuple[Array, Array]:
    return exponentials.logistic_loss(target, x)


_logistic_loss.backward(
    keeping_zeros(lambda delta, slope: delta * slope), keeping_zeros(lambda delta, x: -delta * x)
)


@_logistic_loss.decomposed
def _logistic_loss_decomposed(x: Any, target: Any, pos_weight: Any = 1) -> Any:
    return target * pos_weight * softplus(-x) + (1 - target) * softplus(x)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    """`(input - target) ** 2`."""
    return _reduce(np.square(np.subtract(*_pair("mse_loss", input, target))), reduction)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Any:
    """`abs(input - target)`."""
    return _reduce(np.abs(np.subtract(*_pair("l1_loss", input, target))), reduction)


@defines(arrays_of)
def _huber(error: Array, *, bound: float) -> Array:
    slope = error.clip(-bound, bound)
    return slope * (error - slope / 2)


_huber.backward(keeping_zeros(lambda delta, error, bound: delta * error.clip(-bound, bound)))


def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Any:
    """Half the squared error up to `delta`, and linear beyond it."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}.")
    errors = np.subtract(*_pair("huber_loss", input, target))
    return _reduce(_huber(errors, bound=float(delta)), reduction)


def _pair(function: str, input: Any, target: Any) -> tuple[Any, Any]:
    """A prediction and its target. Broadcasting here is nearly always a mistake."""
    if np.shape(input) != np.shape(target):
        raise ValueError(
            f"{function}: the prediction has shape {np.shape(input)} and the target "
            f"{np.shape(target)}. Reshape one to match the other."
        )
    input = _like(input, input)
    return input, _like(input, target)


def _like(input: Any, other: Any) -> Any:
    """`other` in the prediction's float dtype and on its device: float64 targets keep float32."""
    model = array_of(input)
    dtype = model.dtype if model.dtype.kind == "f" else np.dtype(np.float64)
    if value_of(other) is not other:
        return other if other.dtype == dtype else other.astype(dtype)
    return to_device(other, array_module(model, other)).astype(dtype, copy=False)


def _reduce(losses: Any, reduction: str) -> Any:
    if reduction == "mean":
        return losses.mean()
    if reduction == "sum":
        return losses.sum()
    if reduction == "none":
        return losses
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
