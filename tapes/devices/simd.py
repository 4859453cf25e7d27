"""SIMD vectors for Numba kernels. This module imports Numba, so import it late.

Numba vectorises only innermost loops, and so cannot keep a tile of sums in registers. A `Vector`
holds 16 float32s, for whose operations LLVM picks the processor's own instructions.
Addresses are plain integers: nothing here checks a bound or needs an alignment.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 16

_FLOAT, _WORD = ir.FloatType(), ir.IntType(32)
_VECTOR = ir.VectorType(_FLOAT, WIDTH)
_ZIPS = [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]


class _VectorType(types.Type):  # type: ignore[misc]
    pass


Vector = _VectorType("Vector")
Address = Count = types.int64
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *operands)`, which writes LLVM's code, callable from a kernel."""

    def declare(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, operands: Any) -> Any:
            return emit(builder, *operands)

        # Numba counts the parameters of the function that gives the types.
        by_count = (
            lambda _, a: (signature, generate),
            lambda _, a, b: (signature, generate),
            lambda _, a, b, c: (signature, generate),
            lambda _, a, b, c, d: (signature, generate),
        )
        return intrinsic(by_count[len(signature.args) - 1])

    return declare


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _shuffle(builder: Any, left: Any, right: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(_WORD, len(order))(order))


def _splat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, _WORD(0))
    return _shuffle(builder, first, first, [0] * WIDTH)


def _prefix_mask(builder: Any, count: Any) -> Any:
    numbers = ir.VectorType(_WORD, WIDTH)(list(range(WIDTH)))
    return builder.icmp_signed("<", numbers, _splat(builder, builder.trunc(count, _WORD)))


@instruction(Vector(types.float32))
def splat(builder: Any, value: Any) -> Any:
    return _splat(builder, value)


@instruction(Vector(Address))
def load(builder: Any, address: Any) -> Any:
    return _load(builder, address, _VECTOR)


@instruction(Vector(Address))
def load_splat(builder: Any, address: Any) -> Any:
    return _splat(builder, _load(builder, address, _FLOAT))


@instruction(Vector(Address, Count))
def load_first(builder: Any, address: Any, count: Any) -> Any:
    """Load `count` elements. The others are zero, and their memory is not touched."""
    pointer = builder.inttoptr(address, _VECTOR.as_pointer())
    operands = pointer, _WORD(1), _prefix_mask(builder, count), _VECTOR(None)
    return _call(builder, f"llvm.masked.load.v{WIDTH}f32.p0", _VECTOR, *operands)


@instruction(types.void(Address, Vector))
def store(builder: Any, address: Any, value: Any) -> None:
    _store(builder, address, value)


@instruction(types.void(Address, Vector, Count))
def store_first(builder: Any, address: Any, value: Any, count: Any) -> None:
    pointer = builder.inttoptr(address, _VECTOR.as_pointer())
    operands = value, pointer, _WORD(1), _prefix_mask(builder, count)
    _call(builder, f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), *operands)


@instruction(types.void(Address, Address))
def copy_one(builder: Any, source: Any, target: Any) -> None:
    _store(builder, target, _load(builder, source, _FLOAT))


@instruction(types.void(Address, Count, Address, Count))
def transpose_eight(
    builder: Any, source: Any, stride: Any, target: Any, target_stride: Any
) -> None:
    """Copy a square of 8 by 8, transposed. Each address comes with its stride between rows."""

    def row(address: Any, stride: Any, number: int, offset: int = 0) -> Any:
        start = builder.add(address, builder.mul(stride, stride.type(number)))
        return builder.add(start, stride.type(offset))

    # Half rows are paired as they are loaded, so that no later shuffle crosses the halves.
    for half in 0, 1:
        halves = [
            _load(builder, row(source, stride, n, 16 * half), ir.VectorType(_FLOAT, 4))
            for n in range(8)
        ]
        rows = [_shuffle(builder, halves[n], halves[n + 4], list(range(8))) for n in range(4)]
        for _ in range(2):
            rows = [_shuffle(builder, rows[n], rows[n + 2], way) for n in (0, 1) for way in _ZIPS]
        for number, each in enumerate(rows):
            _store(builder, row(target, target_stride, 4 * half + number), each)


@instruction(types.void(Address))
def prefetch(builder: Any, address: Any) -> None:
    """Prefetch a cache line. An invalid address is harmless."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _WORD(0), _WORD(3), _WORD(1))


@instruction(Vector(Vector, Vector, Vector))
def fma(builder: Any, left: Any, right: Any, total: Any) -> Any:
    return _call(builder, f"llvm.fmuladd.v{WIDTH}f32", _VECTOR, left, right, total)


@instruction(Vector(Vector, Vector))
def vmax(builder: Any, value: Any, floor: Any) -> Any:
    """The maximum, or `value` where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", value, floor), floor, value)


_arithmetic = instruction(Vector(Vector, Vector))
vadd = _arithmetic(lambda builder, left, right: builder.fadd(left, right))
vsub = _arithmetic(lambda builder, left, right: builder.fsub(left, right))
vmul = _arithmetic(lambda builder, left, right: builder.fmul(left, right))
vdiv = _arithmetic(lambda builder, left, right: builder.fdiv(left, right))
