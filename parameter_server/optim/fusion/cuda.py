"""Traced programs as CUDA kernels, and the sum of squares that comes before them."""

import math
from collections.abc import Sequence
from functools import cache

from parameter_server.optim.fusion.tracing import Program, UpdateTrace
from tapes.devices import Array, array_module
from tapes.devices.cuda import THREADS, Kernels

_C_TYPES = {"f": "float", "d": "double"}
_MOST_BLOCKS = 512  # each warp ends on an atomic addition to one number

_SQUARES = """
KERNEL add_squares(Int count, const T* first, const T* second, double* sums, Int index) {
    double sum = 0;
    #pragma unroll 4
    for (Int i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
        const double delta = second ? first[i] + second[i] : first[i];
        sum += delta * delta;
    }
    sum = warp_sum(sum);
    if (LANE == 0) atomicAdd(sums + index, sum);
}
"""


@cache
def update_kernels(program: Program, kind: str) -> Kernels:
    """The program as a function of one element of each array, and a kernel that calls it."""
    scalars = [f"s{i}" for i in range(program.scalar_count)]
    arrays = [f"x{i}" for i in range(len(program.results))]
    references = [*(f"T {s}" for s in scalars), *(f"T& {x}" for x in arrays)]
    body = [f"const T {assignment};" for assignment in program.assignments("c")]
    body += [f"{x} = {result};" for x, result in zip(arrays, program.results, strict=True)]
    parameters = [*(f"double {s}" for s in scalars), *(f"T* __restrict__ {x}" for x in arrays)]
    arguments = [*scalars, *(f"{x}[at]" for x in arrays)]
    return Kernels(f"""
typedef {_C_TYPES[kind]} T;
__device__ void element(T delta, {", ".join(references)}) {{ {" ".join(body)} }}
KERNEL update(
    Int count, const T* first, const T* second, const Int* ids, Int width, {", ".join(parameters)}
) {{
    EACH(i, count) {{
        const Int at = ids ? ids[i / width] * width + i % width : i;
        element(second ? first[i] + second[i] : first[i], {", ".join(arguments)});
    }}
}}
""")


@cache
def squares_kernels(kind: str) -> Kernels:
    return Kernels(f"typedef {_C_TYPES[kind]} T;{_SQUARES}")


def update(
    trace: UpdateTrace, parts: Sequence[Array], arrays: list[Array], ids: Array | None
) -> None:
    """Apply the sum of `parts` to a weight and its state, or to their rows `ids`."""
    data = arrays[0]
    rows = 0 if ids is None else array_module(ids).ascontiguousarray(ids, "int64")
    operands = *_pair(parts), rows, math.prod(data.shape[1:]), *trace.scalars, *arrays
    update_kernels(trace.program, data.dtype.char).for_each("update", parts[0].size, *operands)


def add_squares(parts: Sequence[Array], sums: Array, index: int) -> None:
    """Add the squares of the sum of `parts` to the float64 `sums[index]`."""
    size, kernels = parts[0].size, squares_kernels(parts[0].dtype.char)
    blocks = min(-(-size // THREADS), _MOST_BLOCKS)
    kernels.launch("add_squares", (blocks,), size, *_pair(parts), sums, index)


def _pair(parts: Sequence[Array]) -> list[Array | int]:
    return [*map(array_module(*parts).ascontiguousarray, parts), 0][:2]
