"""`compile`: which calls are traced, which are replayed, and which run eagerly.

The first call with some shapes is traced. The second is replayed and also run eagerly, and the
two must agree bit for bit. Later ones are only replayed.
"""

import traceback
import warnings
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tapes.compiler.captured import Guard, Snapshot
from tapes.compiler.fusion import fuse
from tapes.compiler.lines import users_line
from tapes.compiler.proxy import is_proxy, is_tape
from tapes.compiler.replay import DivergenceError, ReplayFunction, UnexpectedOutputError
from tapes.compiler.tracer import ARRAYS, Tracer
from tapes.compiler.trees import Container, leaves, map_leaves, split
from tapes.core.scope import active, rng, running_primitive
from tapes.core.semigroups import Collect
from tapes.core.transformed import Transformed
from tapes.core.untaped import wraps_untaped
from tapes.core.weight import Weight
from tapes.devices.recording import is_provisional, on_store, recorder

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MOST_TRACES = 32
_MOST_MISSES = 3
_REPAYING_REPLAYS = 30  # a trace takes about as long as that many calls
_LIST_COLUMN = "values", "offsets"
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
    """A trace, with how often it was replayed, and how often in a row it has not fitted a call."""

    replay: ReplayFunction
    guard: Guard
    roots: list[Any]  # of the guard; held, so that no other object gets an id that is in the key
    lengths: dict[int, int]  # of the list columns that it fits at one length only
    conditions: list[Callable[[], bool]]  # on the step
    replays: int = 0
    misses: int = 0

    def is_usable(self) -> bool:
        fits_step = all(holds() for holds in self.conditions)
        return fits_step and self.misses < _MOST_MISSES and self.guard.holds()


class _Call:
    """One call's arguments: the distinct `arrays`, the other `objects`, and a `key` for all.

    The key leaves out the `lengths` of list columns, as most traces fit any.
    """

    def __init__(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        self.arguments, self.options = arguments, options
        self.arrays: list[Any] = []
        self.objects: list[Any] = []
        self.lengths: dict[int, int] = {}  # by place in `arrays`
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
        if getattr(kind, "_fields", None) == _LIST_COLUMN and _is_vector(node.values):
            place, *_, dtype, strides = self._key_of(node.values)
            self.lengths[place] = len(node.values)
            return kind, place, dtype, strides, self._key_of(node.offsets)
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

    State: the programs for each key, whether the function must run eagerly, and whether the
    message has been given.
    """

    __slots__ = ("_has_reported", "_is_eager", "_out", "_programs", "_report", "_title")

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
        self._is_eager = self._has_reported = False

    def __reduce__(self) -> Any:
        return Compiled, (self.function,)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if self._is_eager or _is_inside_another_pass():
            return self.function(*arguments, **options)
        call = _Call(arguments, options)
        for program in self._programs.get(call.key, ()):
            if program.lengths.items() <= call.lengths.items() and program.is_usable():
                if program.replays:
                    return self._replay(program, call)
                with _provisionally():
                    return self._replay(program, call)
        if any(is_tape(each) and not isinstance(each, Weight) for each in call.objects):
            return self.function(*arguments, **options)
        if foreign := [x for x in call.objects if hasattr(type(x), "__dlpack__")]:
            self._give_up("", f"is given a {type(foreign[0]).__name__}, and not a NumPy array")
        elif self._make_room():
            with _provisionally():
                return self._trace(call)
        else:
            self._report_too_many(self._programs.get(call.key))
        return self.function(*arguments, **options)

    def _make_room(self) -> bool:
        """An outdated trace gives way if it has repaid its cost, so tracing is never all we do."""
        if sum(map(len, self._programs.values())) < MOST_TRACES:
            return True
        for programs in self._programs.values():
            for index, program in enumerate(programs):
                if program.replays >= _REPAYING_REPLAYS and not program.is_usable():
                    del programs[index]
                    return True
        return False

    def _trace(self, call: _Call) -> Any:
        roots, tracer = [self.function, *call.objects], Tracer()
        before, stream = Snapshot(roots), rng().bit_generator.state
        if refusal := before.checks_type():
            self._give_up(*refusal)
            return self.function(*call.arguments, **call.options)
        writable = list(leaves(call.options.get(self._out or "")))
        try:
            result, trace = tracer.run(lambda *x: call.on(self.function, *x), call.arrays, writable)
            _require_plain(result)
        except Exception as error:
            failure = tracer.refusal or _describe(error)
        else:
            tracer.apply_stores()
            if refusal := tracer.refusal or before.drawn():
                self._give_up(*refusal)
            else:
                fuse(trace)
                roots += tracer.owners
                lengths = {i: n for i, n in call.lengths.items() if not trace.fits_any_length(i)}
                guard = Snapshot(roots).guard(before)
                program = _Program(ReplayFunction(trace), guard, roots, lengths, tracer.conditions)
                self._programs.setdefault(call.key, []).append(program)
            return result
        # Either the error is the function's own, and is raised again, or it needs real arrays.
        before.rewind()
        rng().bit_generator.state = stream
        result = self.function(*call.arguments, **call.options)
        self._give_up(*failure)
        return result

    def _replay(self, program: _Program, call: _Call) -> Any:
        stream = rng().bit_generator.state if program.replay.draws else None
        try:
            result, stores = program.replay(call.arrays)
        except DivergenceError as error:
            step, reason = error.step, f"raised a {type(error.cause).__name__} when it was replayed"
            if isinstance(error.cause, UnexpectedOutputError):
                reason = "makes an array whose shape or dtype follows the values"
        else:
            if not program.replays:
                expected = _digest([result, *(tuple(arguments) for _, arguments in stores)])
                del result, stores
                return self._verify(program, call, expected, stream)
            program.replays, program.misses = program.replays + 1, 0
            for store, arguments in stores:
                store(*arguments)
            return result
        result = self._rerun(call, stream)  # an error of the function's own comes from here
        program.misses += 1
        if not step.is_assumption:
            self._give_up(step.line, reason)
        return result

    def _verify(self, program: _Program, call: _Call, replayed: Any, stream: Any) -> Any:
        """Run the call eagerly too. What it changes in Python this time is a side effect."""
        before, stores = Snapshot(program.roots), []
        token = on_store.set(lambda arguments: stores.append(_digest(arguments)))
        try:
            result = self._rerun(call, stream)
        finally:
            on_store.reset(token)
        if refusal := before.fed_back():
            self._give_up(*refusal)
        elif replayed != (Container(list), _digest(result), *stores):
            self._give_up(
                before.first_line(),
                "gave another result when it was replayed. It may depend on something besides its "
                "arguments and weights, such as a counter or the time",
            )
        program.guard, program.replays = Snapshot(program.roots).guard(before), 1
        return result

    def _rerun(self, call: _Call, stream: Any) -> Any:
        if stream is not None:
            rng().bit_generator.state = stream
        return self.function(*call.arguments, **call.options)

    def _give_up(self, line: str, reason: str) -> None:
        self._is_eager, self._programs = True, {}
        self._report_once(
            f"{self._title} cannot be compiled, so it runs eagerly, with the same results: "
            f"{line or 'it'} {reason}."
        )

    def _report_too_many(self, outdated: list[_Program] | None) -> None:
        cause = "Its arguments' shapes, or the numbers and objects among them, keep changing"
        if outdated and (name := outdated[-1].guard.changed()):
            cause = f"`{name}` keeps changing"
        self._report_once(
            f"{self._title} has been traced {MOST_TRACES} times, so calls that fit none of its "
            f"traces run eagerly, with the same results. {cause}. Pad batches to a few shapes, "
            "and make a number that changes a NumPy argument, a column of the batch or a buffer."
        )

    def _report_once(self, message: str) -> None:
        if not self._has_reported:
            self._has_reported = True
            self._report(message)


@contextmanager
def _provisionally() -> Iterator[None]:
    token = is_provisional.set(True)
    try:
        yield
    finally:
        is_provisional.reset(token)


def _is_vector(values: Any) -> bool:
    return type(values) is np.ndarray and values.ndim == 1


def _is_inside_another_pass() -> bool:
    """A gradient, a trace or a primitive must see the function's ops, and a GPU has no replay."""
    scope = active.get()
    if scope and (scope.is_recording or scope.statistics is not None or scope.keeps_tapes):
        return True
    if scope and scope.held:  # which no trace is keyed by
        return True
    return recorder.get() is not None or running_primitive.get() is not None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=6)


def _require_plain(result: Any) -> None:
    """Any other object could hold a traced value that a replay cannot reach."""
    if type(result) is Collect and any(map(is_proxy, Snapshot([result.function]).reached)):
        raise _UnknownResultError("Collect whose function holds a traced value")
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
        return type(tree), array.shape, array.dtype, array.strides, content
    return id(tree) if isinstance(tree, Weight) else getattr(tree, "__code__", tree)
