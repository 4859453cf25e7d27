"""Group norm of `(samples, pixels, channels)`: each sample's runs of neighbouring channels."""

import numpy as np

from tapes.devices import Array
from tapes.kernels.moments import Arrays
from tapes.kernels.routine import Routine


@Routine
def normalize_groups(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Arrays:
    """The result, and the mean and the variance of each sample's groups."""
    parts = _in_groups(x, groups)
    mean = _means(parts)
    centered = parts - mean
    variance = _means(centered * centered)
    normal = (centered / np.sqrt(variance + eps)).reshape(x.shape).astype(x.dtype, copy=False)
    return normal * weight + bias, mean[:, 0, :, 0], variance[:, 0, :, 0]


@Routine
def normalize_groups_deltas(
    x: Array, weight: Array, mean: Array, variance: Array, delta: Array, eps: float
) -> Arrays:
    """The deltas of `normalize_groups`'s `x`, `weight` and `bias`."""
    groups, scale = mean.shape[1], 1 / np.sqrt(variance[:, None, :, None] + eps)
    normal = (_in_groups(x, groups) - mean[:, None, :, None]) * scale
    pull = _in_groups(delta * weight, groups)
    x_delta = (pull - _means(pull) - normal * _means(pull * normal)) * scale
    weight_delta = (delta * normal.reshape(x.shape)).sum(axis=(0, 1))
    return x_delta.reshape(x.shape), weight_delta, delta.sum(axis=(0, 1))


def _in_groups(x: Array, groups: int) -> Array:
    wide = x.astype(np.result_type(x.dtype, np.float32), copy=False)  # for float16's squares
    return wide.reshape(*x.shape[:2], groups, x.shape[2] // groups)


def _means(parts: Array) -> Array:
    return parts.mean(axis=1, keepdims=True).mean(axis=3, keepdims=True)
