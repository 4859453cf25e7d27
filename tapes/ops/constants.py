"""Functions whose result does not move with a small change of the input. They give plain arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapes.core.dispatch import CONSTANT_OPS, call_on_values, implements, needs_delta
from tapes.ops.elementwise import direction


def _plain(function: Any) -> None:
    CONSTANT_OPS.add(function)

    @implements(function)
    def op(*arguments: Any, **options: Any) -> Any:
        return call_on_values(function, arguments, options)


for _function in (
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.isfinite, np.isinf, np.isnan, np.isclose, np.allclose, np.array_equal, np.signbit),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not, np.all, np.any),
    *(np.floor, np.ceil, np.trunc, np.rint, np.round, np.around, np.floor_divide),
    *(np.argmax, np.argmin, np.argsort, np.argpartition, np.searchsorted, np.digitize),
    *(np.nonzero, np.flatnonzero, np.argwhere, np.count_nonzero),
    *(np.zeros_like, np.ones_like, np.empty_like, np.result_type),
    *(np.isposinf, np.isneginf, np.iscomplex, np.isreal, np.iscomplexobj, np.isrealobj),
    *(np.nanargmax, np.nanargmin, np.linalg.matrix_rank),
):
    _plain(_function)


# Shapes are known without the values, which a weight may not have drawn yet.
@implements(np.shape)
def shape_of(a: Any) -> Any:
    return a.shape


@implements(np.ndim)
def ndim(a: Any) -> Any:
    return a.ndim


@implements(np.size)
def size(a: Any, axis: Any = None) -> Any:
    return a.size if axis is None else a.shape[axis]


CONSTANT_OPS.add(np.sign)  # unless it is of complex values


@implements(np.sign)
def sign(x: Any) -> Any:
    return direction(x)


CONSTANT_OPS.add(np.full_like)  # unless it is filled with a tape


@implements(np.full_like)
def full_like(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Any:
    zeros = call_on_values(np.zeros_like, (a,), {"dtype": dtype, "shape": shape})
    if needs_delta(fill_value):
        return (zeros + fill_value).astype(zeros.dtype)
    return call_on_values(np.full_like, (zeros, fill_value), {})
