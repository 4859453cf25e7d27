"""The operators and methods that tapes and weights share with arrays."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from tapes.core.dispatch import IN_PLACE, METHODS, Operand, apply, call, needs_delta
from tapes.core.porting import INSTEAD, advice
from tapes.core.scope import active
from tapes.core.tape import closing_intermediates


def _operator(ufunc: Any) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        return apply(ufunc, self, other)

    return method


def _reflected(ufunc: Any) -> Callable[[Any, Any], Any]:
    return lambda self, other: apply(ufunc, other, self)


def _method(function: Any) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        if options:
            return call(function, (self, *arguments), options)
        return apply(function, self, *arguments)

    return method


def _integers(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """Ints or integer tapes, given one by one or as one sequence."""
    if len(arguments) == 1 and (type(arguments[0]) in (tuple, list) or np.ndim(arguments[0])):
        arguments = arguments[0]
    return tuple(map(operator.index, arguments))


def _reduction(function: Any) -> Callable[..., Any]:
    def method(self: Any, *dimensions: Any, **options: Any) -> Any:
        if not dimensions or dimensions[0] is None:
            return call(function, (self,), options)
        if len(dimensions) > 1 and isinstance(dimensions[-1], bool):
            raise TypeError(f"{function.__name__} takes axes: write keepdims={dimensions[-1]}.")
        return call(function, (self, _integers(dimensions)), options)

    return method


class ArrayMethods(Operand):
    """Array behaviour in terms of `value`. `t += x` makes a new tape, as it does for a float."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        value = self.value
        shape: tuple[int, ...] = value.shape if type(value) is np.ndarray else np.shape(value)
        return shape

    @property
    def dtype(self) -> np.dtype[Any]:
        value = self.value
        return np.dtype(value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return apply(np.transpose, self)

    @property
    def mT(self) -> Any:
        return apply(np.swapaxes, self, -1, -2)

    @property
    def real(self) -> Any:
        return apply(np.real, self)

    @property
    def imag(self) -> Any:
        return apply(np.imag, self)

    __add__, __radd__ = _operator(np.add), _reflected(np.add)
    __sub__, __rsub__ = _operator(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _operator(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _operator(np.remainder), _reflected(np.remainder)
    __pow__, __rpow__ = _operator(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _operator(np.matmul), _reflected(np.matmul)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __neg__, __pos__, __abs__ = _method(np.negative), _method(np.positive), _method(np.absolute)
    __hash__ = object.__hash__

    sum, mean, prod = _reduction(np.sum), _reduction(np.mean), _reduction(np.prod)
    max, min = _reduction(np.max), _reduction(np.min)
    var, std, cumsum = _method(np.var), _method(np.std), _method(np.cumsum)
    cumprod, conj, conjugate = _method(np.cumprod), _method(np.conj), _method(np.conj)
    argmax, argmin, argsort = _method(np.argmax), _method(np.argmin), _method(np.argsort)
    all, any, round = _method(np.all), _method(np.any), _method(np.round)
    dot, clip, copy = _method(np.dot), _method(np.clip), _method(np.copy)
    ravel, flatten, squeeze = _method(np.ravel), _method(np.ravel), _method(np.squeeze)
    swapaxes, repeat, take = _method(np.swapaxes), _method(np.repeat), _method(np.take)
    diagonal, trace, astype = _method(np.diagonal), _method(np.trace), _method(np.astype)

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return apply(np.reshape, self, _integers(shape), order)

    def permute(self, *axes: Any) -> Any:
        """Reorder the axes; without arguments, reverse them."""
        return apply(np.transpose, self, _integers(axes) if axes and axes[0] is not None else None)

    transpose = permute

    def max_pool(self, *dimensions: Any) -> Any:
        """The maximum over these axes. Tied maxima share one delta."""
        return self.max(*dimensions)

    def im2col(self, kernel: Any, stride: Any = 1, padding: Any = 0) -> Any:
        """The sliding windows of `(N, C, H, W)`, as `(N, C, kH, kW, outH, outW)`."""
        return closing_intermediates(METHODS["im2col"], self, kernel, stride, padding)

    def convn(
        self, weight: Any, bias: Any = None, kernel: Any = None, stride: Any = 1, padding: Any = 0
    ) -> Any:
        """Cross-correlate `(N, C, H, W)` with a weight `(F, C, kH, kW)`, and add a bias `(F,)`."""
        return closing_intermediates(METHODS["convn"], self, weight, bias, kernel, stride, padding)

    def to_seq(self) -> list[list[Any]]:
        """A matrix as rows of scalar tapes."""
        if self.ndim != 2:
            raise ValueError(f"to_seq needs a matrix, not shape {self.shape}: reshape it first.")
        return [[self[row, column] for column in range(self.shape[1])] for row in range(len(self))]

    def __getitem__(self, key: Any) -> Any:
        return apply(operator.getitem, self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(IN_PLACE)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d tape has no length and cannot be iterated over.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.value)

    def __float__(self) -> float:
        # `math.exp(t)` and `array[i] = t` come this way too.
        if active.get() is not None and needs_delta(self):
            raise TypeError(
                "Turning a trainable tape into a float would drop its gradient. Compute with "
                "NumPy's functions and np.stack, or read the number with t.item()."
            )
        return float(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"An integer is needed here, not a tape of {self.dtype}.")
        return int(self.value)

    def item(self) -> Any:
        return self.value.item()

    def tolist(self) -> Any:
        return self.value.tolist()

    def __format__(self, specification: str) -> str:
        return format(self.value, specification) if specification else repr(self)


class _Absent:
    """A tensor's member that tapes lack. A `__getattr__` would slow every other attribute down."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: object = None) -> NoReturn:
        name = self._name
        raise AttributeError(f"There is no attribute {name!r}.{advice(name, INSTEAD[name])}")


for _name in INSTEAD.keys() - dir(ArrayMethods):
    setattr(ArrayMethods, _name, _Absent(_name))
