"""Losses that compare each element of a prediction with its target."""

import math
from typing import Any

from tapes.core.dispatch import arrays_of, shape_of
from tapes.core.primitive import Primitive, defines
from tapes.core.semigroups import Mean
from tapes.devices import Array, fail_if
from tapes.kernels import distances, exponentials
from tapes.kernels.routine import Routine
from tapes.nn.activations import softplus
from tapes.nn.formulas import chain
from tapes.nn.losses import like, reduced
from tapes.ops.elementwise import keeping_zeros, unchanged

Formula = Routine[..., Array]


def _distance(loss: Formula, slope: Formula, target_slope: Formula | None = None) -> Primitive:
    """The op of these formulas. Without a `target_slope`, the loss is symmetric."""

    def forward(x: Array, target: Array, *, settings: tuple[float, ...] = ()) -> Array:
        return loss(x, target, *settings)

    op = Primitive(forward, loss.plain.__name__, convert=arrays_of)
    op.backward(
        lambda delta, x, target, settings: chain(slope, delta, x, target, *settings),
        lambda delta, x, target, settings: chain(
            target_slope or slope, delta, target, x, *settings
        ),
    )
    return op


_squared_error = _distance(distances.squared_error, distances.squared_error_delta)
_absolute_error = _distance(distances.absolute_error, distances.absolute_error_delta)
_huber = _distance(distances.huber, distances.huber_delta)
_log_loss = _distance(distances.log_loss, distances.log_loss_delta, distances.log_loss_target_delta)
_divergence = _distance(
    distances.divergence, distances.divergence_delta, distances.divergence_target_delta
)
_log_divergence = _distance(
    distances.log_divergence, distances.log_divergence_delta, distances.log_divergence_target_delta
)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Any:
    """`(input - target) ** 2`. With a `weight` for each element, the mean is a `Mean`."""
    return _weighted_mean(
        _squared_error(*_pair("mse_loss", input, target, weight)), weight, reduction
    )


def l1_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Any:
    """`abs(input - target)`. With a `weight` for each element, the mean is a `Mean`."""
    return _weighted_mean(
        _absolute_error(*_pair("l1_loss", input, target, weight)), weight, reduction
    )


def huber_loss(
    input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Any:
    """Half the squared error up to `delta`, and linear beyond it; times each element's `weight`."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}.")
    losses = _huber(*_pair("huber_loss", input, target, weight), settings=(float(delta), 1.0))
    return reduced(_weighted(losses, weight), reduction)


def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Any:
    """The Huber loss with `delta=beta`, over `beta`. At 0 it is `l1_loss`."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, not {beta}.")
    pair, beta = _pair("smooth_l1_loss", input, target), float(beta)
    losses = _huber(*pair, settings=(beta, 1 / beta)) if beta else _absolute_error(*pair)
    return reduced(losses, reduction)


def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Any:
    """`target * (log(target) - input)`, for log-probabilities in `input`.

    The divergence of a row, averaged over the batch, is `reduction="batchmean"`.
    """
    losses = (_log_divergence if log_target else _divergence)(*_pair("kl_div", input, target))
    if reduction == "batchmean":
        return losses.sum() / (len(losses) if losses.ndim else 1)
    return reduced(losses, reduction)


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
    return reduced(_weighted(_log_loss(_probabilities(input), target), weight), reduction)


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
        losses = _logistic_loss_decomposed(input, target, like(input, pos_weight))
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
    input = like(input, input)
    return input, like(input, target)


def _weighted(losses: Any, weight: Any) -> Any:
    return losses if weight is None else losses * like(losses, weight)


def _weighted_mean(losses: Any, weight: Any, reduction: str) -> Any:
    """`reduced`, but a mean divides by the sum of the weights."""
    losses = _weighted(losses, weight)
    if weight is not None and reduction == "mean":
        return Mean(losses.sum(), like(losses, weight).sum())
    return reduced(losses, reduction)
