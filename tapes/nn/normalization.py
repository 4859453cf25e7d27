"""Batch, layer and RMS normalisation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, shape_of, value_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.core.scope import emit_statistics
from tapes.core.tape import closing_intermediates
from tapes.devices import Array, array_module, to_device
from tapes.kernels import columns, moments
from tapes.kernels.layout import dense
from tapes.nn.buffers import Statistic
from tapes.nn.module import Module
from tapes.nn.parameters import constant, require_probability, require_sizes
from tapes.ops.elementwise import cast
from tapes.ops.products import as_matrix
from tapes.ops.shapes import transpose

_MOMENTS = "moments"  # a count, then each channel's sum, then each channel's sum of squares


def _working_dtype(x: Any, weight: Any) -> Any:
    return np.result_type(x.dtype, np.float32) if weight is None else weight.dtype


def _flat_affine(weight: Array | None, bias: Array | None, rows: Array) -> tuple[Array, Array]:
    """A flat weight and bias for the rows' columns, which do nothing where they were absent."""
    xp, width = array_module(rows), rows.shape[1]
    return (
        xp.ones(width, rows.dtype) if weight is None else weight.ravel(),
        xp.zeros(width, rows.dtype) if bias is None else bias.ravel(),
    )


def _affine_decomposed(normal: Any, weight: Any, bias: Any) -> Any:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _as_rows(x: Array) -> Array:
    """`(N, C, ...)` with a row for each pixel: a view, if it is channels-last in memory."""
    return as_matrix(dense(x.transpose(0, *range(2, x.ndim), 1)))


def _from_rows(rows: Array, shape: tuple[int, ...]) -> Array:
    last = len(shape) - 1
    return rows.reshape(shape[0], *shape[2:], shape[1]).transpose(0, last, *range(1, last))


@defines(arrays_of)
def _channel_moments(x: Array) -> Array:
    """The count, each channel's sum, and each channel's sum of squares, in float64."""
    rows, xp = _as_rows(x), array_module(x)
    sums = columns.column_sums(rows, rows, xp.zeros(x.shape[1], x.dtype))
    return xp.concatenate([xp.full(1, float(len(rows))), *sums])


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
    rows = _as_rows(x)
    weight, bias = _flat_affine(weight, bias, rows)
    if sums is not None:
        mean, variance = _mean_and_variance(max(len(rows), 1), *sums[1:].reshape(2, -1))
    center = mean.astype(x.dtype)
    scale = (1 / np.sqrt(variance.astype(np.float64) + eps)).astype(x.dtype)
    gain = scale * weight
    result = columns.map_columns(rows, center, gain, bias)
    return _from_rows(result, x.shape), rows, center, scale, gain


@_batch_norm.joint_backward
def _batch_norm_backward(
    delta: Array, rows: Array, center: Array, scale: Array, gain: Array, sums: Array | None
) -> tuple[Any, ...]:
    shape, delta = delta.shape, _as_rows(delta)
    total, product = (part.astype(rows.dtype) for part in columns.column_sums(delta, rows, center))
    weight_delta = product * scale

    def x_delta(_: Array | None) -> Array:
        if sums is None:
            return _from_rows(delta * gain, shape)
        slope = gain / -max(len(rows), 1)  # the rows move the mean and the variance too
        terms = center, slope * scale * weight_delta, slope * total
        return _from_rows(columns.mix_columns(rows, *terms, delta, gain), shape)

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
    result = _affine_decomposed(cast(normal, x.dtype), weight, bias)
    return transpose(result, (0, last, *range(1, last)))


@defines(arrays_of, residuals=["rows", "flat_weight", "mean", "scale"])
def _layer_norm(
    x: Array, weight: Array, bias: Array, *, last: tuple[int, ...], eps: float, center: bool
) -> tuple[Array, ...]:
    """Normalise over the last axes, of shape `last`. Without `center`, this is RMS norm."""
    rows = x.astype(_working_dtype(x, weight), copy=False).reshape(-1, math.prod(last))
    weight, bias = _flat_affine(weight, bias, rows)
    result, mean, scale = moments.normalize_rows(rows, weight, bias, eps, center)
    return result.reshape(x.shape), rows, weight, mean, scale


@_layer_norm.joint_backward
def _layer_norm_backward(
    delta: Array,
    rows: Array,
    flat_weight: Array,
    mean: Array,
    scale: Array,
    last: Any,
    center: bool,
) -> list[Array]:
    by_row = delta.reshape(rows.shape)
    deltas = moments.normalize_rows_deltas(rows, flat_weight, mean, scale, by_row, center)
    return [part.reshape(to) for part, to in zip(deltas, (delta.shape, last, last), strict=True)]


@_layer_norm.decomposed
def _layer_norm_decomposed(
    x: Any, weight: Any, bias: Any, *, last: tuple[int, ...], eps: float, center: bool
) -> Any:
    x, axes = cast(x, _working_dtype(x, weight)), tuple(range(-len(last), 0))
    x = x - x.mean(axis=axes, keepdims=True) if center else x
    normal = x / np.sqrt((x * x).mean(axis=axes, keepdims=True) + eps)
    return _affine_decomposed(normal, weight, bias)


class _BatchNorm(Module):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, for each channel.

    Training uses the statistics of the rows at hand; evaluation, and a frozen layer, running ones.
    """

    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        require_sizes(self, num_features=num_features)
        self.num_features, self.eps = num_features, float(eps)
        self.momentum = None if momentum is None else require_probability("momentum", momentum)
        self.track_running_stats = track_running_stats
        self.weight = constant((num_features,), 1, dtype) if affine else None
        self.bias = constant((num_features,), 0, dtype) if affine else None
        if track_running_stats:
            self.register_buffer("running_mean", np.zeros(num_features, dtype))
            self.register_buffer("running_var", np.ones(num_features, dtype))
            self.register_buffer("num_batches_tracked", np.zeros((), np.int64))

    def forward(self, input: Any) -> Any:
        return closing_intermediates(self._normalize, input)

    def _normalize(self, input: Any) -> Any:
        shape, channels = shape_of(input), self.num_features
        if len(shape) not in self._ranks or shape[1] != channels:
            raise ValueError(
                f"{type(self).__name__}: an input of shape {shape} does not fit statistics of "
                f"shape {(channels,)}. It needs {' or '.join(map(str, self._ranks))} axes, with "
                f"the {channels} channels second."
            )
        x, weight = arrays_of(input, self.weight)
        x = cast(x if value_of(input) is input else input, _working_dtype(x, weight))
        values = arrays_of(x, weight)[0]
        statistics: tuple[Any, ...]
        if self.track_running_stats and (self._is_frozen or not self.training):
            xp = array_module(values)
            statistics = None, to_device(self.running_mean, xp), to_device(self.running_var, xp)
        else:
            statistics = value_of(_channel_moments(values)), None, None
            if self.track_running_stats and values.size:
                emit_statistics(Statistic(self, _MOMENTS), statistics[0])
        return _batch_norm(x, self.weight, self.bias, *statistics, eps=self.eps)

    def _fold(self, name: str, current: Mapping[str, Array], sums: Array) -> dict[str, Array]:
        if name != _MOMENTS:
            return super()._fold(name, current, sums)
        old_mean, old_variance = current["running_mean"], current["running_var"]
        xp = array_module(old_mean)
        sums = to_device(sums, xp)
        count, steps = sums[0], current["num_batches_tracked"] + 1
        mean, variance = _mean_and_variance(count, *sums[1:].reshape(2, -1))
        # One row says nothing about the variance.
        variance = xp.where(count > 1, variance * count / xp.maximum(count - 1, 1), old_variance)
        rate = 1 / steps if self.momentum is None else self.momentum
        return {
            "running_mean": (old_mean + rate * (mean - old_mean)).astype(old_mean.dtype),
            "running_var": (old_variance + rate * (variance - old_variance)).astype(old_mean.dtype),
            "num_batches_tracked": xp.asarray(steps),
        }


def _mean_and_variance(count: Any, totals: Array, squares: Array) -> tuple[Array, Array]:
    mean = totals / count
    return mean, np.maximum(squares / count - mean * mean, 0)


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of `(N, C)` or `(N, C, L)`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Batch normalisation of `(N, C, H, W)`."""

    _ranks = (4,)


class LayerNorm(Module):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes."""

    _centers = True

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        shape = tuple(np.atleast_1d(normalized_shape).tolist())
        for size in shape:
            require_sizes(self, normalized_shape=size)
        self.normalized_shape, self.eps = shape, eps
        self.weight = constant(shape, 1, dtype) if elementwise_affine else None
        self.bias = constant(shape, 0, dtype) if elementwise_affine and bias else None

    def forward(self, input: Any) -> Any:
        last, x = self.normalized_shape, array_of(input)
        if x.shape[-len(last) :] != last:
            raise ValueError(
                f"{type(self).__name__}: an input of shape {x.shape} does not end in the "
                f"normalized_shape {last}."
            )
        eps = self.eps
        if eps is None:
            eps = np.finfo(_working_dtype(*arrays_of(x, self.weight))).eps
        return _layer_norm(
            input, self.weight, self.bias, last=last, eps=float(eps), center=self._centers
        )


class RMSNorm(LayerNorm):
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axes; `eps=None` is the dtype's."""

    _centers = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias=False, dtype=dtype)
