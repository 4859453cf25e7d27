"""Losses that compare each element of a prediction with its target."""

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, shape_of
from tapes.core.primitive import Primitive, defines
from tapes.core.semigroups import Mean
from tapes.devices import Array, fail_if
from tapes.kernels import distances, exponentials
from tapes.kernels.routine import Routine
from tapes.nn.activations import softplus
from tapes.nn.formulas import chain
from tapes.nn.losses import reduced
from tapes.nn.parameters import floats_like
from tapes.ops.elementwise import keeping_zeros, unchanged

Formula = Routine[..., Array]
Settings = tuple[float, ...]


class _Distance:
    """The op of a loss's formulas. Without a `target_slope`, the loss is symmetric."""

    def __init__(self, loss: Formula, slope: Formula, target_slope: Formula | None = None) -> None:
        def forward(x: Array, target: Array, *, settings: Settings, reduction: str) -> Array:
            if reduction == "none":
                return loss(x, target, *settings)
            total = distances.total(x, loss, target, *settings)
            return total / x.size if reduction == "mean" else total

        def of_input(delta: Any, x: Any, target: Any, settings: Settings, reduction: str) -> Any:
            return chain(slope, _spread(delta, x, reduction), x, target, *settings)

        def of_target(delta: Any, x: Any, target: Any, settings: Settings, reduction: str) -> Any:
            return chain(target_slope or slope, _spread(delta, x, reduction), target, x, *settings)

        self._op = Primitive(forward, loss.plain.__name__, convert=arrays_of)
        self._op.backward(of_input, of_target)

    def __call__(
        self, x: Any, target: Any, reduction: str, weight: Any = None, *settings: float
    ) -> Any:
        is_wide = x.dtype.itemsize > 2  # a float16 sum would overflow
        if reduction in ("mean", "sum") and weight is None and x.size and is_wide:
            return self._op(x, target, settings=settings, reduction=reduction)
        losses = self._op(x, target, settings=settings, reduction="none")
        return reduced(_weighted(losses, weight), reduction)


def _spread(delta: Any, x: Any, reduction: str) -> Any:
    """The delta of each element's loss."""
    return np.broadcast_to(delta / x.size if reduction == "mean" else delta, x.shape)


_squared_error = _Distance(distances.squared_error, distances.squared_error_delta)
_absolute_error = _Distance(distances.absolute_error, distances.absolute_error_delta)
_huber = _Distance(distances.huber, distances.huber_delta)
_log_loss = _Distance(distances.log_loss, distances.log_loss_delta, distances.log_loss_target_delta)
_divergence = _Distance(
    distances.divergence, distances.divergence_delta, distances.divergence_target_delta
)
_log_divergence = _Distance(
    distances.log_divergence, distances.log_divergence_delta, distances.log_divergence_target_delta
)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Any:
    """`(input - target) ** 2`. With a `weight` for each element, the mean is a `Mean`."""
    pair = _pair("mse_loss", input, target, weight)
    return _over_weights(_squared_error, *pair, reduction, weight)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Any:
    """`abs(input - target)`. With a `weight` for each element, the mean is a `Mean`."""
    pair = _pair("l1_loss", input, target, weight)
    return _over_weights(_absolute_error, *pair, reduction, weight)


def _over_weights(loss: _Distance, x: Any, target: Any, reduction: str, weight: Any) -> Any:
    if weight is None or reduction != "mean":
        return loss(x, target, reduction, weight)
    return Mean(loss(x, target, "sum", weight), floats_like(x, weight).sum())


def huber_loss(
    input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Any:
    """Half the squared error up to `delta`, and linear beyond it; times each element's `weight`."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}.")
    return _huber(*_pair("huber_loss", input, target, weight), reduction, weight, float(delta), 1.0)


def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Any:
    """The Huber loss with `delta=beta`, over `beta`. At 0 it is `l1_loss`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, not {beta}.")
    given, beta = (*_pair("smooth_l1_loss", input, target), reduction), float(beta)
    return _huber(*given, None, beta, 1 / beta) if beta else _absolute_error(*given)


def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Any:
    """`target * (log(target) - input)`, for log-probabilities in `input`.

    The divergence of a row, averaged over the batch, is `reduction="batchmean"`.
    """
    input, target = _pair("kl_div", input, target)
    loss = _log_divergence if log_target else _divergence
    if reduction == "batchmean":
        return loss(input, target, "sum") / (len(input) if input.ndim else 1)
    return loss(input, target, reduction)


@defines(arrays_of)
def _probabilities(x: Array) -> Array:
    """`x`, once it is checked."""

    def error() -> Exception:
        return ValueError(
            f"binary_cross_entropy takes probabilities, not values from {float(x.min()):g} to "
            f"{float(x.max()):g}. For logits, use binary_cross_entropy_with_logits."
        )

    if x.size:
        fail_if((x.min() < 0) | (x.max() > 1), error)
    return x


_probabilities.backward(unchanged)
_probabilities.decomposed(lambda x: x * 1)


def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Any:
    """`-target * log(input) - (1 - target) * log(1 - input)`, where no log is below -100."""
    input, target = _pair("binary_cross_entropy", input, target)
    return _log_loss(_probabilities(input), target, reduction, weight)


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
        losses = _logistic_loss_decomposed(input, target, floats_like(input, pos_weight))
    return reduced(_weighted(losses, weight), reduction)


@defines(arrays_of, residuals=["slope"])
def _logistic_loss(x: Array, target: Array) -> tuple[Array, Array]:
    return exponentials.logistic_loss(x, target)


_logistic_loss.backward(
    lambda delta, slope: chain(exponentials.times_slope, delta, slope),
    keeping_zeros(lambda delta, x: -delta * x),
)


@_logistic_loss.decomposed
def _logistic_loss_decomposed(x: Any, target: Any, pos_weight: Any = 1) -> Any:
    return target * pos_weight * softplus(-x, 1, math.inf) + (1 - target) * softplus(x, 1, math.inf)


def _pair(function: str, input: Any, target: Any, weight: Any = None) -> tuple[Any, Any]:
    """A prediction and its target. Broadcasting here is nearly always a mistake."""
    for name, other in ("target", target), ("weight", input if weight is None else weight):
        if shape_of(other) != shape_of(input):
            raise ValueError(
                f"{function}: the prediction has shape {shape_of(input)} and the {name} "
                f"{shape_of(other)}. Reshape one to match the other."
            )
    input = floats_like(input, input)
    return input, floats_like(input, target)


def _weighted(losses: Any, weight: Any) -> Any:
    return losses if weight is None else losses * floats_like(losses, weight)
