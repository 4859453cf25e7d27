"""Spreading an emitted kernel over threads. This module imports Numba, so import it late."""

from typing import Any

from llvmlite import ir
from numba import types

from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import instruction


@instruction(types.void(*[types.int64] * 4))
def _call(builder: Any, function: Any, *operands: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [each.type for each in operands])
    builder.call(builder.inttoptr(function, kind.as_pointer()), operands)


@inlined
def _take_shares(first: int, last: int, function: int, job: int) -> None:
    _call(function, job, first, last)


@kernel(signature="void(int64, int64, int64)")
def spread(function: int, job: int, shares: int) -> None:
    """Call the compiled `function(job, first, last)` on ranges that tile `range(shares)`."""
    parallel_for(_take_shares, shares, 1, (function, job))
