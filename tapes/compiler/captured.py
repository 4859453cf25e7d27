"""The Python state that a function can reach, of which a trace holds what it saw as constants.

That is its closures' variables, the globals that it names, and the attributes of modules and of
the user's own objects. A trace is used only while they are as they were.
"""

import argparse
import operator
import pickle
import random
import sys
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from tapes.compiler.bytecode import lines_naming, lines_reading, nested
from tapes.compiler.lines import is_ours, is_users, users_line
from tapes.core.transformed import Transformed
from tapes.core.weight import Weight

_MOST_ITEMS = 256  # of a longer list or dict, only the length is watched
_MOST_BYTES = 1 << 16  # of a larger array, only the identity
_ITEMS_IN_ALL, _BYTES_IN_ALL = 10_000, 1 << 18  # as they are compared at every call
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_NAMESPACES = (SimpleNamespace, argparse.Namespace, UserDict, Transformed)
_ABSENT, _ROOT = object(), "an argument"


Refusal = tuple[str, str]  # a line, and what it does


class _Watch(NamedTuple):
    name: str
    read: Callable[[], Any]
    value: Any
    is_measure: bool  # a length or an array's bytes, which is compared by value

    def holds(self) -> bool:
        now = self.read()
        return bool(now == self.value) if self.is_measure else now is self.value


class Snapshot:
    """State: a watch on each place that was reached, the generators, and the user's code."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._watches: dict[tuple[int, Any], _Watch] = {}
        self._seen: dict[int, Any] = {}
        self._codes: list[CodeType] = []
        self._generators: list[tuple[str, Any, bytes]] = []
        self._items_left, self._bytes_left = _ITEMS_IN_ALL, _BYTES_IN_ALL
        self._packages: set[str] = set()  # the user's own, though they may be installed
        self._pending = deque((_ROOT, root) for root in roots)
        self._pending += [("np.random", np.random.mtrand._rand), ("random", vars(random)["_inst"])]
        while self._pending:
            name, value = self._pending.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)

    @property
    def reached(self) -> Iterable[Any]:
        return self._seen.values()

    def guard(self, before: "Snapshot") -> "Guard":
        """A guard on all but what the call since `before` changed: those are its side effects."""
        changed = {place for place, watch in before._watches.items() if not watch.holds()}
        grown = (holder for holder, key in changed if key is len)
        logs = {holder for holder in grown if isinstance(before._seen[holder], list | deque)}
        return Guard(
            watch
            for (holder, key), watch in self._watches.items()
            if (holder, key) not in changed and holder not in logs
            if (holder, key) in before._watches or holder not in before._seen
        )

    def checks_type(self) -> Refusal | None:
        """`type` would tell a proxy from an array, so the traced call could take another branch."""
        line = users_line(lines_naming(self._codes, "type", "ndarray"))
        return (line, "asks for an array's exact type; use isinstance") if line else None

    def drawn(self) -> Refusal | None:
        """A generator that has been drawn from since the snapshot."""
        for name, generator, state in self._generators:
            if _state(generator) != state:
                line = users_line(lines_naming(self._codes, name.rpartition(".")[2]))
                return line, f"draws from `{name}`, and not from tapes.rng()"
        return None

    def fed_back(self) -> Refusal | None:
        """A counter or a list that has changed since the snapshot, and that the code also reads."""
        for watch in self._watches.values():
            is_count = type(watch.value) in (int, float) and not watch.holds()
            if is_count and (line := users_line(lines_reading(self._codes, watch.name))):
                return line, f"reads `{watch.name}`, which each call changes in Python"
        return None

    def first_line(self) -> str:
        """Where the first of the user's functions that were reached is defined."""
        return users_line((code, code.co_firstlineno) for code in self._codes)

    def rewind(self) -> None:
        """Put the generators back as they were."""
        for _, generator, state in self._generators:
            _set_state(generator, state)

    def _watch(self, name: str, holder: Any, key: Any, read: Any, is_measure: bool = False) -> None:
        watch = self._watches[id(holder), key] = _Watch(name, read, read(), is_measure)
        if not is_measure:
            self._pending.append((name, watch.value))

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)
        if hasattr(kind, "named_weights") or (name == _ROOT and kind is FunctionType):
            self._adopt(value.__module__)
        if issubclass(kind, np.ndarray):
            if value.nbytes <= min(_MOST_BYTES, self._bytes_left):
                self._bytes_left -= value.nbytes
                self._watch(name, value, bytes, value.tobytes, is_measure=True)
        elif issubclass(kind, dict | list | deque | tuple | set):
            self._visit_container(name, value)
        elif issubclass(kind, _GENERATORS) and kind is not random.SystemRandom:
            self._generators.append((name, value, _state(value)))
        elif kind is FunctionType:
            self._visit_function(value)
        elif kind is partial:
            self._pending += [(name, part) for part in (value.func, value.args, value.keywords)]
        elif kind is MethodType:
            self._pending += [(name, value.__func__), (name, value.__self__)]
        elif kind in (staticmethod, classmethod, property):
            self._pending.append((name, value.fget if kind is property else value.__func__))
        elif issubclass(kind, Weight):
            for key in "is_trainable", "_dtype":
                self._watch(f"{name}.{key}", value, key, partial(getattr, value, key))
        elif issubclass(kind, type):
            for base in (each for each in value.__mro__ if self._is_users(each.__module__)):
                self._visit_attributes(base, vars(base), vars(base))
        elif _has_settings(kind) or self._is_users(kind.__module__):
            self._visit_object(value)

    def _adopt(self, module: str | None) -> None:
        if not is_ours(getattr(sys.modules.get(module or ""), "__file__", None) or ""):
            self._packages.add((module or "").partition(".")[0])

    def _is_users(self, module: str | None) -> bool:
        if module is None or module == "__main__" or module.partition(".")[0] in self._packages:
            return True
        return is_users(getattr(sys.modules.get(module), "__file__", "<frozen"))

    def _visit_container(self, name: str, container: Any) -> None:
        self._watch(name, container, len, partial(len, container), is_measure=True)
        if len(container) > min(_MOST_ITEMS, self._items_left):
            return
        self._items_left -= len(container)
        if isinstance(container, dict):
            for key in container:
                label = key if isinstance(key, str) else name
                self._watch(label, container, key, partial(dict.get, container, key, _ABSENT))
        elif isinstance(container, list | deque):
            for index in range(len(container)):
                self._watch(name, container, index, partial(_item, container, index))
        elif isinstance(container, set):
            self._watch(name, container, set, container.copy, is_measure=True)
        else:
            self._pending += [(name, part) for part in container]

    def _visit_object(self, instance: Any) -> None:
        kind = type(instance)
        self._pending.append((kind.__name__, kind))
        for key in () if issubclass(kind, Transformed) else _slots_of(kind):
            self._watch(key, instance, key, partial(getattr, instance, key, _ABSENT))
        if (attributes := getattr(instance, "__dict__", None)) is not None:
            self._watch(kind.__name__, instance, len, attributes.__len__, is_measure=True)
            # A module's buffers are loaded at each replay, and its mode starts as its class's.
            names = attributes.keys() - {"_buffers", "_first_names"} | {"training"}
            self._visit_attributes(instance, attributes, names)

    def _visit_attributes(self, holder: Any, attributes: Any, names: Iterable[str]) -> None:
        for key in names:
            if key == "__call__" or not key.startswith("__"):
                self._watch(key, holder, key, partial(attributes.get, key, _ABSENT))

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(name, cell, None, partial(_contents, cell))
        scope = function.__globals__
        if not is_users(code.co_filename) and not self._is_users(scope.get("__name__")):
            return
        self._pending += [("default", function.__defaults__), ("default", function.__kwdefaults__)]
        self._visit_attributes(function, vars(function), vars(function))
        codes = list(nested(code))
        self._codes += codes
        names = {name for each in codes for name in each.co_names}
        self._visit_attributes(scope, scope, names & scope.keys())
        cells = map(_contents, function.__closure__ or ())
        for module in [*cells, *map(scope.get, names), *map(sys.modules.get, names)]:
            if type(module) is ModuleType and self._is_users(module.__name__):  # `config.rate`
                self._visit_attributes(module, vars(module), names & vars(module).keys())


class Guard:
    """Whether the watched places still hold what they held. It is asked at every call."""

    def __init__(self, watches: Iterable[_Watch]) -> None:
        self._watches = sorted(watches, key=lambda watch: watch.is_measure)
        self._reads = [watch.read for watch in self._watches]
        self._objects = [watch.value for watch in self._watches if not watch.is_measure]
        self._measures = [watch.value for watch in self._watches if watch.is_measure]

    def holds(self) -> bool:
        now = map(operator.call, self._reads)
        return all(map(operator.is_, self._objects, now)) and list(now) == self._measures

    def changed(self) -> str:
        return next((watch.name for watch in self._watches if not watch.holds()), "")


def _has_settings(kind: type) -> bool:
    """A library's other objects, such as loggers, lead to state that changes all the time."""
    return hasattr(kind, "named_weights") or issubclass(kind, _NAMESPACES)


def _slots_of(kind: type) -> Iterator[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return (
        name
        for name, member in members
        if type(member) is MemberDescriptorType and name[:2] != "__"
    )


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else _ABSENT


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return _ABSENT


def _state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    is_pythons = isinstance(generator, random.Random)
    return pickle.dumps(generator.getstate() if is_pythons else generator.get_state(legacy=False))


def _set_state(generator: Any, state: bytes) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    else:
        generator.set_state(pickle.loads(state))
