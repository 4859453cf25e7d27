"""`compile`: which calls are traced, which are replayed, and which run eagerly.

The first call with some shapes is traced. The second is replayed and also run eagerly, and the
two must agree bit for bit. Later ones are only replayed.
"""

import traceback
import warnings
import zlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tapes.compiler.captured import Guard, Snapshot
from tapes.compiler.fusion import fuse
from tapes.compiler.lines import users_line
from tapes.compiler.proxy import is_tape
from tapes.compiler.replay import DivergenceError, Replay, UnexpectedOutputError
from tapes.compiler.tracer import ARRAYS, Tracer
from tapes.compiler.trees import leaves, map_leaves, split
from tapes.core.scope import active, rng
from tapes.core.semigroups import Collect
from tapes.core.transformed import Transformed
from tapes.core.untaped import wraps_untaped
from tapes.core.weight import Weight
from tapes.devices.recording import recorder

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MOST_TRACES = 32
_BY_VALUE = {type(None), bool, int, str, bytes, range, type(Ellipsis)}


def compile(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function` with the same bits, traced once for each set of shapes and then replayed.

    A replay runs none of its Python, so side effects are dropped. What cannot be traced runs
    eagerly, with one warning that names the line.
    """
    if not callable(function):
        raise TypeError(f"compile takes a function, not {type(function).__name__}.")
    return Compiled(function)


@dataclass
class _Program:
    replay: Replay
    guard: Guard
    objects: list[Any]  # held, so that no other object gets an id that is in the key
    is_verified: bool = False


class _Call:
    """One call's arguments: the distinct `arrays`, the other `objects`, and a `key` for all."""

    def __init__(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.arguments, self.options = arguments, options
        self.arrays: list[Any] = []
        self.objects: list[Any] = []
        self._places: dict[int, int] = {}
        self.key = self._key_of(arguments), self._key_of(options), wraps_untaped.get()

    def _key_of(self, node: Any) -> Any:
        kind = type(node)
        if kind is np.ndarray or issubclass(kind, ARRAYS):
            place = self._places.setdefault(id(node), len(self.arrays))
            if place == len(self.arrays):
                self.arrays.append(node)
            return place, kind, node.shape, node.dtype, node.strides
        if kind in _BY_VALUE or kind is float:
            return kind, node.hex() if kind is float else node
        if (found := split(node)) is not None:
            return found[0], *map(self._key_of, found[1])
        self.objects.append(node)
        return id(node)

    def on(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """Call `function` with these in place of the arrays."""

        def replaced(leaf: Any) -> Any:
            return arrays[self._places[id(leaf)]] if id(leaf) in self._places else leaf

        arguments, options = map_leaves(replaced, (self.arguments, self.options))
        return function(*arguments, **options)


class Compiled(Transformed):
    """`report` gets the one message. The function may write to the arrays of its option `out`.

    State: the programs for each key, and whether the function has been found to need eager runs.
    """

    __slots__ = ("_is_eager", "_is_full", "_out", "_programs", "_report", "_title")

    def __init__(
        self,
        function: Callable[..., Any],
        title: str | None = None,
        report: Callable[[str], None] | None = None,
        out: str | None = None,
    ) -> None:
        super().__init__(function)
        self._title = title or getattr(function, "__name__", type(function).__name__)
        self._report, self._out = report or _warn, out
        self._programs: dict[Hashable, list[_Program]] = {}
        self._is_eager = self._is_full = False

    def __reduce__(self) -> Any:
        return Compiled, (self.function,)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        scope = active.get()
        is_inside = scope is not None and (scope.is_recording or scope.keeps_tapes)
        if self._is_eager or is_inside or recorder.get() is not None:
            return self.function(*arguments, **options)
        call = _Call(arguments, options)
        for program in self._programs.get(call.key, ()):
            if program.guard.holds():
                return self._replay(program, call)
        if any(is_tape(each) and not isinstance(each, Weight) for each in call.objects):
            return self.function(*arguments, **options)
        if foreign := [x for x in call.objects if hasattr(x, "dtype") and not is_tape(x)]:
            self._give_up("", f"is given a {type(foreign[0]).__name__}, and not a NumPy array")
        elif sum(map(len, self._programs.values())) < MOST_TRACES:
            return self._trace(call)
        elif not self._is_full:
            self._report_too_many(self._programs.get(call.key))
        return self.function(*arguments, **options)

    def _trace(self, call: _Call) -> Any:
        roots, tracer = [self.function, *call.objects], Tracer()
        before, stream = Snapshot(roots), rng().bit_generator.state
        writable = list(leaves(call.options.get(self._out or "")))
        try:
            result, trace = tracer.run(lambda *x: call.on(self.function, *x), call.arrays, writable)
            _require_plain(result)
        except Exception as error:
            failure = _describe(error)
        else:
            if tracer.refusal:
                self._give_up(*tracer.refusal)
            elif drawn := before.drawn():
                self._give_up(drawn[0], f"draws from `{drawn[1]}`, and not from tapes.rng()")
            else:
                fuse(trace)
                guard = Snapshot([*roots, *tracer.owners]).guard(before)
                program = _Program(Replay(trace), guard, call.objects)
                self._programs.setdefault(call.key, []).append(program)
            return result
        # Either the error is the function's own, and is raised again, or it needs real arrays.
        before.rewind()
        rng().bit_generator.state = stream
        result = self.function(*call.arguments, **call.options)
        self._give_up(*(tracer.refusal or failure))
        return result

    def _replay(self, program: _Program, call: _Call) -> Any:
        stream = rng().bit_generator.state if program.replay.draws else None
        divergence = replayed = None
        try:
            result, stores = program.replay(call.arrays)
        except DivergenceError as error:
            divergence = error
        else:
            if program.is_verified:
                for store, arguments in stores:
                    store(*arguments)
                return result
            replayed = _digest(result)
            del result, stores
        if stream is not None:
            rng().bit_generator.state = stream
        result = self.function(*call.arguments, **call.options)  # any error comes from here

        if divergence is None and replayed == _digest(result):
            program.is_verified = True
        elif divergence is None:
            self._give_up(
                Snapshot([self.function, *call.objects]).first_line(),
                "gave another result when replayed, so it depends on something besides its "
                "arguments and weights, such as a counter or the time",
            )
        elif not divergence.step.is_assumption:
            is_shape = isinstance(divergence.cause, UnexpectedOutputError)
            reason = "makes an array whose shape follows the values"
            self._give_up(divergence.step.line, reason if is_shape else "failed when replayed")
        return result

    def _give_up(self, line: str, reason: str) -> None:
        self._is_eager, self._programs = True, {}
        if not self._is_full:
            self._report(
                f"{self._title} cannot be compiled, so it runs eagerly, with the same results: "
                f"{line or 'it'} {reason}."
            )

    def _report_too_many(self, stale: list[_Program] | None) -> None:
        self._is_full = True
        cause = "Its arguments' shapes, or the numbers and objects among them, keep changing"
        cause = f"`{stale[-1].guard.changed()}` keeps changing" if stale else cause
        self._report(
            f"{self._title} has been traced {MOST_TRACES} times, so calls that fit none of its "
            f"traces run eagerly, with the same results. {cause}. Pad batches to a few shapes, "
            "and pass a number that changes as a NumPy array or scalar."
        )


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def _require_plain(result: Any) -> None:
    """Any other object could hold a traced value that a replay cannot reach."""
    if (found := split(result)) is not None:
        for part in result.arrays if type(result) is Collect else found[1]:
            _require_plain(part)
    elif type(result) not in _BY_VALUE and not isinstance(result, (*ARRAYS, float, Weight)):
        raise _UnknownResultError(type(result).__name__)


class _UnknownResultError(Exception):
    pass


def _describe(error: Exception) -> tuple[str, str]:
    if isinstance(error, _UnknownResultError):
        return "", f"returns a {error}, and not arrays or containers of them"
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    line = users_line((frame.f_code, number) for frame, number in frames)
    return line, f"needs a real array, and not a traced one ({type(error).__name__})"


def _digest(tree: Any) -> Any:
    """Equal for results with the same bits. It takes no copy of a model's worth of deltas."""
    if (found := split(tree)) is not None:
        return found[0], *map(_digest, found[1])
    if isinstance(tree, (*ARRAYS, float)):
        array = np.asarray(tree)
        flat: Any = array.ravel()
        content = flat.tolist() if flat.dtype.hasobject else zlib.crc32(flat.view(np.uint8))
        return type(tree), array.shape, array.dtype, content
    return id(tree) if isinstance(tree, Weight) else getattr(tree, "__code__", tree)
