"""The linear layer, and layers that only change a shape."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapes.core.dispatch import arrays_of, is_complex, shape_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.devices import Array
from tapes.kernels.masks import where_positive
from tapes.kernels.moments import sum_of_rows
from tapes.kernels.products import affine, product
from tapes.nn.activations import relu
from tapes.nn.module import Module
from tapes.nn.parameters import require_real, require_sizes, shape_error, uniform
from tapes.ops.elementwise import cast
from tapes.ops.products import as_matrix


@defines(arrays_of, residuals=["rows", "gate"])
def _linear(x: Array, weight: Array, bias: Array | None, *, with_relu: bool) -> tuple[Array, ...]:
    rows = as_matrix(x.astype(weight.dtype, copy=False))
    result = affine(rows, weight.T, bias, None, with_relu)
    # Without a ReLU, the rule does not need the result.
    return result.reshape(*x.shape[:-1], len(weight)), rows, result if with_relu else None


@_linear.joint_backward
def _linear_backward(
    delta: Array, weight: Array, rows: Array, gate: Array | None, x_shape: tuple[int, ...]
) -> tuple[Into, Into, Into]:
    delta = as_matrix(delta) if gate is None else where_positive(as_matrix(delta), gate)
    return (
        Into(lambda _: product(delta, weight).reshape(x_shape)),
        Into(lambda out: product(delta.T, rows, out)),
        Into(lambda out: sum_of_rows(delta, out)),
    )


@_linear.decomposed
def _linear_decomposed(x: Any, weight: Any, bias: Any, *, with_relu: bool) -> Any:
    result = cast(x, weight.dtype) @ weight.T
    result = result if bias is None else cast(result + bias, weight.dtype)
    return relu(result) if with_relu else result


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """`input @ weight.T + bias`, over the last axis, in the weight's dtype."""
    return dense_layer(input, weight, bias, with_relu=False)


def dense_layer(input: Any, weight: Any, bias: Any, *, with_relu: bool) -> Any:
    """`linear`, and if `with_relu` then `relu`, as one op."""
    shape, matrix = shape_of(input), shape_of(weight)
    if len(matrix) != 2 or shape[-1:] != matrix[1:]:
        raise shape_error("Linear", shape, weight, "Their last axes must be equally long.")
    if bias is not None and (offsets := shape_of(bias)) != matrix[:1]:
        raise ValueError(f"Linear: a bias of shape {offsets} does not fit a weight of {matrix}.")
    if not is_complex(weight):
        require_real("A linear layer", input)
    return _linear(input, weight, bias, with_relu=with_relu)


class Linear(Module):
    """`x @ weight.T + bias`, with a weight of shape `(out_features, in_features)`."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = np.float32
    ) -> None:
        require_sizes(self, in_features=in_features, out_features=out_features)
        self.in_features, self.out_features = in_features, out_features
        self.weight = uniform((out_features, in_features), in_features, dtype)
        self.bias = uniform((out_features,), in_features, dtype) if bias else None

    def forward(self, x: Any) -> Any:
        return linear(x, self.weight, self.bias)


class Identity(Module):
    """Returns its input: a placeholder, such as for a head that was taken off."""

    def __init__(self, *unused: Any, **also_unused: Any) -> None:
        """It takes any arguments, so that it can stand in for another layer's class."""

    def forward(self, x: Any) -> Any:
        return x


class Flatten(Module):
    """Merges the axes from `start_dim` to `end_dim` into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Any) -> Any:
        shape, where = x.shape, f"Flatten of shape {x.shape}"
        start = normalize_axis_index(self.start_dim, len(shape), where)
        stop = normalize_axis_index(self.end_dim, len(shape), where) + 1
        if stop <= start:
            raise ValueError(f"{where}: start_dim {self.start_dim} is after end_dim {stop - 1}.")
        return x.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


class Unflatten(Module):
    """Splits the axis `dim` into axes of `unflattened_size`."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, x: Any) -> Any:
        shape, sizes = x.shape, self.unflattened_size
        axis = normalize_axis_index(self.dim, len(shape), f"Unflatten of shape {shape}")
        if -1 not in sizes and math.prod(sizes) != shape[axis]:
            raise ValueError(f"Unflatten: axis {axis} of shape {shape} cannot become {sizes}.")
        return x.reshape(*shape[:axis], *sizes, *shape[axis + 1 :])
