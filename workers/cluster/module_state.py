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

State: TypeAlias = dict[str, dict[tuple[str, ...], bytes]]
"""By module: the pickle of each global, and of each attribute of the classes defined there."""


class Reach:
    """Which of the user's modules the values shown to `note` lead to."""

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

    def state(self, dumps: Callable[[Any], bytes]) -> State:
        """`dumps` shows what it pickles to `note`, so one module leads to the next."""
        state: State = {}
        while self._unvisited:
            module = self._unvisited.pop()
            pickles = state[module.__name__] = {}
            for path, value in _variables(module):
                self.note(value)
                with suppress(Exception):  # such as a lock, of which the actor makes its own
                    if not path[-1].startswith("__"):
                        pickles[path] = dumps(value)
        return state

    def _add(self, name: str) -> None:
        if module := self._unreached.pop(name, None):
            self._unvisited.append(module)

    def _note_imports(self, code: CodeType) -> None:
        """Of `import config` inside a function."""
        if not self._last_names.isdisjoint(name.rpartition(".")[2] for name in code.co_names):
            steps = dis.get_instructions(code)
            imported = {s.argval.rpartition(".")[2] for s in steps if s.opname in _IMPORTS}
            for name in [name for name in self._unreached if name.rpartition(".")[2] in imported]:
                self._add(name)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                self._note_imports(inner)


_IMPORTS = "IMPORT_NAME", "IMPORT_FROM"


def restore(state: State, dumps: Callable[[Any], bytes]) -> None:
    """Import those modules, and set what differs from the driver's. The rest keeps its identity."""
    modules = {}
    for name in state:
        with suppress(ImportError):  # if the job needs it, its own pickle says so
            modules[name] = importlib.import_module(name)
    for name, module in modules.items():
        for (*owners, attribute), pickled in state[name].items():
            with suppress(Exception):
                owner = reduce(getattr, owners, module)
                if attribute not in vars(owner) or _differs(vars(owner)[attribute], pickled, dumps):
                    setattr(owner, attribute, pickle.loads(pickled))


def _differs(value: Any, pickled: bytes, dumps: Callable[[Any], bytes]) -> bool:
    """Equal values can pickle differently, but seldom after the same round trip."""
    own = dumps(value)
    return own != pickled and dumps(pickle.loads(own)) != dumps(pickle.loads(pickled))


def _variables(module: ModuleType) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in list(vars(module).items()):
        if name.startswith("__") or not name.isidentifier():
            continue
        yield (name,), value
        if isinstance(value, type) and value.__module__ == module.__name__:
            yield from (((name, each), part) for each, part in list(vars(value).items()))
