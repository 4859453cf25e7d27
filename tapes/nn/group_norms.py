"""Group norm, and instance norm, which has a group for each channel."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, shape_of, value_of
from tapes.core.primitive import defines
from tapes.core.scope import emit_statistics
from tapes.core.tape import closing_intermediates
from tapes.devices import Array, array_module
from tapes.kernels.groups import normalize_groups, normalize_groups_deltas
from tapes.nn.batch_norms import (
    MOMENTS,
    ChannelNorm,
    by_channel,
    channels_of,
    checked_running,
    updated_running,
)
from tapes.nn.buffers import Statistic
from tapes.nn.channels import as_maps, as_pixels
from tapes.nn.module import Module
from tapes.nn.normalization import affine_decomposed, flat_affine, working_dtype
from tapes.nn.parameters import as_operand, constant, require_sizes
from tapes.ops.elementwise import cast


@defines(arrays_of, residuals=["pixels", "gains", "mean", "variance"])
def _group_norm(
    x: Array, weight: Array, bias: Array, *, groups: int, eps: float
) -> tuple[Array, ...]:
    pixels = as_pixels(x.astype(working_dtype(x, weight), copy=False))
    weight, bias = flat_affine(weight, bias, pixels)
    result, mean, variance = normalize_groups(pixels, weight, bias, groups, eps)
    return as_maps(result, x.shape), pixels, weight, mean, variance


@_group_norm.joint_backward
def _group_norm_backward(
    delta: Array, pixels: Array, gains: Array, mean: Array, variance: Array, eps: float
) -> tuple[Array, ...]:
    x_delta, *others = normalize_groups_deltas(pixels, gains, mean, variance, as_pixels(delta), eps)
    return as_maps(x_delta, delta.shape), *others


@_group_norm.decomposed
def _group_norm_decomposed(x: Any, weight: Any, bias: Any, *, groups: int, eps: float) -> Any:
    shape, dtype = x.shape, working_dtype(x, weight)
    wide = cast(x, np.result_type(dtype, np.float32))  # float16's squares would overflow
    parts = wide.reshape(shape[0], groups, math.prod(shape[1:]) // groups)
    parts = parts - parts.mean(axis=2, keepdims=True)
    normal = parts / np.sqrt((parts * parts).mean(axis=2, keepdims=True) + eps)
    columns = (w if w is None else w.reshape(-1, *[1] * (len(shape) - 2)) for w in (weight, bias))
    return affine_decomposed(cast(normal, dtype).reshape(shape), *columns)


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    """Normalise each of a sample's groups of channels; then scale and shift each channel."""
    _require_groups(channels_of("group_norm", input, weight=weight, bias=bias), num_groups)
    return _group_norm(input, weight, bias, groups=int(num_groups), eps=float(eps))


def _require_groups(channels: int, groups: int) -> None:
    if groups < 1 or groups % 1 or channels % groups:
        raise ValueError(f"GroupNorm: {channels} channels cannot make num_groups={groups}.")


class GroupNorm(Module):
    """`group_norm` of `(N, C, ...)` as a layer."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: Any = np.float32,
    ) -> None:
        require_sizes(self, num_groups=num_groups, num_channels=num_channels)
        _require_groups(num_channels, num_groups)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.weight = constant((num_channels,), 1, dtype) if affine else None
        self.bias = constant((num_channels,), 0, dtype) if affine and bias else None

    def forward(self, input: Any) -> Any:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


@defines(arrays_of)
def _instance_moments(x: Array) -> Array:
    """The samples' number, and each channel's sums of their means and unbiased variances."""
    pixels = as_pixels(x.astype(working_dtype(x, None), copy=False))
    samples, count, channels = pixels.shape
    _, *moments = normalize_groups(pixels, *flat_affine(None, None, pixels), channels, 1.0)
    means, variances = (each.sum(axis=0, dtype=np.float64) for each in moments)
    xp = array_module(x)
    return xp.concatenate([xp.full(1, float(samples)), means, variances * (count / (count - 1))])


def _by_instance(
    input: Any, weight: Any, bias: Any, eps: float, running: Any, tracker: Module | None = None
) -> Any:
    """Like `by_channel`, but for each sample's own statistics."""
    if running:
        return by_channel(input, weight, bias, eps, running)
    if math.prod((shape := shape_of(input))[2:]) < 2:
        raise ValueError(f"Instance norm needs several values a channel, not the shape {shape}.")
    if tracker is not None and shape[0]:
        sums = _instance_moments(arrays_of(input, weight)[0])
        emit_statistics(Statistic(tracker, MOMENTS), value_of(sums))
    return _group_norm(input, weight, bias, groups=shape[1], eps=eps)


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """Normalise each channel of each sample by its own statistics, or else by the running ones.

    Only the layers update running statistics, so with `use_input_stats` those must be None.
    """
    channels_of("instance_norm", input, weight=weight, bias=bias)
    running = checked_running(
        "instance_norm", input, running_mean, running_var, not use_input_stats
    )
    return closing_intermediates(_by_instance, input, weight, bias, float(eps), running)


class _InstanceNorm(ChannelNorm):
    """`instance_norm` as a layer. Running statistics, if it has them, serve as batch norm's do."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: Any = np.float32,
    ) -> None:
        settings = num_features, eps, momentum, affine, track_running_stats
        super().__init__(*settings, bias=bias, dtype=dtype)

    def forward(self, input: Any) -> Any:
        return closing_intermediates(self._normalize, as_operand(input))

    def _normalize(self, x: Any) -> Any:
        is_batch = x.ndim != self._ranks[0]
        self._check(x.shape, axis=int(is_batch))
        statistics = self._running(), self if self.track_running_stats else None
        out = _by_instance(
            x if is_batch else x[None], self.weight, self.bias, self.eps, *statistics
        )
        return out if is_batch else out[0]

    def _track(self, current: Mapping[str, Array], sums: Array) -> dict[str, Array]:
        mean, variance = (sums[1:] / sums[0]).reshape(2, -1)
        rate = self.momentum or 0  # PyTorch counts no batches here
        return updated_running(current, mean, variance, rate)


class InstanceNorm1d(_InstanceNorm):
    """Instance normalisation of `(N, C, L)` or `(C, L)`."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Instance normalisation of `(N, C, H, W)` or `(C, H, W)`."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Instance normalisation of `(N, C, D, H, W)` or `(C, D, H, W)`."""

    _ranks = (4, 5)
