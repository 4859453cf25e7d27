"""What these kernels need beyond `tapes.devices.emitter`: loops over channels, and arithmetic."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir

from tapes.devices.emitter import (
    Float,
    Function,
    Int,
    Integer,
    Mutable,
    Vector,
    as_pointer,
    call_intrinsic,
    current_builder,
    loop,
    prefix_mask,
    when,
)

LANES, FLOAT, WORD = 16, 4, 8
LINE = LANES * FLOAT  # a vector, and a cache line

Count = Int | None
"""The lanes of a vector that are in use, or None for all."""

_FLOATS, _DOUBLES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.DoubleType(), LANES)
_ALIGNMENT = ir.IntType(32)(1)


def subroutine(body: Callable[..., None]) -> Callable[..., None]:
    """A function whose code is emitted once, and not at each call. See `Function.define`."""

    @functools.wraps(body)
    def call(*arguments: Any, **constants: Any) -> None:
        module, name = current_builder.get().module, body.__name__
        known = module.globals.get(name)
        (Function(known) if known else Function.define(module, name, body, **constants))(*arguments)

    return call


def entry(table: Int, index: Integer) -> Int:
    """Of a table of int64s."""
    return Int.load(table + index * WORD)


def vectors(floats: Int) -> Iterator[tuple[Int, Count]]:
    """Loop over a run of floats: each vector's offset in bytes, and its count.

    The loop's body is emitted twice, so that whole vectors need no mask.
    """
    whole = floats // LANES * LINE
    for offset in loop(0, whole, LINE):
        yield offset, None
    with when(floats % LANES > 0):
        yield whole, floats % LANES


def load(address: Int, count: Count = None) -> Vector:
    return Vector.load(address, LANES, count)


def store_before(end: Int, value: Vector, address: Int, count: Count) -> None:
    """Write `count` lanes, and any others before `end`: those are yet to be written.

    Without AVX-512, a masked store is many times slower.
    """
    if count is None:
        value.store(address)
        return
    with when(address + LINE <= end):
        value.store(address)
    with when(address + LINE > end):
        value.store(address, count)


def store_exactly(value: Vector, address: Int, count: Count, size: int = FLOAT) -> None:
    """Write `count` lanes of `size` bytes in halves, quarters and so on, which need no mask."""
    if count is None:
        value.store(address)
        return
    rest, at = Mutable(value), Mutable(address)
    for lanes in 8, 4, 2, 1:
        with when(count & lanes > 0):
            rest.value.shuffle(range(lanes)).store(at.value)
            rest.value = rest.value.shuffle([lanes + n % lanes for n in range(LANES)])
            at.value += lanes * size


def blocks(floats: Int, wide: int) -> Iterator[tuple[Int, range, Count]]:
    """Like `vectors`, but `wide` at a time while they last, to share the cost of an inner loop.

    Yields a block's offset, those of its vectors within it, and their count.
    """
    whole = floats // (wide * LANES) * (wide * LINE)
    for offset in loop(0, whole, wide * LINE):
        yield offset, range(0, wide * LINE, LINE), None
    for offset, count in vectors(floats % (wide * LANES)):
        yield whole + offset, range(1), count


def constant(value: float) -> Vector:
    return Float.of(value).splat(LANES)


def as_vector(number: Int) -> Vector:
    return Float(current_builder.get().sitofp(number.llvm, ir.FloatType())).splat(LANES)


def _arithmetic(name: str) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: Vector(getattr(current_builder.get(), name)(a.llvm, b.llvm))


minus, times, divided = map(_arithmetic, ("fsub", "fmul", "fdiv"))


def equal(a: Vector, b: Vector) -> Int:
    """A condition for each lane, for `select`."""
    return Int(current_builder.get().fcmp_ordered("==", a.llvm, b.llvm))


def greater(a: Vector, b: Vector) -> Int:
    return Int(current_builder.get().fcmp_ordered(">", a.llvm, b.llvm))


def exceeds(value: Vector, best: Vector) -> Int:
    """Also where either is NaN."""
    return Int(current_builder.get().fcmp_unordered(">", value.llvm, best.llvm))


def widened(values: Vector) -> Vector:
    """As float64s."""
    return Vector(current_builder.get().fpext(values.llvm, _DOUBLES))


def narrowed(values: Vector) -> Vector:
    """As float32s."""
    return Vector(current_builder.get().fptrunc(values.llvm, _FLOATS))


def square_root(values: Vector) -> Vector:
    """Of float64s."""
    return Vector(call_intrinsic(f"llvm.sqrt.v{LANES}f64", _DOUBLES, values.llvm))


def _load_as(kind: Any, name: str, address: Int, count: Count) -> Any:
    if count is None:
        return current_builder.get().load(as_pointer(address, kind), align=1)
    operands = as_pointer(address, kind), _ALIGNMENT, prefix_mask(LANES, count), kind(None)
    return call_intrinsic(f"llvm.masked.load.v{LANES}{name}.p0", kind, *operands)


def load_wide(address: Int, count: Count = None) -> Vector:
    return Vector(_load_as(_DOUBLES, "f64", address, count))


def splat_wide(address: Int) -> Vector:
    """One float64 in every lane."""
    return load_wide(address, Int.of(1)).shuffle([0] * LANES)


def load_indices(address: Int, size: int, end: Int) -> Vector:
    """Unsigned integers of `size` bytes, as floats. Nothing from `end` on is read."""
    kind, name = ir.VectorType(ir.IntType(8 * size), LANES), f"i{8 * size}"
    indices, is_whole = Mutable(Vector(kind(None))), address + LANES * size <= end
    with when(is_whole):
        indices.value = Vector(_load_as(kind, name, address, None))
    with when(~is_whole):
        indices.value = Vector(_load_as(kind, name, address, (end - address) // size))
    return Vector(current_builder.get().uitofp(indices.value.llvm, _FLOATS))


def store_indices(values: Vector, address: Int, count: Count, size: int) -> None:
    builder, kind = current_builder.get(), ir.VectorType(ir.IntType(8 * size), LANES)
    words = builder.fptosi(values.llvm, ir.VectorType(ir.IntType(32), LANES))  # all that AVX2 has
    resize = builder.zext if size > 4 else builder.trunc
    store_exactly(Vector(resize(words, kind)), address, count, size)
