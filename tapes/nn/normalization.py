"""Batch, layer and RMS normalisation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tapes.core.array_tape import NaryTape
from tapes.core.scope import emit_statistics
from tapes.devices import Array, array_module, to_device
from tapes.kernels import moments
from tapes.nn.buffers import Statistic
from tapes.nn.module import Module
from tapes.nn.parameters import arrays_of, as_matrix, constant, require_share, require_sizes

_MOMENTS = "moments"  # a count, then each channel's sum, then each channel's sum of squares


def _operands(input: Any, weight: Any, bias: Any, width: int) -> tuple[Array, Array, Array]:
    """The input in the weight's dtype, and a flat weight and bias that do nothing where absent."""
    x, w, b = arrays_of(input, weight, bias)
    xp, dtype = array_module(x), np.result_type(x.dtype, np.float32) if w is None else w.dtype
    return (
        x.astype(dtype, copy=False),
        xp.ones(width, dtype) if w is None else w.ravel(),
        xp.zeros(width, dtype) if b is None else b.ravel(),
    )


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
        self.momentum = None if momentum is None else require_share("momentum", momentum)
        self.track_running_stats = track_running_stats
        self.weight = constant((num_features,), 1, dtype) if affine else None
        self.bias = constant((num_features,), 0, dtype) if affine else None
        if track_running_stats:
            self.register_buffer("running_mean", np.zeros(num_features, dtype))
            self.register_buffer("running_var", np.ones(num_features, dtype))
            self.register_buffer("num_batches_tracked", np.zeros((), np.int64))

    def forward(self, input: Any) -> Any:
        x, weight, bias = _operands(input, self.weight, self.bias, self.num_features)
        if x.ndim not in self._ranks or x.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__}: an input of shape {x.shape} does not fit statistics of "
                f"shape {weight.shape}. It needs {' or '.join(map(str, self._ranks))} axes, with "
                f"the {self.num_features} channels second."
            )
        xp = array_module(x)
        x = xp.moveaxis(x, 1, -1)
        rows, shape = as_matrix(x), x.shape
        is_live = not self.track_running_stats or (self.training and not self._is_frozen)
        if is_live:
            mean, variance = self._measure(rows)
        else:
            mean, variance = to_device(self.running_mean, xp), to_device(self.running_var, xp)
        mean = mean.astype(rows.dtype)
        scale = (1 / xp.sqrt(variance.astype(np.float64) + self.eps)).astype(rows.dtype)
        gain = scale * weight

        def restore(matrix: Array) -> Array:
            return xp.moveaxis(matrix.reshape(shape), -1, 1)

        def rule(delta: Array) -> tuple[Any, Array, Array]:
            delta = as_matrix(xp.moveaxis(delta, 1, -1))
            sums = moments.column_sums(delta, rows, mean)
            total, product = (part.astype(rows.dtype) for part in sums)

            def input_delta() -> Array:
                result = delta * gain
                if is_live:  # the input moves the mean and the variance too
                    pull = gain / -max(len(rows), 1)
                    result += moments.map_columns(
                        rows, mean, pull * scale**2 * product, pull * total
                    )
                return restore(result)

            return input_delta, product * scale, total

        result = restore(moments.map_columns(rows, mean, gain, bias))
        return NaryTape.of(result, (input, self.weight, self.bias), rule)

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
        last, centers = self.normalized_shape, self._centers
        x, weight, bias = _operands(input, self.weight, self.bias, math.prod(last))
        shape = x.shape
        if shape[-len(last) :] != last:
            raise ValueError(
                f"{type(self).__name__}: an input of shape {shape} does not end in the "
                f"normalized_shape {last}."
            )
        rows = x.reshape(-1, len(weight))
        eps = float(np.finfo(x.dtype).eps if self.eps is None else self.eps)
        result, mean, scale = moments.normalize_rows(rows, weight, bias, eps, centers)

        def rule(delta: Array) -> list[Array]:
            delta = delta.reshape(rows.shape)
            deltas = moments.normalize_rows_deltas(rows, weight, mean, scale, delta, centers)
            return [part.reshape(to) for part, to in zip(deltas, (shape, last, last), strict=True)]

        return NaryTape.of(result.reshape(shape), (input, self.weight, self.bias), rule)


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
