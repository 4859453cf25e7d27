"""Matrix and tensor products."""

from __future__ import annotations

import math
import string
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapes.core.dispatch import arrays_of, implements, shape_of, value_of, without_rule
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.core.tape import Tape
from tapes.devices import Array, array_module
from tapes.kernels.contraction import contract
from tapes.kernels.products import product
from tapes.ops.elementwise import alike, conjugated, multiply, promote
from tapes.ops.shapes import expand_dims, moveaxis, ravel, reshape, roll, squeeze, transpose


def _rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def as_matrix(array: Array) -> Array:
    """A C-ordered matrix with the plain array's last axis as its columns."""
    if array.ndim == 2 and array.flags.c_contiguous:
        return array
    return array_module(array).ascontiguousarray(_rows(array))


def _times(left: Any, right: Any, out: Array | None = None) -> Any:
    """`left @ right`, of tapes or of plain arrays, but never by BLAS where we have a product."""
    if isinstance(left, Tape) or isinstance(right, Tape):
        return left @ right
    if isinstance(left, np.ndarray):
        return product(left, right, out)
    return array_module(left).matmul(left, right, out=out)


@defines(promote, takes_complex=True)
def _matmul(a: Array, b: Array) -> Array:
    if b.ndim > 2 or a.ndim == 2:
        return _times(a, b)
    # One large product instead of a batch of small ones, and no sum over the batch after it.
    return _times(_rows(a), b).reshape(*a.shape[:-1], b.shape[1])


def _left_rule(delta: Array, b: Array, a_shape: tuple[int, ...]) -> Any:
    if b.ndim > 2:
        return _times(delta, b.swapaxes(-1, -2))
    return _product(_rows(delta), b.T, a_shape)


def _right_rule(delta: Array, a: Array, b_shape: tuple[int, ...]) -> Any:
    if len(b_shape) > 2:
        return _times(a.swapaxes(-1, -2), delta)
    return _product(_rows(a).T, _rows(delta), b_shape)


def _product(left: Array, right: Array, shape: tuple[int, ...]) -> Any:
    """`left @ right` as a delta of `shape`. Of plain arrays, it goes straight into a buffer."""

    def write(out: Array | None) -> Array:
        if out is None:
            result = _times(left, right)
            return result if result.shape == shape else result.reshape(shape)
        _times(left, right, _rows(out))
        return out

    if (
        isinstance(left, Tape)
        or isinstance(right, Tape)
        or "c" in left.dtype.kind + right.dtype.kind
    ):
        return write(None)  # The buffers are real.
    return Into(write)


_matmul.backward(_left_rule, _right_rule)


@implements(np.matmul, np.linalg.matmul)
def matmul(left: Any, right: Any) -> Any:
    a, b = shape_of(left), shape_of(right)
    if not a or not b:
        raise ValueError("a scalar has no matrix product; use * to scale.")
    if a[-1] != (inner := b[-2 if len(b) > 1 else 0]):
        raise ValueError(f"the inner sizes {a[-1]} and {inner} must be equal.")
    if len(b) == 1:
        return squeeze(_matmul(left, expand_dims(right, -1)), -1)
    if len(a) == 1 and len(b) > 2:
        return squeeze(_matmul(expand_dims(left, 0), right), -2)
    return _matmul(left, right)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a_shape, b_shape = np.shape(a), np.shape(b)
    if isinstance(axes, int | np.integer):
        axes = range(-int(axes), 0), range(axes)
    a_summed = normalize_axis_tuple(axes[0], len(a_shape))
    b_summed = normalize_axis_tuple(axes[1], len(b_shape))
    a_sizes, b_sizes = [a_shape[i] for i in a_summed], [b_shape[i] for i in b_summed]
    if a_sizes != b_sizes:
        raise ValueError(f"the summed sizes {a_sizes} and {b_sizes} must be equal.")
    a_free = [i for i in range(len(a_shape)) if i not in a_summed]
    b_free = [i for i in range(len(b_shape)) if i not in b_summed]
    rows, columns = [a_shape[i] for i in a_free], [b_shape[i] for i in b_free]
    left = reshape(transpose(a, (*a_free, *a_summed)), (math.prod(rows), math.prod(a_sizes)))
    right = reshape(transpose(b, (*b_summed, *b_free)), (math.prod(b_sizes), math.prod(columns)))
    return reshape(matmul(left, right), (*rows, *columns))


@implements(np.dot)
def dot(a: Any, b: Any) -> Any:
    if not np.ndim(a) or not np.ndim(b):
        return multiply(a, b)
    return matmul(a, b) if np.ndim(b) <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else multiply(a, b)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    return matmul(conjugated(ravel(a)), ravel(b))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    rows, columns = conjugated(moveaxis(x1, axis, -1)), moveaxis(x2, axis, -1)
    if rows.shape[-1] != columns.shape[-1]:
        raise ValueError("the vectors must be equally long.")
    return multiply(rows, columns).sum(-1)


@implements(np.outer)
def outer(a: Any, b: Any) -> Any:
    return multiply(expand_dims(ravel(a), 1), ravel(b))


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    a, b = alike(a, b)
    rank = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = multiply(
        reshape(a, [n for size in outer for n in (size, 1)]),
        reshape(b, [n for size in inner for n in (1, size)]),
    )
    return reshape(blocks, [m * n for m, n in zip(outer, inner, strict=True)])


@implements(np.cross)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    if (u.shape[-1], v.shape[-1]) != (3, 3):
        given = a, b, axisa, axisb, axisc
        return without_rule(np.cross, given, {}, " of vectors whose length is not 3")
    turned = multiply(u, roll(v, -1, -1)) - multiply(roll(u, -1, -1), v)
    return moveaxis(roll(turned, -1, -1), -1, axisc)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    """The longest inner axis goes first, which keeps the partial products small."""
    chain = list(arrays)
    if len(chain) < 2 or (len(chain) > 2 and any(np.ndim(x) != 2 for x in chain[1:-1])):
        raise ValueError("it takes two or more matrices; the first and the last may be vectors.")
    while len(chain) > 1:
        place = max(range(len(chain) - 1), key=lambda i: np.shape(chain[i])[-1:])
        chain[place : place + 2] = [dot(chain[place], chain[place + 1])]
    return chain[0]


@defines(lambda *operands: arrays_of(*promote(*operands)), takes_complex=True)
def _einsum(*arrays: Array, subscripts: str, optimize: Any) -> Array:
    is_ours = all(isinstance(x, np.ndarray) and x.dtype == np.float32 for x in arrays)
    if is_ours and 1 < len(arrays) == subscripts.count(",") + 1:
        return contract(
            *explicit_subscripts(subscripts, [x.ndim for x in arrays]), arrays, optimize
        )
    return array_module(*arrays).einsum(subscripts, *arrays, optimize=optimize)


@_einsum.joint_backward
def _einsum_rule(delta: Array, arrays: list[Array], subscripts: str, optimize: Any) -> list[Any]:
    terms, output = explicit_subscripts(subscripts, [array.ndim for array in arrays])
    module = array_module(value_of(delta))

    def delta_of(position: int) -> Array:
        shape = arrays[position].shape
        factors = [(output, delta)]
        factors += [pair for i, pair in enumerate(zip(terms, arrays, strict=True)) if i != position]
        spare = iter(_unused_letters(output + "".join(terms)))
        target = ""
        for letter, size in zip(terms[position], shape, strict=True):
            if letter in target:  # A diagonal: the delta is zero off it.
                target += next(spare)
                factors.append((letter + target[-1], module.eye(size, dtype=delta.dtype)))
            else:
                target += letter
        present = [letter for letter in target if any(letter in term for term, _ in factors)]
        formula = ",".join(term for term, _ in factors) + "->" + "".join(present)
        input_delta = _einsum(
            *(factor for _, factor in factors), subscripts=formula, optimize=optimize
        )
        # Along an axis that only this operand has, the delta is constant.
        input_delta = input_delta[
            tuple(slice(None) if letter in present else None for letter in target)
        ]
        return np.broadcast_to(input_delta, np.broadcast_shapes(input_delta.shape, shape))

    return [partial(delta_of, position) for position in range(len(arrays))]


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = True) -> Any:
    if not isinstance(subscripts, str):
        raise TypeError("numpy.einsum on tapes takes its subscripts as a string: 'ij,jk->ik'.")
    return _einsum(*operands, subscripts=subscripts, optimize=optimize)


def _unused_letters(subscripts: str) -> str:
    return "".join(letter for letter in string.ascii_letters if letter not in subscripts)


def explicit_subscripts(subscripts: str, ranks: list[int]) -> tuple[list[str], str]:
    """Each operand's letters and the output's, with no ellipsis and nothing implicit."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = inputs.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    batch = _unused_letters(subscripts)[: max(hidden)]
    terms = [t.replace("...", batch[len(batch) - n :]) for t, n in zip(terms, hidden, strict=True)]
    return terms, output.replace("...", batch)
