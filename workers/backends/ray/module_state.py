"""The globals of the user's own modules, which an actor's import would leave at the file's values.

A function in an importable module is pickled by name, so `config.SCALE = 2` in the driver would
otherwise never reach it. Only the modules that the job's pickle leads to are sent.
"""

import dis
import importlib
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeAlias

ModuleGlobals: TypeAlias = dict[str, dict[tuple[str, ...], bytes | None]]
"""By module, and by the names that lead to each value: its pickle.

The pickle is empty for a node-local value, such as a path, and None for one that cannot be sent.
"""
Dumps: TypeAlias = Callable[[Any], bytes]

_IMPORTS = "IMPORT_NAME", "IMPORT_FROM"
_DEEPEST = 2


class ReachableModules:
    """The user's modules that noted values refer to. State: those unreached, and unvisited."""

    def __init__(self, modules: Mapping[str, ModuleType]) -> None:
        self._unreached = dict(modules)
        self._last_names = {name.rpartition(".")[2] for name in modules}
        self._unvisited: list[ModuleType] = []

    def note(self, value: object) -> None:
        if isinstance(value, ModuleType):
            self._add(value.__name__)
        elif isinstance(value, type):
            for base in value.__mro__:
                self._add(base.__module__)
        elif isinstance(value, FunctionType):
            self._add(value.__module__)
            self._note_imports(value.__code__)
        elif isinstance(wrapped := getattr(value, "__dict__", {}).get("__wrapped__"), FunctionType):
            self.note(wrapped)

    def state(self, dumps: Dumps) -> ModuleGlobals:
        """`dumps` passes what it pickles to `note`, so one module leads to the next."""
        state: ModuleGlobals = {}
        while self._unvisited:
            module = self._unvisited.pop()
            state[module.__name__] = dict(_pickles(module, dumps))
        return state

    def _add(self, name: str) -> None:
        if module := self._unreached.pop(name, None):
            self._unvisited.append(module)

    def _note_imports(self, code: CodeType) -> None:
        """Follow an `import config` inside a function."""
        if not self._last_names.isdisjoint(name.rpartition(".")[2] for name in code.co_names):
            steps = dis.get_instructions(code)
            imported = {s.argval.rpartition(".")[2] for s in steps if s.opname in _IMPORTS}
            for name in [name for name in self._unreached if name.rpartition(".")[2] in imported]:
                self._add(name)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._note_imports(inner)


def restore(state: ModuleGlobals, dumps: Dumps) -> None:
    """Import those modules, and set what differs from the driver's. The rest keeps its identity."""
    modules = {}
    for name in state:
        with suppress(ImportError):  # if the job needs it, its own pickle says so
            modules[name] = importlib.import_module(name)
    for name, module in modules.items():
        own = dict(_pickles(module, dumps))
        # The driver has opened or loaded something on first use, and may hold a flag that says so.
        if any(
            each is None and own.get(path, b"") is not None for path, each in state[name].items()
        ):
            continue
        for path, pickled in state[name].items():
            with suppress(Exception):
                if pickled and _differs(own.get(path), pickled, dumps):
                    _assign(module, path, pickle.loads(pickled))


def _differs(own: bytes | None, pickled: bytes, dumps: Dumps) -> bool:
    """Equal values can pickle differently, but seldom after the same round trip."""
    if not own or own == pickled:
        return not own
    return dumps(pickle.loads(own)) != dumps(pickle.loads(pickled))


def _assign(module: ModuleType, path: tuple[str, ...], value: Any) -> None:
    owner = reduce(lambda holder, name: _attributes(holder)[name], path[:-1], module)
    if isinstance(owner, dict):
        owner[path[-1]] = value
    else:
        setattr(owner, path[-1], value)


def _pickles(
    holder: Any, dumps: Dumps, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], bytes | None]]:
    """Goes into the module's own classes, and into what cannot be pickled whole."""
    home = getattr(holder, "__module__", None) if path else holder.__name__
    for name, value in list(_attributes(holder).items()):
        is_special = not isinstance(name, str) or name.startswith(("__", "@"))
        if is_special and not isinstance(value, FunctionType):
            continue
        try:
            pickled = dumps(value)
        except Exception:
            pickled = None
        if is_special:  # a method such as `__call__`, pickled only to see where it leads
            continue
        yield (*path, name), pickled
        is_own_class = isinstance(value, type) and value.__module__ == home
        if (is_own_class or not pickled) and len(path) < _DEEPEST:
            yield from _pickles(value, dumps, (*path, name))


def _attributes(holder: Any) -> Mapping[Any, Any]:
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
