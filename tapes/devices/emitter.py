"""Writing LLVM's code in Python's notation, for a kernel that cannot wait for Numba to load.

The Python runs once, and what it does to an `Int` or a `Vector` is recorded as instructions. So
`for i in range(n)` is unrolled and `if` chooses what to emit, while `for i in loop(0, n)` and
`with when(...)` are a loop and a branch of the compiled code. Addresses are plain integers, and
nothing checks a bound or needs an alignment. `tapes.devices.native` compiles the result, and
to be quick about it runs none of LLVM's optimiser: what need not be in a loop should stand before.
"""

from __future__ import annotations

import contextlib
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context, ContextVar
from typing import Any, Generic, Self, TypeVar

from llvmlite import ir

_LONG, _WORD, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
current_builder: ContextVar[Any] = ContextVar("builder")
_variables: ContextVar[list[Mutable[Any]]] = ContextVar("variables")


class Value:
    """A value of the compiled code."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm

    def store(self, address: Int) -> None:
        current_builder.get().store(self.llvm, as_pointer(address, self.llvm.type), align=1)


def _llvm(value: Value | int) -> Any:
    return value.llvm if isinstance(value, Value) else _LONG(value)


def as_pointer(address: Int, kind: Any) -> Any:
    return current_builder.get().inttoptr(address.llvm, kind.as_pointer())


def _load(address: Int, kind: Any) -> Any:
    return current_builder.get().load(as_pointer(address, kind), align=1)


def call_intrinsic(name: str, result: Any, *operands: Any) -> Any:
    module, kind = current_builder.get().module, ir.FunctionType(result, [x.type for x in operands])
    return current_builder.get().call(
        module.globals.get(name) or ir.Function(module, kind, name), operands
    )


def _operator(name: str, *options: str) -> Callable[[Int, Integer], Int]:
    return lambda a, b: Int(getattr(current_builder.get(), name)(*options, _llvm(a), _llvm(b)))


Kind = TypeVar("Kind", bound=Value)


class Int(Value):
    """A 64-bit integer, or the result of a comparison. Only positives and zero are divided."""

    def __add__(self, other: Integer) -> Int:
        return self if isinstance(other, int) and other == 0 else _operator("add")(self, other)

    __radd__, __sub__ = __add__, _operator("sub")
    __mul__, __rmul__ = _operator("mul"), _operator("mul")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __le__ = _operator("icmp_signed", "<"), _operator("icmp_signed", "<=")
    __gt__, __ge__ = _operator("icmp_signed", ">"), _operator("icmp_signed", ">=")
    __eq__ = _operator("icmp_signed", "==")  # type: ignore[assignment]
    __ne__ = _operator("icmp_signed", "!=")  # type: ignore[assignment]

    def __invert__(self) -> Int:
        return Int(current_builder.get().not_(self.llvm))

    def __bool__(self) -> bool:
        raise TypeError("This value is known only when the code runs. Use `when` or `select`.")

    @staticmethod
    def of(value: Integer) -> Int:
        return Int(_llvm(value))

    @staticmethod
    def load(address: Int, bits: int = 64) -> Int:
        return Int(current_builder.get().sext(_load(address, ir.IntType(bits)), _LONG))


Integer = Int | int


class Float(Value):
    """A float32."""

    @staticmethod
    def of(value: float) -> Float:
        return Float(_FLOAT(value))

    @staticmethod
    def load(address: Int) -> Float:
        return Float(_load(address, _FLOAT))

    def splat(self, lanes: int) -> Vector:
        alone = current_builder.get().insert_element(
            ir.VectorType(_FLOAT, 1)(None), self.llvm, _WORD(0)
        )
        return Vector(alone).shuffle([0] * lanes)


class Vector(Value):
    """A SIMD vector of float32s. With a `count`, only so many lanes' memory is touched."""

    @staticmethod
    def zeros(lanes: int) -> Vector:
        return Vector(ir.VectorType(_FLOAT, lanes)(None))

    @staticmethod
    def load(address: Int, lanes: int, count: Int | None = None) -> Vector:
        kind = ir.VectorType(_FLOAT, lanes)
        if count is None:
            return Vector(_load(address, kind))
        operands = as_pointer(address, kind), _WORD(1), prefix_mask(lanes, count), kind(None)
        return Vector(call_intrinsic(f"llvm.masked.load.v{lanes}f32.p0", kind, *operands))

    def store(self, address: Int, count: Int | None = None) -> None:
        if count is None:
            super().store(address)
            return
        pointer, mask = as_pointer(address, self.llvm.type), prefix_mask(len(self), count)
        name = f"llvm.masked.store.v{len(self)}f32.p0"
        call_intrinsic(name, ir.VoidType(), self.llvm, pointer, _WORD(1), mask)

    def __len__(self) -> int:
        return int(self.llvm.type.count)

    def __add__(self, other: Vector) -> Vector:
        return Vector(current_builder.get().fadd(self.llvm, other.llvm))

    def plus_product(self, left: Vector, right: Vector) -> Vector:
        """Rounded once, on a processor with FMA."""
        name = f"llvm.fmuladd.v{len(self)}f32"
        return Vector(call_intrinsic(name, self.llvm.type, left.llvm, right.llvm, self.llvm))

    def at_least(self, floors: Vector) -> Vector:
        """NaN stays NaN, and -0.0 is not below 0.0."""
        is_below = Int(current_builder.get().fcmp_ordered("<", self.llvm, floors.llvm))
        return Vector(select(is_below, floors, self).llvm)

    def shuffle(self, order: Sequence[int], other: Vector | None = None) -> Vector:
        """The lanes that `order` names. Those of `other` are numbered after our own."""
        lanes = ir.VectorType(_WORD, len(order))(list(order))
        return Vector(current_builder.get().shuffle_vector(self.llvm, (other or self).llvm, lanes))


def prefix_mask(lanes: int, count: Int) -> Any:
    builder, kind = current_builder.get(), ir.VectorType(_WORD, lanes)
    first = builder.insert_element(kind(None), builder.trunc(count.llvm, _WORD), _WORD(0))
    counts = builder.shuffle_vector(first, first, kind(None))
    return builder.icmp_signed("<", kind(list(range(lanes))), counts)


def prefetch(address: Int, level: int = 1) -> None:
    """Fetch a line into that level of the cache. An invalid address is harmless."""
    operands = as_pointer(address, ir.IntType(8)), _WORD(0), _WORD(4 - level), _WORD(1)
    call_intrinsic("llvm.prefetch.p0", ir.VoidType(), *operands)


def select(condition: Int, chosen: Any, otherwise: Any) -> Any:
    """One of two values, or of two tuples of them."""
    if isinstance(chosen, tuple):
        values = [select(condition, *pair) for pair in zip(chosen, otherwise, strict=True)]
        return getattr(chosen, "_make", tuple)(values)
    kind = type(chosen) if isinstance(chosen, Value) else Int
    return kind(current_builder.get().select(condition.llvm, _llvm(chosen), _llvm(otherwise)))


def minimum(a: Int, b: Integer) -> Int:
    return Int.of(select(a < b, a, b))


def maximum(a: Int, b: Integer) -> Int:
    return Int.of(select(a > b, a, b))


def divide_up(a: Int, b: Integer) -> Int:
    return (a + b - 1) // b


def round_up(a: Int, b: Integer) -> Int:
    return divide_up(a, b) * b


class Mutable(Generic[Kind]):
    """A `value` that a loop or a branch may change. It ends with the one that it was made in."""

    def __init__(self, value: Kind) -> None:
        self.value = value
        _variables.get().append(self)


def _join(*ways_in: tuple[Any, list[Value]]) -> list[Value]:
    """At the start of a block, give each variable the value that it had where control came from."""
    del _variables.get()[len(ways_in[0][1]) :]
    for number, variable in enumerate(_variables.get()):
        phi = current_builder.get().phi(variable.value.llvm.type)
        for block, values in ways_in:
            phi.add_incoming(values[number].llvm, block)
        variable.value = type(variable.value)(phi)
    return _here()[1]


def _here() -> tuple[Any, list[Value]]:
    return current_builder.get().block, [variable.value for variable in _variables.get()]


def loop(start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Int]:
    """`range`, with a positive step."""
    builder = current_builder.get()
    with when(Int.of(start) < stop):
        counter, body = Mutable(Int.of(start)), builder.append_basic_block()
        before = _here()
        builder.branch(body)
        builder.position_at_end(body)
        phis = _join(before)
        yield counter.value
        counter.value += step
        for phi, value in zip(phis, _here()[1], strict=False):
            phi.llvm.add_incoming(value.llvm, builder.block)
        builder.cbranch((counter.value < stop).llvm, body, end := builder.append_basic_block())
        builder.position_at_end(end)


@contextlib.contextmanager
def when(condition: Int) -> Iterator[None]:
    """`if`."""
    skipped = _here()
    with current_builder.get().if_then(condition.llvm):
        yield
        taken = _here()
    _join(skipped, taken)


class Function(Value):
    """A compiled function with no result. Calling it emits a call."""

    @classmethod
    def define(cls, module: Any, name: str, body: Callable[..., None], **constants: Any) -> Self:
        """Emit `body`, whose other parameters are `Int`s, `Float`s and named tuples of `Int`s."""
        hints = typing.get_type_hints(body)
        kinds = [hints[x] for x in inspect.signature(body).parameters if x not in constants]
        sizes = [len(getattr(kind, "_fields", "1")) for kind in kinds]
        flat = [k for k, size in zip(kinds, sizes, strict=True) for _ in range(size)]
        signature = ir.FunctionType(ir.VoidType(), [_FLOAT if k is Float else _LONG for k in flat])
        function = ir.Function(module, signature, name)
        function.attributes.add("nounwind")
        given = iter(function.args)
        arguments = [
            kind(*(Int(next(given)) for _ in range(size))) if size > 1 else kind(next(given))
            for kind, size in zip(kinds, sizes, strict=True)
        ]
        builder, context = ir.IRBuilder(function.append_basic_block()), Context()
        context.run(current_builder.set, builder)
        context.run(_variables.set, [])
        context.run(body, *arguments, **constants)
        builder.ret_void()
        return cls(function)

    @classmethod
    def pick(cls, functions: Sequence[Function], index: Int) -> Self:
        """One of several functions that take the same parameters."""
        builder, kind = current_builder.get(), ir.ArrayType(functions[0].llvm.type, len(functions))
        table = ir.GlobalVariable(builder.module, kind, builder.module.get_unique_name("table"))
        table.initializer, table.linkage = kind([each.llvm for each in functions]), "internal"
        return cls(builder.load(builder.gep(table, [_LONG(0), index.llvm])))

    def __call__(self, *arguments: Any) -> None:
        flat = [x for each in arguments for x in (each if isinstance(each, tuple) else [each])]
        current_builder.get().call(self.llvm, [_llvm(x) for x in flat])
