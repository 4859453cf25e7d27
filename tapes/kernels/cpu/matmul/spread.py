"""Spreading the parts of a product over threads. This module imports Numba, so import it late."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tapes.devices.jit import kernel
from tapes.devices.parallel import parallel_for


@intrinsic
def _call(_: Any, address: Any, arguments: Any) -> Any:
    """Call the function at `address`, which returns nothing, with a tuple of numbers."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> None:
        values = [builder.extract_value(operands[1], n) for n in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in values])
        builder.call(builder.inttoptr(operands[0], kind.as_pointer()), values)

    return types.void(address, arguments), generate


@kernel(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _take_share(
    first: int, last: int, function: int, given: Any, scratch: Any, parts: Any, threads: int
) -> None:
    (left, right, addend, out, floor), (rows, columns, count) = given, parts
    own = scratch[0] + first * scratch[1]
    start, stop = count * first // threads, count * last // threads
    _call(function, (left, right, addend, out, floor, own, rows, columns, start, stop))


@kernel(signature=f"void({'int64, ' * 5}float32{', int64' * 6})")
def spread(
    multiply_parts: int,
    left: int,
    right: int,
    addend: int,
    out: int,
    floor: float,
    scratch: int,
    scratch_bytes: int,
    rows: int,
    columns: int,
    count: int,
    threads: int,
) -> None:
    """Call `stacks.multiply_parts` on `count` parts, each thread with its own scratch space."""
    given, parts = (left, right, addend, out, floor), (rows, columns, count)
    arguments = multiply_parts, given, (scratch, scratch_bytes), parts, threads
    parallel_for(_take_share, threads, 1, arguments)
