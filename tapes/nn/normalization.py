"""Layer and RMS norm, and what all normalisations share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, shape_of
from tapes.core.primitive import defines
from tapes.devices import Array, array_module
from tapes.kernels import moments
from tapes.nn.module import Module
from tapes.nn.parameters import constant, require_real, require_sizes
from tapes.ops.elementwise import cast


def require_shapes(function: str, shape: tuple[int, ...], **arrays: Any) -> None:
    """Refuse weights or statistics that are given, and of another shape."""
    for name, array in arrays.items():
        if array is not None and shape_of(array) != shape:
            raise ValueError(f"{function}: {name} must have shape {shape}, not {shape_of(array)}.")


def working_dtype(x: Any, weight: Any) -> Any:
    require_real("Normalisation", x)
    return np.result_type(x.dtype, np.float32) if weight is None else weight.dtype


def flat_affine(weight: Array | None, bias: Array | None, rows: Array) -> tuple[Array, Array]:
    """A flat weight and bias for the rows' columns, which do nothing where they were absent."""
    xp, width = array_module(rows), rows.shape[-1]
    return (
        xp.ones(width, rows.dtype) if weight is None else weight.ravel(),
        xp.zeros(width, rows.dtype) if bias is None else bias.ravel(),
    )


def affine_decomposed(normal: Any, weight: Any, bias: Any) -> Any:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


@defines(arrays_of, residuals=["rows", "flat_weight", "mean", "scale"])
def _layer_norm(
    x: Array, weight: Array, bias: Array, *, last: tuple[int, ...], eps: float, center: bool
) -> tuple[Array, ...]:
    """Normalise over the last axes, of shape `last`. Without `center`, this is RMS norm."""
    rows = x.astype(working_dtype(x, weight), copy=False).reshape(-1, math.prod(last))
    weight, bias = flat_affine(weight, bias, rows)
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
    x, axes = cast(x, working_dtype(x, weight)), tuple(range(-len(last), 0))
    x = x - x.mean(axis=axes, keepdims=True) if center else x
    normal = x / np.sqrt((x * x).mean(axis=axes, keepdims=True) + eps)
    return affine_decomposed(normal, weight, bias)


def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes."""
    last = _as_shape(normalized_shape)
    require_shapes("layer_norm", last, weight=weight, bias=bias)
    return _over_last_axes("layer_norm", input, last, weight, bias, eps, center=True)


def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last axes; `eps=None` is the dtype's."""
    last = _as_shape(normalized_shape)
    require_shapes("rms_norm", last, weight=weight)
    return _over_last_axes("rms_norm", input, last, weight, None, eps, center=False)


def _as_shape(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(np.atleast_1d(sizes).tolist())


def _over_last_axes(
    title: str, input: Any, last: Any, weight: Any, bias: Any, eps: float | None, *, center: bool
) -> Any:
    if (shape := shape_of(input))[-len(last) :] != last:
        raise ValueError(
            f"{title}: an input of shape {shape} does not end in the normalized_shape {last}."
        )
    if eps is None:
        eps = np.finfo(working_dtype(*arrays_of(input, weight))).eps
    return _layer_norm(input, weight, bias, last=last, eps=float(eps), center=center)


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
        shape = _as_shape(normalized_shape)
        for size in shape:
            require_sizes(self, normalized_shape=size)
        self.normalized_shape, self.eps = shape, eps
        self.weight = constant(shape, 1, dtype) if elementwise_affine else None
        self.bias = constant(shape, 0, dtype) if elementwise_affine and bias else None

    def forward(self, input: Any) -> Any:
        operands = input, self.normalized_shape, self.weight, self.bias, self.eps
        return _over_last_axes(type(self).__name__, *operands, center=self._centers)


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
