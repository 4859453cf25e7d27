"""How NumPy's functions find their ops, and how ops get the values of their operands."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from tapes.core.nodes import Leaf, Node, require_floating
from tapes.core.porting import NUMPYS_NAMES
from tapes.core.scipy_names import key_of, scipy_advice
from tapes.core.scope import Scope, active
from tapes.core.tape import Tape, closing_intermediates
from tapes.devices import Array, array_module, from_tensor, read_only, to_device, to_host
from tapes.devices.recording import refuse

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[Any, Callable[..., Any]] = {}  # by NumPy's function, or by the name of SciPy's
CONSTANT_OPS: set[Any] = set()  # those among them that give plain arrays
METHODS: dict[str, Callable[..., Any]] = {}  # the ops behind methods that NumPy has no function for

IN_PLACE = (
    "A tape or weight cannot be written to, nor be the source of an in-place write: the gradient "
    "would be lost. Make a new value instead: a = a + t, np.where, np.concatenate."
)


def implements(*functions: Any) -> Callable[[Function], Function]:
    """Make the decorated op what these NumPy functions do on tapes."""

    def register(op: Function) -> Function:
        OPS.update(dict.fromkeys(functions, op))
        return op

    return register


class Operand:
    """Something that stands for an array in NumPy's functions: a tape or a weight."""

    __slots__ = ()

    value: Array

    def _needs_delta(self, scope: Scope | None) -> bool:
        return False

    def _graph_node(self, scope: Scope | None) -> Node | None:
        """The node of the innermost level that tracks this operand, in a recording scope."""
        return None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__":
            return call(ufunc, inputs, options) if options else apply(ufunc, *inputs)
        if method == "at" and _is_unwritable(inputs[0]):
            raise TypeError(IN_PLACE)
        return without_rule(getattr(ufunc, method), inputs, options)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return call(function, arguments, options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if needs_delta(self):
            fix = scipy_advice() or "Use np.stack or np.concatenate to join tapes"
            raise TypeError(
                f"Turning a trainable tape into a plain array would drop its gradient. {fix}, or "
                "tapes.stop_gradient(t) if you mean to drop it."
            )
        array = np.asarray(self.value, dtype, copy=copy)
        return array if copy else read_only(array)


UNWRAPPED = (Operand, Tape)
_HOST_VALUES = {np.ndarray, np.float32, np.float64}


def value_of(operand: Any) -> Array:
    """The plain value of a tape or weight; anything else as it is."""
    if type(operand) is np.ndarray:
        return operand
    return operand.value if isinstance(operand, UNWRAPPED) else operand


def shape_of(operand: Any) -> tuple[int, ...]:
    """Like `np.shape`, but quicker, and without drawing a lazy weight."""
    shape = getattr(operand, "shape", None)
    return shape if type(shape) is tuple else tuple(np.shape(value_of(operand)))


def is_complex(operand: Any) -> bool:
    dtype = getattr(operand, "dtype", None)
    return dtype.kind == "c" if isinstance(dtype, np.dtype) else np.iscomplexobj(operand)


def array_of(operand: Any) -> Array:
    """The operand's value with an array's methods, even if it is a number, a list or a tensor."""
    value = value_of(operand)
    if type(value) is np.ndarray:
        return value
    return value if isinstance(getattr(value, "dtype", None), np.dtype) else to_host(value)


def values_of(*operands: Any) -> list[Array]:
    """The operands' values on one device: host arrays that meet a device's are uploaded."""
    if len(operands) == 1:  # the usual case, kept quick
        value = operands[0].value if isinstance(operands[0], UNWRAPPED) else operands[0]
        if type(value) in _HOST_VALUES:
            return [value]
    values = [x.value if isinstance(x, UNWRAPPED) else from_tensor(x) for x in operands]
    module = array_module(*values)
    foreign = (list, tuple) if module is np else (list, tuple, np.ndarray)
    return [module.asarray(value) if isinstance(value, foreign) else value for value in values]


def arrays_of(*operands: Any) -> list[Array]:
    """Like `values_of`, but numbers become arrays too. None stays None."""
    values = []
    for operand in operands:
        value = operand.value if isinstance(operand, UNWRAPPED) else operand
        if type(value) is not np.ndarray and value is not None:
            break
        values.append(value)
    else:
        return values  # the usual case, kept quick
    values = values_of(*operands)
    module = array_module(*values)
    return [value if value is None else to_device(value, module) for value in values]


def needs_delta(operand: Any) -> bool:
    """Whether an op on this operand, here and now, will be asked for its delta."""
    scope = active.get()
    if isinstance(operand, Operand):
        return operand._needs_delta(scope)
    return isinstance(operand, Tape) and operand.is_trainable and (not scope or scope.is_recording)


def node_for(operand: Any, scope: Scope | None) -> Node | None:
    """The node to which an op in a recording scope sends this operand's delta, if any."""
    if isinstance(operand, Operand):
        return operand._graph_node(scope)
    if not isinstance(operand, Tape) or not operand.is_trainable:
        return None
    if scope is not None and scope.outer is not None:
        raise first_order_only(f"The tape {type(operand).__name__}")
    refuse(f"uses a {type(operand).__name__}, a tape whose backward pass is plain Python")
    if is_complex(operand.value):
        require_floating(array_of(operand).dtype, f"The tape {type(operand).__name__}")
    # A tape of the user's own class joins through a leaf, whose only handle will be the op's.
    handle = operand.duplicate()
    value = array_module(handle.value).asarray(handle.value)
    leaf = Leaf(value.shape, np.result_type(value.dtype, 0.0), scope, handle.backward)
    leaf._on_last_close = (handle.close,)
    leaf._handles, leaf._is_closed = 0, True
    return leaf


def first_order_only(subject: str) -> Exception:
    return NotImplementedError(
        f"{subject} has only a first derivative, but is used inside a nested gradient. Write it "
        "with tapes.primitive; or, if the inner gradient is meant as a constant, take that under "
        "tapes.no_grad()."
    )


def apply(function: Any, *arguments: Any, **options: Any) -> Any:
    """Run the op that implements a NumPy function."""
    op = OPS.get(function) or OPS.get(key_of(function))
    if op is None:
        return without_rule(function, arguments, options)
    try:
        if active.get() is None:
            return closing_intermediates(op, *arguments, **options)
        return op(*arguments, **options)
    except ValueError as error:
        if type(error) is not ValueError:
            raise
        shapes = [str(x.shape) for x in _flatten(arguments) if hasattr(x, "shape")]
        raise ValueError(f"{function.__name__} of {' and '.join(shapes)}: {error}") from None


def call(function: Any, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """Like `apply`, for options that come from the user and that the op may not have."""
    if options.get("out") is not None:
        if any(map(_is_unwritable, _flatten([options["out"]]))) or any(
            map(needs_delta, _flatten(arguments))
        ):
            raise TypeError(IN_PLACE)
        return call_on_values(function, arguments, options)
    options = {name: option for name, option in options.items() if name != "out"}
    op = OPS.get(function) or OPS.get(key_of(function))
    if op and (unknown := _unknown_options(op, options)):
        if unknown[0] in NUMPYS_NAMES:
            raise TypeError(
                f"{function.__name__} takes {NUMPYS_NAMES[unknown[0]]}=, not {unknown[0]}=."
            )
        return without_rule(function, arguments, options, f" with {unknown[0]}=")
    return apply(function, *arguments, **options)


def call_on_values(function: Any, arguments: Any, options: Mapping[str, Any]) -> Any:
    """Call a NumPy function with every tape and weight replaced by its value."""
    module = array_module(*map(value_of, _flatten(arguments)))

    def plain(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            parts = type(argument)(map(plain, argument))
            return module.asarray(parts) if isinstance(function, np.ufunc) else parts
        value = from_tensor(value_of(argument))
        return module.asarray(value) if type(value) is np.ndarray else value

    options = {name: x if name == "out" else plain(x) for name, x in options.items()}
    return function(*map(plain, arguments), **options)


def without_rule(function: Any, arguments: Any, options: Mapping[str, Any], how: str = "") -> Any:
    operands = list(_flatten([*arguments, *options.values()]))
    if function in _WRITERS and _is_unwritable(operands[0]):
        raise TypeError(IN_PLACE)
    if any(map(needs_delta, operands)):
        owner = getattr(function, "__self__", None)
        prefix = f"numpy.{owner.__name__}" if owner else getattr(function, "__module__", "numpy")
        key = key_of(function)
        raise no_rule(f"{prefix}.{function.__name__}" if key is function else key, how)
    return call_on_values(function, arguments, options)


def no_rule(name: str, how: str) -> TypeError:
    return TypeError(
        f"{name}{how} has no gradient rule. Write it with supported functions or as a "
        "tapes.primitive, or call it on tapes.stop_gradient(t)."
    )


_WRITERS = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


def _is_unwritable(operand: Any) -> bool:
    return isinstance(operand, Operand) and not isinstance(operand, np.ndarray)


def _unknown_options(op: Callable[..., Any], options: Mapping[str, Any]) -> list[str]:
    code = getattr(op, "__code__", None)
    if code is None:  # a ufunc's primitive, which takes none
        return list(options)
    if not options or code.co_flags & inspect.CO_VARKEYWORDS:
        return []
    known = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [name for name in options if name not in known]


def _flatten(arguments: Any) -> Iterator[Any]:
    for argument in arguments:
        if type(argument) in (list, tuple):
            yield from _flatten(argument)
        else:
            yield argument
