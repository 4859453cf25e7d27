"""The product at the heart of every convolution. This module imports Numba, so import it late.

Its left operand is never built: element `(i, k)` is read at `address + rows[i] + depths[k]`, from
two tables of offsets. So one loop serves the windows of any stride and dilation, and their
transpose too (Dukhan, "The Indirect Convolution Algorithm", 2019). Each sum runs in order of depth,
so the shape of a tile, which follows the processor, changes no bit.
"""

import itertools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tapes.devices.jit import kernel
from tapes.devices.simd import WIDTH
from tapes.kernels.cpu.channels import (
    FLOAT,
    FLOATS,
    LINE,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
)

Left = tuple[int, int, int]
"""An address, and the addresses of the tables of its rows' and its depths' offsets."""
Right = tuple[int, int]
"""An address, and the stride between rows, which is not zero. Each row is whole vectors."""
Out = tuple[int, int, int]
"""An address, the table of its rows' offsets, and the address of a bias or else `ACCUMULATE`."""
Shape = tuple[int, int, int]
"""Rows, depth and columns."""

PANEL = 4 * WIDTH  # the most columns at a time
ACCUMULATE = 0  # in place of a bias: add to what `out` holds

_TALL, _SHORT = 6, 4  # rows in a tile
_WORD = ir.IntType(64)
_TRIPLE = types.UniTuple(types.int64, 3)
_SIGNATURE = types.void(_TRIPLE, types.UniTuple(types.int64, 2), _TRIPLE, _TRIPLE)


class _Emitter:
    """Writes the LLVM code for a panel, with a loop for each shape of tile."""

    def __init__(self, builder: Any, operands: Any, is_lanewise: bool) -> None:
        self.builder, self.is_lanewise = builder, is_lanewise
        self.left, self.right, self.out, self.shape = (
            cgutils.unpack_tuple(builder, each) for each in operands
        )

    def panel(self, most_vectors: int) -> None:
        builder, (rows, _, columns) = self.builder, self.shape
        next_row = cgutils.alloca_once_value(builder, _WORD(0))
        again, done = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(again)
        builder.position_at_end(again)
        row = builder.load(next_row)
        rest = builder.sub(rows, row)
        # Two short tiles waste less than a tall and a short one on the last 7 or 8 rows.
        is_short = builder.or_(
            builder.icmp_signed("<=", rest, _WORD(_SHORT)),
            builder.icmp_unsigned("<", builder.sub(rest, _WORD(_TALL + 1)), _WORD(2)),
        )
        height = builder.select(is_short, _WORD(_SHORT), _WORD(_TALL))
        widest = _WORD(most_vectors * WIDTH)
        with cgutils.for_range_slice(builder, _WORD(0), columns, widest) as (column, _):
            count = self._least(builder.sub(columns, column), widest)
            vectors = builder.udiv(builder.add(count, _WORD(WIDTH - 1)), _WORD(WIDTH))
            after = builder.append_basic_block()
            cases = builder.switch(builder.add(builder.mul(vectors, _WORD(8)), height), after)
            for tall, wide in itertools.product((_TALL, _SHORT), range(1, most_vectors + 1)):
                builder.position_at_end(builder.append_basic_block())
                cases.add_case(_WORD(wide * 8 + tall), builder.block)
                self._tile(row, builder.mul(column, _WORD(FLOAT)), count, tall, wide)
                builder.branch(after)
            builder.position_at_end(after)
        builder.store(builder.add(row, height), next_row)
        builder.cbranch(builder.icmp_signed("<", height, rest), again, done)
        builder.position_at_end(done)

    def _tile(self, row: Any, across: Any, count: Any, tall: int, wide: int) -> None:
        """Rows beyond the last repeat it, so all addends are read before any result is written."""
        builder, (out, out_rows, bias) = self.builder, self.out
        last = builder.sub(self.shape[0], _WORD(1))
        rows = [self._least(builder.add(row, _WORD(i)), last) for i in range(tall)]
        sums = self._sums(rows, across, wide)
        counts = [*[None] * (wide - 1), builder.sub(count, _WORD((wide - 1) * WIDTH))]
        accumulates, results = builder.icmp_signed("==", bias, _WORD(ACCUMULATE)), []
        for each, row_sums in zip(rows, sums, strict=True):
            target = builder.add(out, self._entry(out_rows, each))
            source = builder.select(accumulates, target, bias)
            for j, total in enumerate(row_sums):
                at = builder.add(across, _WORD(j * LINE))
                addend = emit_load(builder, builder.add(source, at), FLOATS, counts[j])
                results.append((builder.add(target, at), builder.fadd(total, addend), counts[j]))
        for result in results:
            emit_store(builder, *result)

    def _sums(self, rows: list[Any], across: Any, wide: int) -> list[list[Any]]:
        builder, (left, left_rows, depths), (right, stride) = self.builder, self.left, self.right
        left = builder.add(left, across) if self.is_lanewise else left
        starts = [self._pointer(builder.add(left, self._entry(left_rows, each))) for each in rows]
        sums = [
            [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(wide)] for _ in rows
        ]
        right = builder.add(right, across)
        end = builder.add(right, builder.mul(self.shape[1], stride))
        step, line = (cgutils.alloca_once_value(builder, each) for each in (depths, right))
        test, body, done = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        # A counted loop would be unrolled, and its addresses would then not fit the registers.
        builder.position_at_end(test)
        builder.cbranch(builder.icmp_signed("!=", builder.load(line), end), body, done)
        builder.position_at_end(body)
        offset = emit_load(builder, builder.load(step), _WORD)
        factors = self._vectors(builder.load(line), wide)
        for start, row_sums in zip(starts, sums, strict=True):
            address = builder.ptrtoint(builder.gep(start, [offset]), _WORD)
            if self.is_lanewise:
                terms = self._vectors(address, wide)
            else:
                terms = [emit_splat(builder, emit_load(builder, address, FLOATS.element))] * wide
            for term, factor, total in zip(terms, factors, row_sums, strict=True):
                builder.store(emit_fma(builder, term, factor, builder.load(total)), total)
        builder.store(builder.add(builder.load(step), _WORD(8)), step)
        builder.store(builder.add(builder.load(line), stride), line)
        builder.branch(test)
        builder.position_at_end(done)
        return [[builder.load(total) for total in row_sums] for row_sums in sums]

    def _vectors(self, address: Any, count: int) -> list[Any]:
        places = (self.builder.add(address, _WORD(j * LINE)) for j in range(count))
        return [emit_load(self.builder, place) for place in places]

    def _pointer(self, address: Any) -> Any:
        return self.builder.inttoptr(address, ir.IntType(8).as_pointer())

    def _entry(self, table: Any, index: Any) -> Any:
        return emit_load(
            self.builder, self.builder.add(table, self.builder.shl(index, _WORD(3))), _WORD
        )

    def _least(self, first: Any, second: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", first, second), first, second)


def _panel_product(is_lanewise: bool) -> Any:
    def generate(context: Any, builder: Any, _: Any, operands: Any) -> None:
        has_avx512 = "+avx512f" in context.codegen().magic_tuple()[2]
        _Emitter(builder, operands, is_lanewise).panel(PANEL // WIDTH if has_avx512 else 1)

    return intrinsic(lambda _, left, right, out, shape: (_SIGNATURE, generate))


_product, _lanewise_product = _panel_product(False), _panel_product(True)


@kernel(signature=_SIGNATURE, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def multiply(left: Left, right: Right, out: Out, shape: Shape) -> None:
    """`out[i, j] = sum(left[i, k] * right[k, j]) + bias[j]`, for at least one row."""
    _product(left, right, out, shape)


@kernel(signature=_SIGNATURE, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def multiply_lanewise(left: Left, right: Right, out: Out, shape: Shape) -> None:
    """Like `multiply`, with `left[i, k, j]`: each column has a left operand of its own."""
    _lanewise_product(left, right, out, shape)
