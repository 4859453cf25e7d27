"""Batch, layer and RMS normalisation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, shape_of, value_of
from tapes.core.primitive import defines
from tapes.core.scope import emit_statistics
from tapes.core.tape import closing_intermediates
from tapes.devices import Array, array_module, to_device
from tapes.kernels import moments
from tapes.nn.buffers import Statistic
from tapes.nn.module import Module
from tapes.nn.parameters import constant, require_probability, require_sizes
from tapes.ops.elementwise import cast
from tapes.ops.products import as_matrix
from tapes.ops.shapes import reshape, transpose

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


@defines(arrays_of, residuals=["center", "scale", "gain"])
def _batch_norm(
    rows: Array,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    eps: float,
    batch_stats: bool,
) -> tuple[Array, ...]:
    """Normalise each column. With `batch_stats`, `mean` and `variance` are these rows' own."""
    weight, bias = _flat_affine(weight, bias, rows)
    center = mean.astype(rows.dtype)
    scale = (1 / np.sqrt(variance.astype(np.float64) + eps)).astype(rows.dtype)
    gain = scale * weight
    return moments.map_columns(rows, center, gain, bias), center, scale, gain


@_batch_norm.joint_backward
def _batch_norm_backward(
    delta: Array, rows: Array, center: Array, scale: Array, gain: Array, batch_stats: bool
) -> tuple[Any, ...]:
    delta = as_matrix(delta)
    total, product = (part.astype(rows.dtype) for part in moments.column_sums(delta, rows, center))

    def rows_delta() -> Array:
        result = delta * gain
        if batch_stats:  # the rows move the mean and the variance too
            slope = gain / -max(len(rows), 1)
            result += moments.map_columns(rows, center, slope * scale**2 * product, slope * total)
        return result

    return rows_delta, product * scale, total, None, None


@_batch_norm.decomposed
def _batch_norm_decomposed(
    rows: Any,
    weight: Any,
    bias: Any,
    mean: Array,
    variance: Array,
    *,
    eps: float,
    batch_stats: bool,
) -> Any:
    wide = cast(rows, np.result_type(rows.dtype, np.float32))  # float16's squares would overflow
    if batch_stats and len(rows):
        mean, variance = wide.mean(axis=0), wide.var(axis=0)
    normal = (wide - cast(mean, wide.dtype)) / np.sqrt(cast(variance, wide.dtype) + eps)
    return _affine_decomposed(cast(normal, rows.dtype), weight, bias)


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
        rows = cast(x if value_of(input) is input else input, _working_dtype(x, weight))
        spatial = range(2, len(shape))
        if spatial:
            rows = reshape(transpose(rows, (0, *spatial, 1)), (x.size // channels, channels))
        batch_stats = not self.track_running_stats or (self.training and not self._is_frozen)
        if batch_stats:
            statistics = self._measure(as_matrix(arrays_of(rows, weight)[0]))
        else:
            xp = array_module(x)
            statistics = to_device(self.running_mean, xp), to_device(self.running_var, xp)
        result = _batch_norm(
            rows, self.weight, self.bias, *statistics, eps=self.eps, batch_stats=batch_stats
        )
        if not spatial:
            return result
        result = reshape(result, (shape[0], *shape[2:], channels))
        return transpose(result, (0, -1, *range(1, len(shape) - 1)))

    def _measure(self, rows: Array) -> tuple[Array, Array]:
        xp = array_module(rows)
        totals, squares = moments.column_sums(rows, rows, xp.zeros(rows.shape[1], rows.dtype))
        if self.track_running_stats and len(rows):
            sums = xp.concatenate([xp.full(1, float(len(rows))), totals, squares])
            emit_statistics(Statistic(self, _MOMENTS), sums)
        return _mean_and_variance(max(len(rows), 1), totals, squares)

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
