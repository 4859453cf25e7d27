"""Batch norm, and the running statistics that instance norm shares with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, needs_delta, shape_of, value_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.core.scope import emit_statistics
from tapes.core.tape import closing_intermediates
from tapes.devices import Array, array_module, to_device
from tapes.kernels import columns
from tapes.nn.buffers import Statistic
from tapes.nn.channels import as_maps, as_rows
from tapes.nn.module import Module
from tapes.nn.normalization import affine_decomposed, flat_affine, require_shapes, working_dtype
from tapes.nn.parameters import as_operand, constant, require_probability, require_sizes
from tapes.ops.elementwise import cast
from tapes.ops.shapes import transpose

MOMENTS = "moments"  # a count, and then two sums for each channel


@defines(arrays_of)
def _channel_moments(x: Array) -> Array:
    return columns.column_moments(as_rows(x))


@defines(arrays_of, residuals=["rows", "center", "scale", "gain"])
def _batch_norm(
    x: Array,
    weight: Array,
    bias: Array,
    sums: Array | None,
    mean: Array,
    variance: Array,
    *,
    eps: float,
) -> tuple[Array, ...]:
    """Normalise each channel, by the `sums` that are `x`'s own moments or else by the other two."""
    rows = as_rows(x)
    weight, bias = flat_affine(weight, bias, rows)
    if sums is None:
        result, *terms = columns.normalize_by(rows, weight, bias, mean, variance, eps)
    else:
        result, *terms = columns.normalize_columns(rows, weight, bias, sums, eps)
    return as_maps(result, x.shape), rows, *terms


@_batch_norm.joint_backward
def _batch_norm_backward(
    delta: Array, rows: Array, center: Array, scale: Array, gain: Array, sums: Array | None
) -> tuple[Any, ...]:
    shape, delta = delta.shape, as_rows(delta)
    weight_delta, total, slope, offset = columns.column_deltas(rows, center, scale, gain, delta)

    def x_delta(_: Array | None) -> Array:
        if sums is None:
            return as_maps(delta * gain, shape)
        return as_maps(columns.mix_columns(rows, center, slope, offset, delta, gain), shape)

    return Into(x_delta), weight_delta, total, None, None, None


@_batch_norm.decomposed
def _batch_norm_decomposed(
    x: Any, weight: Any, bias: Any, sums: Any, mean: Any, variance: Any, *, eps: float
) -> Any:
    last = len(x.shape) - 1
    wide = cast(x, np.result_type(x.dtype, np.float32))  # float16's squares would overflow
    wide = transpose(wide, (0, *range(2, last + 1), 1))
    if sums is not None:
        axes = tuple(range(last))
        mean, variance = (wide.mean(axes), wide.var(axes)) if x.size else (sums[0], sums[0] + 1)
    normal = (wide - cast(mean, wide.dtype)) / np.sqrt(cast(variance, wide.dtype) + eps)
    result = affine_decomposed(cast(normal, x.dtype), weight, bias)
    return transpose(result, (0, last, *range(1, last)))


def by_channel(
    input: Any, weight: Any, bias: Any, eps: float, running: Any, tracker: Module | None = None
) -> Any:
    """Normalise by the `running` mean and variance; or else by the batch's, and tell `tracker`."""
    x, (values, gains) = as_operand(input), arrays_of(input, weight)
    if values.dtype != (dtype := working_dtype(values, gains)):
        x = cast(x, dtype)
        values = arrays_of(x, weight)[0]
    if running:
        mean, variance = (to_device(value_of(each), array_module(values)) for each in running)
        return _batch_norm(x, weight, bias, None, mean, variance, eps=eps)
    sums = value_of(_channel_moments(values))
    if tracker is not None and values.size:
        emit_statistics(Statistic(tracker, MOMENTS), sums)
    return _batch_norm(x, weight, bias, sums, None, None, eps=eps)


def channels_of(function: str, input: Any, **per_channel: Any) -> int:
    """The length of axis 1, which the other arrays must have too."""
    if len(shape := shape_of(input)) < 2:
        raise ValueError(f"{function} needs an input (N, C, ...), not one of shape {shape}.")
    require_shapes(f"{function} of shape {shape}", shape[1:2], **per_channel)
    return shape[1]


def checked_running(function: str, input: Any, mean: Any, variance: Any, is_read: bool) -> Any:
    """A function's running statistics, if it is to use them."""
    channels_of(function, input, running_mean=mean, running_var=variance)
    if not is_read:
        if mean is not None or variance is not None:
            raise ValueError(
                f"{function} cannot update running_mean and running_var, as no function writes to "
                "its arguments. Pass None for both, or use the layer, which keeps them."
            )
        return None
    if mean is None or variance is None or needs_delta(mean) or needs_delta(variance):
        raise ValueError(
            f"{function} needs a constant running_mean and running_var, unless it is to use the "
            "input's own statistics."
        )
    return mean, variance


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalise each channel by the running statistics or, in `training`, by the batch's own.

    Only the layers update running statistics, so in training those must be None.
    """
    channels_of("batch_norm", input, weight=weight, bias=bias)
    running = checked_running("batch_norm", input, running_mean, running_var, not training)
    return closing_intermediates(by_channel, input, weight, bias, float(eps), running)


class ChannelNorm(Module):
    """A weight, a bias and running statistics for each channel, any of which may be absent."""

    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: Any = np.float32,
    ) -> None:
        require_sizes(self, num_features=num_features)
        self.num_features, self.eps = num_features, float(eps)
        self.momentum = None if momentum is None else require_probability("momentum", momentum)
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = constant((num_features,), 1, dtype) if affine else None
        self.bias = constant((num_features,), 0, dtype) if affine and bias else None
        if track_running_stats:
            self.register_buffer("running_mean", np.zeros(num_features, dtype))
            self.register_buffer("running_var", np.ones(num_features, dtype))
            self.register_buffer("num_batches_tracked", np.zeros((), np.int64))

    def _check(self, shape: tuple[int, ...], axis: int = 1) -> None:
        if len(shape) not in self._ranks or shape[axis] != self.num_features:
            raise ValueError(
                f"{type(self).__name__}: an input of shape {shape} does not fit statistics of "
                f"shape {(self.num_features,)}. It needs {' or '.join(map(str, self._ranks))} "
                f"axes, with the {self.num_features} channels {'second' if axis else 'first'}."
            )

    def _running(self) -> tuple[Array, Array] | None:
        """The running mean and variance, if they are to be used."""
        is_used = self.track_running_stats and (self._is_frozen or not self.training)
        return (self.running_mean, self.running_var) if is_used else None

    def _fold(self, name: str, current: Mapping[str, Array], sums: Array) -> dict[str, Array]:
        if name != MOMENTS:
            return super()._fold(name, current, sums)
        return self._track(current, to_device(sums, array_module(current["running_mean"])))

    def _track(self, current: Mapping[str, Array], sums: Array) -> dict[str, Array]:
        """The buffers after a step with these moments."""
        raise NotImplementedError


def updated_running(
    current: Mapping[str, Array], mean: Array, variance: Array, rate: Any
) -> dict[str, Array]:
    """The running statistics, a step towards these."""
    return {
        name: (current[name] + rate * (goal - current[name])).astype(current[name].dtype)
        for name, goal in (("running_mean", mean), ("running_var", variance))
    }


class _BatchNorm(ChannelNorm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, for each channel.

    Training uses the statistics of the rows at hand; evaluation, and a frozen layer, running ones.
    """

    def forward(self, input: Any) -> Any:
        self._check(shape_of(input))
        statistics = self._running(), self if self.track_running_stats else None
        return closing_intermediates(
            by_channel, input, self.weight, self.bias, self.eps, *statistics
        )

    def _track(self, current: Mapping[str, Array], sums: Array) -> dict[str, Array]:
        xp, count, steps = array_module(sums), sums[0], current["num_batches_tracked"] + 1
        mean, variance = columns.mean_and_variance(count, sums)
        unbiased = variance * count / xp.maximum(count - 1, 1)
        variance = xp.where(count > 1, unbiased, current["running_var"])  # one row says nothing
        rate = 1 / steps if self.momentum is None else self.momentum
        running = updated_running(current, mean, variance, rate)
        return running | {"num_batches_tracked": xp.asarray(steps)}


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of `(N, C)` or `(N, C, L)`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of `(N, C, H, W)`."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of `(N, C, D, H, W)`."""

    _ranks = (5,)
