"""The stand-ins for arrays while a function is traced.

A proxy computes on its real value at once, and has the tracer note what was done. It is no
`ndarray`, so nothing can get at the value unnoticed; but `isinstance` takes it for one, so that
code follows the branches that it would follow eagerly. After its trace it is just its value.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import numpy as np

from tapes.compiler.lines import is_ours
from tapes.compiler.trace import MethodCall, Variable
from tapes.compiler.trees import leaves, map_leaves
from tapes.core.dispatch import IN_PLACE, UNWRAPPED, needs_delta, value_of
from tapes.core.untaped import Untaped

_LEAST_ELIDED_BYTES = 256 << 10
_DESCRIPTION = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes"}
_DESCRIBING = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_READING = {"item", "tolist", "tobytes", "tofile", "dump", "dumps"}
# A result of a weight has a tape's members, which need no value.
_OF_TAPES = {"is_trainable", "_needs_delta", "_graph_node", "backward", "close", "device"}


class Listener(Protocol):
    """What a proxy needs of its tracer."""

    def compute(self, function: Any, arguments: Any, options: Any, target: Any = None) -> Any: ...
    def describe(self, variable: Variable) -> None: ...
    def refuse(self, reason: str) -> None: ...
    def abort(self, reason: str) -> None: ...


class Proxy:
    """State: the value, its variable and tracer, and for an `Untaped` value its plain proxy."""

    __slots__ = ("_plain", "_tracer", "_value", "_variable")

    def __init__(self, value: Any, tracer: Listener) -> None:
        self._value, self._variable, self._tracer = value, Variable(value), tracer
        self._plain: Proxy | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # NumPy would find the array interface
            raise AttributeError(name)
        member = getattr(self._value, name)
        if name in _DESCRIPTION:
            self._tracer.describe(self._variable)
        elif name in _READING:
            self._tracer.refuse(f"reads a traced value with .{name}()")
        elif name == "value" and self._plain is not None:
            return self._plain
        elif name not in _OF_TAPES and callable(member):
            return lambda *x, **options: self._tracer.compute(MethodCall(name), (self, *x), options)
        elif name not in _OF_TAPES:
            return self._tracer.compute(getattr, (self, name), {})
        return member

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self._numpy(function, inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in _DESCRIBING or any(map(is_tape, leaves(arguments))):
            return self._numpy(function, arguments, options)
        for proxy in filter(is_proxy, leaves(arguments)):
            proxy._tracer.describe(proxy._variable)
        return function(*real(arguments), **options)

    def _numpy(self, function: Any, arguments: Any, options: Any) -> Any:
        if any(map(is_tape, leaves((arguments, options)))):
            return NotImplemented  # the tape's turn, which comes back here with values
        return self._tracer.compute(function, arguments, options)

    def __getitem__(self, key: Any) -> Any:
        return self._tracer.compute(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self._tracer.compute(operator.setitem, (self, key, value), {}, self)

    def __len__(self) -> int:
        if self._variable.shape is None:
            self._tracer.refuse("reads the length of a traced value")
        self._tracer.describe(self._variable)
        return len(self._value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        self._tracer.refuse(
            "turns a traced value into a plain array, as np.asarray, SciPy and an index into a "
            "constant array do"
        )
        return np.asarray(self._value, dtype, copy=copy)

    def __copy__(self) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._tracer.refuse("pickles or copies a traced value")
        return self._value.__reduce_ex__(protocol)


class FunctionProxy(Proxy):
    """A function that a rule returned, to make a delta only if it is needed."""

    __slots__ = ()

    def __call__(self) -> Any:
        return self._tracer.compute(operator.call, (self,), {})


def is_proxy(leaf: Any) -> bool:
    return issubclass(type(leaf), Proxy)


def is_tape(leaf: Any) -> bool:
    """Whether it is a tape or a weight, and not an array that imitates one."""
    return isinstance(leaf, UNWRAPPED) and not isinstance(leaf, np.ndarray)


def real(tree: Any) -> Any:
    """The tree with each proxy's value in its place."""
    if not any(map(is_proxy, leaves(tree))):
        return tree
    return map_leaves(lambda leaf: leaf._value if is_proxy(leaf) else leaf, tree)


def _operator(function: Callable[..., Any], *, is_reflected: bool = False) -> Any:
    def method(self: Proxy, *others: Any) -> Any:
        if any(is_tape(x) or getattr(type(x), "__array_ufunc__", 0) is None for x in others):
            return NotImplemented
        operands = (*others, self) if is_reflected else (self, *others)
        result = self._tracer.compute(function, operands, {})
        if not is_ours(sys._getframe(1).f_code.co_filename):
            _require_same_layout(self._tracer, real(operands), real(result))
        return result

    return method


def _require_same_layout(tracer: Listener, operands: Any, result: Any) -> None:
    """NumPy writes an operator's result over a large temporary, whose layout it then has.

    It cannot do so to a proxy's value, and another layout would change the order of later sums.
    """
    for x in operands:
        is_like = type(x) is type(result) is np.ndarray and x.nbytes >= _LEAST_ELIDED_BYTES
        is_like = is_like and x.base is None and (x.shape, x.dtype) == (result.shape, result.dtype)
        if is_like and x.strides != result.strides:
            tracer.abort(
                "combines large arrays in different memory layouts; .copy() the transposed"
            )


def _in_place(function: Callable[..., Any]) -> Any:
    def method(self: Proxy, other: Any) -> Any:
        is_array, has_gradient = isinstance(self, np.ndarray), needs_delta(other)
        if not is_array or getattr(type(other), "__array_ufunc__", 0) is None:
            return NotImplemented
        if has_gradient and isinstance(self, Untaped):
            return NotImplemented  # it makes a new value, as a tape does
        if has_gradient:
            raise TypeError(IN_PLACE)
        other = value_of(other) if is_tape(other) else other
        return self._tracer.compute(function, (self, other), {}, self)

    return method


def _reading(function: Callable[..., Any], how: str) -> Any:
    def method(self: Proxy, *arguments: Any) -> Any:
        self._tracer.refuse(how)
        return function(self._value, *real(arguments))

    return method


_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
for _name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"):
    _function = getattr(operator, f"__{_name}__")
    setattr(Proxy, f"__{_name}__", _operator(_function))
    setattr(Proxy, f"__r{_name}__", _operator(_function, is_reflected=True))
    setattr(Proxy, f"__i{_name}__", _in_place(getattr(operator, f"__i{_name}__")))
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert"]:
    setattr(Proxy, f"__{_name}__", _operator(getattr(operator, _name)))
for _functions, _how in (
    ([bool], "branches on a traced value"),
    ([operator.contains], "searches a traced value"),
    ([operator.index], "uses a traced value as a size, or as an index into a constant"),
    ([int, float, complex, round, hash], "turns a traced value into a number"),
    ([repr, str, format], "prints a traced value, or makes text of it"),
):
    for _function in cast(list[Any], _functions):
        setattr(Proxy, f"__{_function.__name__}__", _reading(_function, _how))
