"""Vector instructions for loops along channels. This module imports Numba, so import it late.

A `count` is the number of channels that are left. Memory beyond them is not touched.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from tapes.devices.simd import WIDTH, Address, Count, Vector, instruction

FLOAT = 4
LINE = WIDTH * FLOAT  # a vector, and a cache line

FLOATS = ir.VectorType(ir.FloatType(), WIDTH)
_DOUBLES = ir.VectorType(ir.DoubleType(), WIDTH)
_WORD = ir.IntType(32)


def emit_call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def emit_splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, _WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORD, WIDTH)(None))


def emit_fma(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, left, right, total)


def emit_load(builder: Any, address: Any, kind: Any = FLOATS, count: Any = None) -> Any:
    pointer = builder.inttoptr(address, kind.as_pointer())
    if count is None:
        return builder.load(pointer, align=1)
    value = cgutils.alloca_once(builder, kind)
    with builder.if_else(_is_whole(builder, count), likely=True) as (whole, part):
        with whole:
            builder.store(builder.load(pointer, align=1), value)
        with part:
            operands = pointer, _WORD(1), _mask(builder, count), kind(None)
            builder.store(emit_call(builder, _masked("load", kind), kind, *operands), value)
    return builder.load(value)


def emit_store(builder: Any, address: Any, value: Any, count: Any = None) -> None:
    pointer = builder.inttoptr(address, value.type.as_pointer())
    if count is None:
        builder.store(value, pointer, align=1)
        return
    with builder.if_else(_is_whole(builder, count), likely=True) as (whole, part):
        with whole:  # without AVX-512, a masked store is many times slower
            builder.store(value, pointer, align=1)
        with part:
            operands = value, pointer, _WORD(1), _mask(builder, count)
            emit_call(builder, _masked("store", value.type), ir.VoidType(), *operands)


def _is_whole(builder: Any, count: Any) -> Any:
    return builder.icmp_signed(">=", count, count.type(WIDTH))


def _mask(builder: Any, count: Any) -> Any:
    numbers = ir.VectorType(_WORD, WIDTH)(list(range(WIDTH)))
    return builder.icmp_signed("<", numbers, emit_splat(builder, builder.trunc(count, _WORD)))


def _masked(access: str, kind: Any) -> str:
    return f"llvm.masked.{access}.v{WIDTH}{kind.element.intrinsic_name}.p0"


@instruction(Vector(Address, Count))
def load_channels(builder: Any, address: Any, count: Any) -> Any:
    """Missing channels are zero."""
    return emit_load(builder, address, FLOATS, count)


@instruction(types.void(Address, Vector, Count))
def store_channels(builder: Any, address: Any, value: Any, count: Any) -> None:
    emit_store(builder, address, value, count)


@instruction(Vector(Address, Count))
def load_bytes(builder: Any, address: Any, count: Any) -> Any:
    """Unsigned bytes, as floats."""
    kind = ir.VectorType(ir.IntType(8), WIDTH)
    return builder.uitofp(emit_load(builder, address, kind, count), FLOATS)


@instruction(types.void(Address, Vector, Count))
def store_bytes(builder: Any, address: Any, value: Any, count: Any) -> None:
    emit_store(builder, address, builder.fptoui(value, ir.VectorType(ir.IntType(8), WIDTH)), count)


@instruction(Vector(Vector, Vector, Vector))
def where_equal(builder: Any, left: Any, right: Any, value: Any) -> Any:
    """`value` where the two are equal, and zero elsewhere."""
    return builder.select(builder.fcmp_ordered("==", left, right), value, FLOATS(None))


@instruction(Vector(Vector, Vector, Vector, Vector))
def where_greater(builder: Any, value: Any, best: Any, then: Any, otherwise: Any) -> Any:
    """`then` where `value > best`. NaN is greater than any number, but not than another NaN."""
    is_number = builder.fcmp_ordered("ord", best, best)
    wins = builder.and_(builder.fcmp_unordered(">", value, best), is_number)
    return builder.select(wins, then, otherwise)


@instruction(types.void(Address, Vector, Vector))
def add_products(builder: Any, address: Any, left: Any, right: Any) -> None:
    """Add to 16 float64s. The products are exact."""
    factors = builder.fpext(left, _DOUBLES), builder.fpext(right, _DOUBLES)
    total = emit_load(builder, address, _DOUBLES)
    total = emit_call(builder, f"llvm.fmuladd.v{WIDTH}f64", _DOUBLES, *factors, total)
    emit_store(builder, address, total)


@instruction(Count(Address, Count))
def entry(builder: Any, table: Any, index: Any) -> Any:
    """An entry of a table of int64s."""
    return builder.load(builder.gep(builder.inttoptr(table, index.type.as_pointer()), [index]))


@instruction(types.void(Address, Count, Count))
def set_entry(builder: Any, table: Any, index: Any, value: Any) -> None:
    builder.store(value, builder.gep(builder.inttoptr(table, index.type.as_pointer()), [index]))


@intrinsic(prefer_literal=True)
def stack_space(_: Any, size: Any) -> Any:
    """The address of a constant number of bytes, aligned, that last until the kernel returns."""

    def generate(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(ir.IntType(8), size.literal_value))
        space.align = LINE
        return builder.ptrtoint(space, ir.IntType(64))

    return Address(size), generate
