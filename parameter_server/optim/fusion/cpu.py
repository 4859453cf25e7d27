"""Fused passes over host arrays. A small one is left to NumPy, which spares importing Numba."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from parameter_server.optim.fusion.tracing import UpdateTrace
from tapes.devices import Array, array_module, on_host
from tapes.devices.threads import pool

_LEAST_SIZE = 1 << 14
_DENSE_WIDTH = 1 << 12  # a dense weight is cut into rows this long, the last one shorter
_EVERY_ROW = np.zeros(0, np.int64)
_LARGEST = {kind: float(np.finfo(kind).max) for kind in "fd"}
# These choose between 0.0 and -0.0 as the kernels do. NumPy's own choose differently.
_CHOICES: dict[str, Callable[..., Array]] = {
    "maximum": lambda left, right: np.where(left < right, right, left),
    "minimum": lambda left, right: np.where(left > right, right, left),
}


@cache
def _kernels() -> Any:
    from parameter_server.optim.fusion import cpu_kernels

    return cpu_kernels


def _operands(parts: Sequence[Array]) -> tuple[Array, Array, bool]:
    """One or two parts in a single Numba signature: flat, read-only, and a flag."""
    first = _flat(parts[0])
    return (first, first, False) if len(parts) == 1 else (first, _flat(parts[1]), True)


def _flat(part: Array) -> Array:
    flat = part.ravel()
    flat.setflags(False)
    return flat


def update(
    trace: UpdateTrace, parts: Sequence[Array], arrays: list[Array], ids: Array | None
) -> None:
    """Apply the sum of `parts` to a weight and its state, or to their rows `ids`."""
    if arrays[0].size < _LEAST_SIZE:
        _interpret(trace, parts, arrays, ... if ids is None else ids)
        return
    if ids is None:
        rows, width = _EVERY_ROW, _DENSE_WIDTH
    else:
        rows, width = np.array(ids, np.int64), math.prod(arrays[0].shape[1:])
    run = _kernels().update_kernel(trace.program, arrays[0].dtype)
    run(rows, width, *_operands(parts), trace.scalars, *map(np.ndarray.ravel, arrays))


@np.errstate(all="ignore")
def _interpret(
    trace: UpdateTrace, parts: Sequence[Array], arrays: list[Array], touched: Any
) -> None:
    """The kernel's operations on whole arrays, which gives the same bits."""
    values: dict[str, Any] = {"delta": _summed(parts)}
    values |= {f"s{i}": arrays[0].dtype.type(scalar) for i, scalar in enumerate(trace.scalars)}
    values |= {f"x{i}": array[touched].copy() for i, array in enumerate(arrays)}
    for i, (operation, *operands) in enumerate(trace.program.operations):
        function = _CHOICES.get(operation) or getattr(np, operation)
        values[f"t{i}"] = function(*[values[name] for name in operands])
    for array, result in zip(arrays, trace.program.results, strict=True):
        array[touched] = values[result]


def update_row_wise(
    parts: Sequence[Array], scalars: tuple[float, ...], data: Array, sums: Array, ids: Array | None
) -> None:
    """`RowWiseAdagrad` on a weight or its rows `ids`. The scalars are the count, rate and eps.

    Even a small one takes the kernel: a shard's size must not decide the order of a sum.
    """
    if parts[0].size:
        rows = _EVERY_ROW if ids is None else np.array(ids, np.int64)
        given = *_operands(parts), *map(data.dtype.type, scalars), data.ravel(), sums.ravel()
        _kernels().update_row_wise(rows, math.prod(data.shape[1:]), *given)


def add(left: Array, right: Array, out: Array | None = None) -> Array:
    """Two deltas of one weight, on any device. `out` is C-contiguous, and may be `left`."""
    is_small = left.size < _LEAST_SIZE or pool.wanted == 1
    if is_small or not on_host(left) or left.dtype.char not in "fd" or left.dtype != right.dtype:
        return array_module(left).add(left, right, out=out)
    out = np.empty(left.shape, left.dtype) if out is None else out
    _kernels().add(_flat(left), _flat(right), out.ravel(), out is left)
    return out


def measure(parts: Sequence[Array], count: float) -> tuple[bool, float]:
    """Whether the sum of `parts`, over `count`, is finite; and its squared norm, to rounding.

    One pass finds both, since no element is larger than the norm.
    """
    if count <= 0:
        return False, math.nan
    if parts[0].size < _LEAST_SIZE:
        delta = _summed(parts).astype(np.float64)
        total = float(np.vdot(delta, delta))
    else:
        total = _kernels().squared_norm(*_operands(parts))
    largest = _LARGEST[parts[0].dtype.char] * min(count, 1.0)
    is_finite = math.sqrt(total) <= largest or bool((abs(_summed(parts)) <= largest).all())
    return is_finite, total / count / count


def _summed(parts: Sequence[Array]) -> Array:
    if len(parts) == 1:
        return parts[0]
    with np.errstate(all="ignore"):
        return parts[0] + parts[1]


def squares(parts: Sequence[Array], count: float, block: int) -> Array:
    """The float64 sum of squares of each `block` elements of the sum of `parts`, over `count`."""
    sums = np.empty(-(-parts[0].size // block))
    _kernels().squares(*_operands(parts), parts[0].dtype.type(count), block, sums)
    return sums
