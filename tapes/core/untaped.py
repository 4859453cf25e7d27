"""Real arrays with a tape's methods, for results computed from weights without gradients.

Code that was written for tapes must also run in validation and prediction, and so must code that
was written for arrays, which hands them to SciPy or writes into them. These serve both.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from tapes.core.dispatch import CONSTANT_OPS, OPS, apply, needs_delta
from tapes.core.methods import ArrayMethods
from tapes.core.porting import explain
from tapes.core.scipy_names import key_of
from tapes.core.semigroups import Mean
from tapes.core.tape import Tape
from tapes.devices import from_tensor
from tapes.devices.recording import recorded

T = TypeVar("T")

_PRODUCTS = {np.dot, np.inner, np.vdot, np.tensordot, np.einsum, np.linalg.matmul}

wraps_untaped = ContextVar("imitating", default=False)
"""Whether ops on weights return `Untaped` arrays when no gradient is recorded."""


def call_with_untaped(function: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    """Call `function` with `wraps_untaped` set. The outermost call returns plain arrays."""
    was_set, token = wraps_untaped.get(), wraps_untaped.set(True)
    try:
        result: Any = function(*arguments, **options)
    except Exception as error:
        explain(error)
        raise
    finally:
        wraps_untaped.reset(token)
    if not was_set:
        result = result.view(np.ndarray) if type(result) is Untaped else _map(plain, result)
    return result  # type: ignore[no-any-return]


def untaped(value: Any) -> Any:
    """A host array or scalar of floats with a tape's methods, where tapes are imitated."""
    return imitate_tape(value) if wraps_untaped.get() else value


@recorded
def imitate_tape(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray:
        return value.view(Untaped) if value.dtype.kind in "fc" else value
    return _SCALARS[kind](value) if kind in _SCALARS else value


def plain(value: Any) -> Any:
    """The opposite of `untaped`."""
    return value.value if isinstance(value, _TapeMethods) else value


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` inside lists, tuples, dicts and Means, keeping those that do not change."""
    kind = type(tree)
    if kind is Mean:
        return tree if (total := function(tree.total)) is tree.total else Mean(total, tree.count)
    if kind not in (list, tuple, dict) and not (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return function(tree)
    old = tree.values() if kind is dict else tree
    new = [_map(function, branch) for branch in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return tree
    return dict(zip(tree, new, strict=True)) if kind is dict else getattr(kind, "_make", kind)(new)


def _call(function: Any, arguments: Any, options: Any, like: Any) -> Any:
    """Call `function` on plain values. The result is untaped if `like` gives tapes on tapes."""
    arguments, options = _map(plain, arguments), _map(plain, options)
    if function in _PRODUCTS and _suit_our_product(function, arguments, options):
        return untaped(apply(function, *arguments, **options))
    result, like = function(*arguments, **options), key_of(like)
    return _map(untaped, result) if like in OPS and like not in CONSTANT_OPS else result


def _suit_our_product(function: Any, arguments: Any, options: Any) -> bool:
    """If so, a product goes to our op, whose bits do not follow the processor as BLAS's do."""
    if function is np.einsum:
        arrays, is_usual = arguments[1:], isinstance(arguments[0], str)
    else:
        arrays, is_usual = arguments[:2], len(arguments) == 2 or function is np.tensordot
    is_usual = is_usual and len(arrays) > 1 and options.keys() <= {"axes", "optimize"}
    return is_usual and all(
        type(x) is np.ndarray and x.dtype == np.float32 and x.ndim for x in arrays
    )


def _ufunc(self: Any, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    given = [x.value if isinstance(x, _TapeMethods) else from_tensor(x) for x in inputs]
    if method == "__call__" and not options and ufunc in OPS:  # the usual case, kept quick
        if ufunc is np.matmul and _suit_our_product(ufunc, given, options):
            return untaped(apply(ufunc, *given))
        return ufunc(*given) if ufunc in CONSTANT_OPS else untaped(ufunc(*given))
    result = _call(getattr(ufunc, method), given, options, ufunc)
    return out[0] if len(out := options.get("out", ())) == 1 else result


def _method(name: str, like: Any) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return _call(getattr(self.value, name), tuple(map(from_tensor, arguments)), options, like)

    return method


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        if len(arguments) > 1 and all(isinstance(x, int | np.integer | Tape) for x in arguments):
            arguments = (arguments,)  # a tape's `sum(0, 1)`, and not an array's `sum(0, dtype)`
        elif arguments and isinstance(arguments[0], list):
            arguments = tuple(arguments[0]), *arguments[1:]
        return _call(getattr(self.value, name), arguments, options, getattr(np, name))

    return method


def _in_place(ufunc: Any) -> Callable[[Any, Any], Any]:
    """Write in place as an array does. Where that would fail, make a new value as a tape does."""

    def method(self: Any, other: Any) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        if needs_delta(other) or not self.flags.writeable:
            return apply(ufunc, self, other)
        if ufunc is np.matmul:
            fits = np.shape(other) == self.shape[-1:] * 2
        else:
            fits = np.broadcast_shapes(self.shape, np.shape(other)) == self.shape
        return ufunc(self, other, out=(self,)) if fits else apply(ufunc, self, other)

    return method


class _TapeMethods:
    """The members of a constant tape that arrays and scalars lack."""

    __slots__ = ()

    value: Any
    is_trainable = False
    backward, duplicate, close = Tape.backward, Tape.duplicate, Tape.close
    __enter__, __exit__ = Tape.__enter__, Tape.__exit__


class Untaped(np.ndarray[Any, Any], _TapeMethods, ArrayMethods):  # type: ignore[misc]
    """An array that would be a tape in training."""

    value = property(np.asarray)
    __array_ufunc__ = _ufunc
    __array_priority__ = 2000  # above a tensor's, so that `array + tensor` is ours to compute

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        given = arguments, options
        if _map(plain, given) is given:  # it lies in another kind of container
            return super().__array_function__(function, types, arguments, options)
        return _call(function, arguments, options, function)

    def dot(self, *arguments: Any, **options: Any) -> Any:
        return _call(np.dot, (self, *map(from_tensor, arguments)), options, np.dot)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value.__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.value)


def _scalar(base: Any) -> type:
    members = {
        "value": property(lambda self: base.__getitem__(self, ...).view(np.ndarray)[()]),
        "__array_ufunc__": _ufunc,
        "__reduce__": lambda self: self.value.__reduce__(),
    }
    for name in "add", "sub", "mul", "truediv", "pow":
        members |= {f"__{side}{name}__": _method(f"__{side}{name}__", np.add) for side in ("", "r")}
    members |= {name: _method(name, np.add) for name in ("__neg__", "__abs__")}
    return type(base.__name__, (base, _TapeMethods), members)


_SCALARS = {base: _scalar(base) for base in (np.float16, np.float32, np.float64)}

for _name in "sum", "mean", "prod", "max", "min":
    setattr(Untaped, _name, _reduction(_name))
for _name in "var", "std", "trace", "astype", "round", "argmax", "argmin", "argsort":
    setattr(Untaped, _name, _method(_name, getattr(np, _name)))
for _name, _operation in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "pow": np.power,
    "mod": np.remainder,
    "matmul": np.matmul,
}.items():
    setattr(Untaped, f"__i{_name}__", _in_place(_operation))
