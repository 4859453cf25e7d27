"""Losses of class scores. Where elements count unequally, the mean is a `Mean(total, count)`."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, needs_delta
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.core.semigroups import Mean
from tapes.core.zero_deltas import keep_zeros
from tapes.devices import Array, array_module, check_range, fail_if, on_host
from tapes.devices.recording import recorded
from tapes.kernels import exponentials
from tapes.kernels.cpu.late import suits_kernels
from tapes.nn.activations import log_softmax
from tapes.nn.channels import as_maps, as_rows
from tapes.nn.parameters import floats_like, require_probability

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
        weights = _class_weights("cross_entropy", logits, weight)
        by_class = weights.reshape(-1, *[1] * (logits.ndim - axis - 1))

    if labels.shape == logits.shape and labels.dtype.kind == "f":
        targets = floats_like(input, target) * (1 - smoothing) + smoothing / classes
        return reduced(-(log_softmax(input, axis) * targets * by_class).sum(axis), reduction)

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
    return _counted(losses, counts, kept, reduction)


def _class_weights(function: str, logits: Array, weight: Any) -> Array:
    classes, weights = logits.shape[_class_axis(function, logits)], arrays_of(logits, weight)[1]
    if weights.shape != (classes,) or needs_delta(weight):
        raise ValueError(
            f"{function}: logits of shape {logits.shape} need {classes} constant class "
            f"weights, not a {type(weight).__name__} of shape {weights.shape}."
        )
    return weights.astype(logits.dtype, copy=False)


def _counted(losses: Any, counts: Array | None, kept: Array | None, reduction: str) -> Any:
    """Reduce the labels' losses, each of which counts as its class's weight, if it is kept."""
    if kept is not None:
        losses = np.where(kept, losses, 0)
        counts = kept.astype(losses.dtype) if counts is None else counts * kept
    if counts is not None and reduction == "mean":
        return Mean(losses.sum(), counts.sum())
    return reduced(losses, reduction)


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
    losses = _negated_at_decomposed(logs, labels, axis=axis, averaged=False)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * logs.mean(axis)
    return losses.mean() if averaged else losses


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Any:
    """`-input[target]`, for log-probabilities. Otherwise it is `cross_entropy` with labels."""
    logs, labels, _ = arrays_of(input, target, weight)
    labels, kept = checked_labels("nll_loss", logs, labels, ignore_index)
    axis = _class_axis("nll_loss", logs)
    if reduction == "mean" and weight is kept is None and labels.size and logs.dtype.itemsize > 2:
        return _negated_at(input, labels, axis=axis, averaged=True)
    losses = _negated_at(input, labels, axis=axis, averaged=False)
    counts = None if weight is None else _look_up(_class_weights("nll_loss", logs, weight), labels)
    return _counted(losses if counts is None else losses * counts, counts, kept, reduction)


@defines(arrays_of, residuals=["rows", "places"])
def _negated_at(logs: Array, labels: Array, *, axis: int, averaged: bool) -> tuple[Array, ...]:
    """Minus each checked label's element, or the mean of those."""
    xp, classes = array_module(logs), logs.shape[axis]
    if logs.ndim > 2 and logs.flags.c_contiguous:
        rows, pixels = logs, math.prod(logs.shape[2:])
        starts = xp.arange(len(logs))[:, None] * (classes * pixels) + xp.arange(pixels)
        places = starts.ravel() + labels.ravel() * pixels
    else:
        rows = as_rows(logs) if logs.ndim > 2 else logs
        places = xp.arange(0, logs.size, classes) + labels.ravel()
    chosen = rows.take(places)
    return chosen.sum() / -len(chosen) if averaged else -chosen.reshape(labels.shape), rows, places


@_negated_at.joint_backward
def _negated_at_backward(
    delta: Array, rows: Array, places: Array, logs_shape: tuple[int, ...], averaged: bool
) -> tuple[Into, None]:
    flat = array_module(rows).zeros(rows.size, rows.dtype)
    flat[places] = delta / -len(places) if averaged else -delta.ravel()
    share = flat.reshape(logs_shape) if rows.shape == logs_shape else as_maps(flat, logs_shape)
    return Into(lambda _: share), None


@_negated_at.decomposed
def _negated_at_decomposed(logs: Any, labels: Array, *, axis: int, averaged: bool) -> Any:
    chosen = np.take_along_axis(logs, np.expand_dims(labels, axis), axis)
    return -chosen.mean() if averaged else -chosen.reshape(labels.shape)


def one_hot(tensor: Any, num_classes: int = -1) -> Array:
    """An int64 array with one more axis, 1 at each label. By default the largest label is last."""
    labels = array_of(tensor)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"one_hot: labels must be integers, not {labels.dtype}.")
    if num_classes == -1:
        if not labels.size:
            raise ValueError("one_hot needs num_classes, as there are no labels to tell it from.")
        num_classes = int(labels.max()) + 1
    check_range(labels, 0, num_classes, "one_hot: label")
    return (labels[..., None] == array_module(labels).arange(num_classes)).astype(np.int64)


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
    return 1 if logits.ndim > 1 else 0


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

    if not on_host(outside) or np.count_nonzero(outside):  # which is far quicker than `any`
        fail_if(outside.any(), error)
    return labels, kept


def reduced(losses: Any, reduction: str) -> Any:
    if reduction == "mean":
        return losses.mean()
    if reduction == "sum":
        return losses.sum()
    if reduction == "none":
        return losses
    raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
