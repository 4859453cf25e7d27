"""Numba kernels for host arrays. A small update is left to NumPy, which spares importing Numba.

There is no fastmath here, so each operation rounds as NumPy's does, in the vector loop and in
its tail alike: an element's result does not depend on where its slice begins.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from parameter_server.optim.fusion.tracing import Program, Trace
from tapes.devices import Array
from tapes.devices.jit import kernel

_ACCUMULATORS = 64
_LEAST_SIZE = 1 << 14
_ONLY_ROW = np.zeros(1, np.int64)
# These choose between 0.0 and -0.0 as the kernels do. NumPy's own choose differently.
_CHOICES: dict[str, Callable[..., Array]] = {
    "maximum": lambda left, right: np.where(left < right, right, left),
    "minimum": lambda left, right: np.where(left > right, right, left),
}

# A dense weight is a table of one wide row. Unsigned indices spare Numba the test for negative
# ones, which would keep the loop from being vectorised.
_UPDATE = """
def update(ids, width, first, second, paired, scalars, {arrays}):
    {scalars}
    for row in range(ids.size):
        if row + 12 < ids.size:
            ahead = ids[row + 12] * width * first.itemsize
            for line in range(ahead, ahead + min(width * first.itemsize, 512), 64):
                {prefetches}
        source, target = np.uint64(row * width), np.uint64(ids[row] * width)
        for column in range(np.uint64(width)):
            i, j = source + column, target + column
            delta = first[i] + second[i] if paired else first[i]
            {loads}
            {operations}
            {stores}
"""


def _source(program: Program, dtype: np.dtype[Any]) -> str:
    arrays, scalars = range(len(program.results)), range(program.scalar_count)
    return _UPDATE.format(
        arrays=", ".join(f"array{i}" for i in arrays),
        scalars="; ".join(f"s{i} = np.{dtype.name}(scalars[{i}])" for i in scalars),
        prefetches="; ".join(f"prefetch(np.int64(array{i}.ctypes.data) + line)" for i in arrays),
        loads="; ".join(f"x{i} = array{i}[j]" for i in arrays),
        operations="; ".join(program.assignments("python")),
        stores="; ".join(f"array{i}[j] = {program.results[i]}" for i in arrays),
    )


@cache
def _update_kernel(program: Program, dtype: np.dtype[Any]) -> Callable[..., None]:
    from tapes.devices.simd import prefetch

    # Numba keys its cache by source file and function name. Claiming this file, with the text's
    # hash in the name, gives each program an entry of its own that cannot go stale.
    source = _source(program, dtype)
    name = f"update_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    namespace: dict[str, Any] = {"__name__": __name__, "np": np, "prefetch": prefetch}
    # Numba also parses this file from the function's line on, so that must be the start of a def.
    padding = "\n" * (_source.__code__.co_firstlineno - 2)
    exec(compile(padding + source.replace("update", name, 1), __file__, "exec"), namespace)
    compiled: Callable[..., None] = kernel(namespace[name])
    return compiled


def _operands(parts: Sequence[Array]) -> tuple[Array, Array, bool]:
    """One or two parts in a single Numba signature: flat, read-only, and a flag."""
    first, second = parts[0].ravel(), parts[-1].ravel()
    first.setflags(write=False)
    second.setflags(write=False)
    return first, second, len(parts) == 2


def update(trace: Trace, parts: Sequence[Array], arrays: list[Array], ids: Array | None) -> None:
    """Apply the sum of `parts` to a weight and its state, or to their rows `ids`."""
    if arrays[0].size < _LEAST_SIZE:
        _interpret(trace, parts, arrays, ... if ids is None else ids)
        return
    rows = _ONLY_ROW if ids is None else np.array(ids, np.int64)
    width = parts[0].size // max(rows.size, 1)
    run = _update_kernel(trace.program, arrays[0].dtype)
    run(rows, width, *_operands(parts), trace.scalars, *[array.ravel() for array in arrays])


@np.errstate(all="ignore")
def _interpret(trace: Trace, parts: Sequence[Array], arrays: list[Array], touched: Any) -> None:
    """The kernel's operations on whole arrays, which gives the same bits."""
    values: dict[str, Any] = {"delta": sum(parts[1:], parts[0])}
    values |= {f"s{i}": arrays[0].dtype.type(scalar) for i, scalar in enumerate(trace.scalars)}
    values |= {f"x{i}": array[touched].copy() for i, array in enumerate(arrays)}
    for i, (operation, *operands) in enumerate(trace.program.operations):
        function = _CHOICES.get(operation) or getattr(np, operation)
        values[f"t{i}"] = function(*[values[name] for name in operands])
    for array, result in zip(arrays, trace.program.results, strict=True):
        array[touched] = values[result]


def is_finite(parts: Sequence[Array], count: float) -> bool:
    """Whether every element of the sum of `parts`, over `count`, is finite."""
    largest = np.finfo(parts[0].dtype).max * min(count, 1.0)
    if parts[0].size < _LEAST_SIZE:
        with np.errstate(all="ignore"):
            return count > 0 and bool((abs(sum(parts[1:], parts[0])) <= largest).all())
    return count > 0 and bool(_is_within(*_operands(parts), largest))


def squares(parts: Sequence[Array], count: float, block: int) -> Array:
    """The float64 sum of squares of each `block` elements of the sum of `parts`, over `count`."""
    sums = np.empty(-(-parts[0].size // block))
    _squares(*_operands(parts), parts[0].dtype.type(count), block, sums)
    return sums


@kernel
def _is_within(first: Array, second: Array, paired: bool, largest: float) -> bool:
    within = True
    for i in range(first.size):  # no early exit, which could not be vectorised
        within &= abs(first[i] + second[i] if paired else first[i]) <= largest
    return within


@kernel
def _squares(
    first: Array, second: Array, paired: bool, count: float, block: int, sums: Array
) -> None:
    # Separate running sums can be vectorised without letting the compiler choose the order.
    partials = np.empty(_ACCUMULATORS)
    for index in range(sums.size):
        start, stop = index * block, min((index + 1) * block, first.size)
        used = min(_ACCUMULATORS, stop - start)
        partials[:used] = 0.0
        for offset in range(start, stop, _ACCUMULATORS):
            for k in range(np.uint64(min(_ACCUMULATORS, stop - offset))):
                i = np.uint64(offset) + np.uint64(k)
                delta = np.float64((first[i] + second[i] if paired else first[i]) / count)
                partials[k] += delta * delta
        sums[index] = partials[:used].sum()
