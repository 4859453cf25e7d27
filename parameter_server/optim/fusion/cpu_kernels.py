"""The optimizer's Numba kernels. This module imports Numba, so import it late.

An update has no fastmath, so each operation rounds as NumPy's does, in the vector loop and in
its tail alike: an element's result does not depend on where its slice, or its thread's, begins.
Unsigned indices spare Numba the test for negative ones, which would keep a loop from being
vectorised. A delta is `first`, or `first + second` if it is `paired`.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from parameter_server.optim.fusion.tracing import Program
from tapes.devices import Array
from tapes.devices.jit import kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import prefetch

_ACCUMULATORS = 64
_ROWS = 16
_SHARE = 1 << 15  # elements that are worth a thread
_RUN = 1 << 12  # threads take whole runs, so that each checks the elements that it then updates

# With no ids, the rows of the delta are those of the weight.
_UPDATE_ROWS = """
def {name}(start, stop, ids, width, first, second, paired, scalars, {arrays}):
    {scalars}
    for row in range(start, stop):
        if row + 12 < ids.size:
            ahead = ids[row + 12] * width * first.itemsize
            for line in range(ahead, ahead + min(width * first.itemsize, 512), 64):
                {prefetches}
        source, target = np.uint64(row * width), np.uint64((ids[row] if ids.size else row) * width)
        for column in range(np.uint64(min(width, first.size - row * width))):
            i, j = source + column, target + column
            delta = first[i] + second[i] if paired else first[i]
            {loads}
            {operations}
            {stores}
"""
_UPDATE = """
def {name}(ids, width, first, second, paired, scalars, {arrays}):
    given = ids, width, first, second, paired, scalars, {arrays}
    parallel_for(update_rows, -(-first.size // width), _SHARE // width, given)
"""


@cache
def update_kernel(program: Program, dtype: np.dtype[Any]) -> Callable[..., None]:
    arrays, scalars = range(len(program.results)), range(program.scalar_count)
    code = {
        "arrays": ", ".join(f"array{i}" for i in arrays),
        "scalars": "; ".join(f"s{i} = np.{dtype.name}(scalars[{i}])" for i in scalars),
        "prefetches": "; ".join(f"prefetch(np.int64(array{i}.ctypes.data) + line)" for i in arrays),
        "loads": "; ".join(f"x{i} = array{i}[j]" for i in arrays),
        "operations": "; ".join(program.assignments("python")),
        "stores": "; ".join(f"array{i}[j] = {program.results[i]}" for i in arrays),
    }
    update_rows = kernel(no_cpython_wrapper=True)(
        _define("update_rows", _UPDATE_ROWS, code, prefetch=prefetch)
    )
    names = {"update_rows": update_rows, "parallel_for": parallel_for, "_SHARE": _SHARE}
    return kernel(_define("update", _UPDATE, code, **names))


def _define(stem: str, template: str, code: dict[str, str], **names: Any) -> Any:
    # Numba keys its cache by source file and function name. Claiming this file, with the code's
    # hash in the name, gives each program an entry of its own that cannot go stale.
    name = f"{stem}_{hashlib.sha256(repr(code).encode()).hexdigest()[:16]}"
    names |= {"__name__": __name__, "np": np}
    # Numba also parses this file from the function's line on, so that must be the start of a def.
    padding = "\n" * (_define.__code__.co_firstlineno - 2)
    exec(compile(padding + template.format(name=name, **code), __file__, "exec"), names)
    return names[name]


@kernel
def update_row_wise(ids: Array, width: int, first: Array, *others: Any) -> None:
    given = (ids, width, first) + others  # noqa: RUF005  (Numba cannot unpack it)
    parallel_for(_update_row_range, first.size // width, _SHARE // width, given)


@kernel(no_cpython_wrapper=True)
def _update_row_range(
    start: int,
    stop: int,
    ids: Array,
    width: int,
    first: Array,
    second: Array,
    paired: bool,
    count: float,
    rate: float,
    eps: float,
    data: Array,
    sums: Array,
) -> None:
    """Several rows at a time: each sum is in order, and none waits for its last addition."""
    deltas, scales = np.zeros(_ROWS * width, data.dtype), np.zeros(_ROWS, data.dtype)
    columns, lanes = np.uint64(width), np.uint64(_ROWS)
    for block in range(start, stop, _ROWS):
        rows, offset = min(_ROWS, stop - block), np.uint64(block * width)
        for row in range(block + _ROWS, min(block + 2 * _ROWS, ids.size)):
            prefetch(np.int64(sums.ctypes.data) + ids[row] * sums.itemsize)
            address = np.int64(data.ctypes.data) + ids[row] * width * data.itemsize
            for line in range(address & -64, address + min(width * data.itemsize, 512), 64):
                prefetch(line)
        for i in range(np.uint64(rows * width)):
            total = first[offset + i] + second[offset + i] if paired else first[offset + i]
            deltas[i] = total / count
        scales[:] = 0
        for column in range(columns):
            for lane in range(lanes):
                scales[lane] += deltas[lane * columns + column] * deltas[lane * columns + column]
        for lane in range(np.uint64(rows)):
            at = np.uint64(block) + lane
            target = np.uint64(ids[at]) if ids.size else at
            sums[target] += scales[lane] / data.dtype.type(width)
            scale = rate / (np.sqrt(sums[target]) + eps)
            for column in range(columns):
                data[target * columns + column] -= scale * deltas[lane * columns + column]


@kernel
def add(left: Array, right: Array, out: Array, in_place: bool) -> None:
    parallel_for(_add_runs, -(-out.size // _RUN), _SHARE // _RUN, (left, right, out, in_place))


@kernel(no_cpython_wrapper=True)
def _add_runs(start: int, stop: int, left: Array, right: Array, out: Array, in_place: bool) -> None:
    elements = range(np.uint64(start * _RUN), np.uint64(min(stop * _RUN, out.size)))
    if in_place:  # the other loop is vectorised only for arrays that do not overlap
        for i in elements:
            out[i] += right[i]
    else:
        for i in elements:
            out[i] = left[i] + right[i]


@kernel
def squared_norm(first: Array, second: Array, paired: bool) -> float:
    sums, total = np.empty(-(-first.size // _RUN)), 0.0
    parallel_for(_square_runs, sums.size, 2 * _SHARE // _RUN, (first, second, paired, sums))
    for each in sums:
        total += each
    return total


@kernel(no_cpython_wrapper=True, fastmath={"reassoc", "contract"})
def _square_runs(
    start: int, stop: int, first: Array, second: Array, paired: bool, sums: Array
) -> None:
    """No weight depends on these sums, so the compiler may choose their order."""
    for run in range(start, stop):
        total = 0.0
        for i in range(np.uint64(run * _RUN), np.uint64(min((run + 1) * _RUN, first.size))):
            delta = np.float64(first[i] + second[i] if paired else first[i])
            total += delta * delta
        sums[run] = total


@kernel
def squares(
    first: Array, second: Array, paired: bool, count: float, block: int, sums: Array
) -> None:
    given = first, second, paired, count, block, sums
    parallel_for(_square_blocks, sums.size, _SHARE // block, given)


@kernel(no_cpython_wrapper=True)
def _square_blocks(
    start: int,
    stop: int,
    first: Array,
    second: Array,
    paired: bool,
    count: float,
    block: int,
    sums: Array,
) -> None:
    # Separate running sums can be vectorised without letting the compiler choose the order.
    partials = np.zeros(_ACCUMULATORS)
    for index in range(start, stop):
        end, total = min((index + 1) * block, first.size), 0.0
        for offset in range(index * block, end, _ACCUMULATORS):
            for k in range(np.uint64(min(_ACCUMULATORS, end - offset))):
                i = np.uint64(offset) + np.uint64(k)
                delta = np.float64((first[i] + second[i] if paired else first[i]) / count)
                partials[k] += delta * delta
        for lane in range(min(_ACCUMULATORS, block)):
            total += partials[lane]
            partials[lane] = 0.0
        sums[index] = total
