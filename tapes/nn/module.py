"""The base of every layer and model."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self, TypeVar

import numpy as np

from tapes.core.dispatch import Operand
from tapes.core.porting import INSTEAD_ON_MODULES, explain
from tapes.core.tables import Table
from tapes.core.transformed import Transformed
from tapes.core.untaped import call_with_untaped, wraps_untaped
from tapes.core.weight import Weight
from tapes.devices import Array, array_module, from_tensor, to_host
from tapes.devices.recording import refuse
from tapes.nn import buffers, loading, naming
from tapes.nn.keyed_tables import KeyedTable, keys_name

Part = TypeVar("Part")

# The ids of the modules whose `train` is running. A module may hold one that it is inside of.
_switching: ContextVar[tuple[int, ...]] = ContextVar("switching", default=())


class Module:
    """Weights and other modules as attributes, and a `forward` that uses them.

    Lists, tuples and dicts of them count too. A weight's name is its dotted path.

    State, besides those attributes: `training`, whether it is frozen, its buffers and which of
    them `state_dict` leaves out, and whether its weights have been named yet.
    """

    training = True
    _is_frozen = False
    _was_called = False
    _looks_up_rows = False  # of its `weight`, and never needs it whole
    _buffers: Mapping[str, Array] = {}  # replaced, never changed, so the default can be shared
    _unsaved: frozenset[str] = frozenset()

    def forward(self, *arguments: Any, **options: Any) -> Any:
        """Compute the output. Call the module itself rather than this method."""
        raise NotImplementedError(f"{type(self).__name__} must define forward().")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not self._was_called:
            self._name_weights()  # its lists may have grown since they were assigned
            self._was_called = True
        if arguments and not isinstance(arguments[0], _ARRAYS):
            arguments = from_tensor(arguments[0]), *arguments[1:]
        try:
            if wraps_untaped.get():
                return self.forward(*arguments, **options)
            return call_with_untaped(self.forward, *arguments, **options)
        except ValueError as error:
            if self._buffers and "read-only" in str(error):
                error.add_note(buffers.READ_ONLY.format(type(self).__name__))
            raise

    def add_module(self, name: str, module: Module) -> None:
        """Add a module under this name, or replace the one that has it."""
        setattr(self, name, module)

    def children(self) -> Iterator[Module]:
        """Each module directly inside, once and in order, those in lists and dicts included."""
        return iter(_children(self))

    def named_modules(self) -> dict[str, Module]:
        """This module, named "", and each one inside it, once."""
        return _once(self._parts(Module))

    def named_weights(self) -> dict[str, Weight]:
        """Each weight once, under its first name. Frozen ones are included; nothing is drawn."""
        return self._name_weights()

    def weight_aliases(self) -> dict[str, str]:
        """The other names of tied weights, each with its first name."""
        first = {id(weight): name for name, weight in self.named_weights().items()}
        names = {name: first[id(weight)] for name, weight in self._parts(Weight)}
        return {name: original for name, original in names.items() if name != original}

    def register_buffer(self, name: str, array: Array, persistent: bool = True) -> None:
        """Keep an array that has no gradient. Unless `persistent`, `state_dict` leaves it out."""
        if array is None or isinstance(array, Weight):
            raise TypeError(f"The buffer {name!r} needs an array to start from, not {array!r}.")
        if not name or "." in name or name in vars(self) or hasattr(type(self), name):
            raise ValueError(f"{name!r} cannot name a buffer: it has a dot, or is already in use.")
        self._buffers = {**self._buffers, name: array_module(array).array(array, order="C")}
        self._unsaved = self._unsaved - {name} if persistent else self._unsaved | {name}

    def named_buffers(self) -> dict[str, Array]:
        """Each buffer once, under its first name."""
        refuse("lists a module's buffers")
        return {
            buffers.join(path, name): array
            for path, module in self.named_modules().items()
            for name, array in module._buffers.items()
        }

    def bind_buffers(self, arrays: Mapping[str, Array]) -> None:
        """Point the named buffers at these arrays, without a copy or a check."""
        modules = self.named_modules() if arrays else {}
        for full_name, array in arrays.items():
            path, _, name = full_name.rpartition(".")
            modules[path]._buffers = {**modules[path]._buffers, name: array}

    def state_dict(self) -> dict[str, np.ndarray[Any, Any]]:
        """Host copies of the weights and buffers, under all their names."""
        refuse("copies a module's state")
        self._name_weights()
        state = {name: loading.values(weight) for name, weight in self._parts(Weight)}
        state |= {keys_name(name): table.keys.copy() for name, table in self._parts(KeyedTable)}
        for name, (module, buffer) in self._buffer_places().items():
            if buffer not in module._unsaved:
                state[name] = to_host(module._buffers[buffer]).copy()
        return state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> loading.LoadReport:
        """Copy values in, all or none. Unless `strict`, names may be missing or unexpected."""
        refuse("loads a module's state")
        return loading.load(dict(self._parts(Weight)), self._buffer_places(), state, strict)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on each module once: those inside a module in order, and then that module."""
        above: list[tuple[str, Module]] = []  # each with the start of the paths inside it
        try:
            for path, module in self.named_modules().items():
                while above and not path.startswith(above[-1][0]):
                    fn(above.pop()[1])
                above.append((buffers.join(path, ""), module))
            for _, module in reversed(above):
                fn(module)
        except AttributeError as error:
            explain(error)
            raise
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training`, and call `train` on the children, which may override it."""
        self.training = mode
        token = _switching.set(above := (*_switching.get(), id(self)))
        try:
            for child in _children(self):
                if id(child) not in above:
                    child.train(mode)
        finally:
            _switching.reset(token)
        return self

    def eval(self) -> Self:
        """Turn dropout off, and have batch norm use its running statistics."""
        return self.train(False)

    def freeze(self, frozen: bool = True) -> Self:
        """Stop training every weight inside, and hold batch-norm statistics; or start again."""
        for module in self.named_modules().values():
            module._is_frozen = frozen
        for weight in self.named_weights().values():
            weight.is_trainable = not frozen
        return self

    def _name_weights(self) -> dict[str, Weight]:
        found = _weights_in("", self)
        weights = _once(found)
        if len(weights) < len(found):
            _keep_tied_tables_dense(self)
        naming.name_weights(weights)
        return weights

    def _adopt(self, parts: Mapping[str, object]) -> None:
        """Name the weights of new parts. They meet the others' when the module is next used."""
        weights = _once(pair for name, part in parts.items() for pair in _weights_in(name, part))
        if weights:
            naming.name_weights(weights)
            naming.link_to_earlier(weights, vars(self).setdefault("_first_names", _FirstNames()))

    def _members(self) -> Iterable[tuple[str, object]]:
        return vars(self).items()

    def _parts(self, kind: type[Part]) -> Iterator[tuple[str, Part]]:
        return ((path, part) for path, part in _walk("", self) if isinstance(part, kind))

    def _buffer_places(self) -> dict[str, tuple[Module, str]]:
        return {
            buffers.join(path, name): (module, name)
            for path, module in self._parts(Module)
            for name in module._buffers
        }

    def _fold(self, name: str, current: Mapping[str, Array], sums: Array) -> dict[str, Array]:
        """New buffers from the `current` ones and the sums emitted as `name`."""
        return {name: buffers.average(sums, current[name])}

    def __getattr__(self, name: str) -> Any:
        if name in self._buffers:
            return buffers.read(self, name)
        if name in INSTEAD_ON_MODULES:
            fix = INSTEAD_ON_MODULES[name]
            raise AttributeError(
                f"{type(self).__name__} has no {name!r}. For PyTorch's, use {fix}."
            )
        # Failing the ordinary way lets an AttributeError from inside a property speak for itself.
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._buffers:
            buffers.assign(self, name, value)
            return
        if isinstance(vars(self).get(name), Weight) and not isinstance(value, Weight | None):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Weight, and would stop being trained. "
                f"Assign to {name}.data, or assign a tapes.Weight."
            )
        object.__setattr__(self, name, value)
        if isinstance(value, _HOLDERS):
            self._adopt({name: value})

    def __repr__(self) -> str:
        lines = [type(self).__name__]
        for path, part in _walk("", self):
            if path:
                text = type(part).__name__ if isinstance(part, Module) else repr(part)
                lines.append(f"  {path}: {text}")
        return "\n".join(lines)


class _FirstNames(UserDict[int, str]):
    """From a weight's origin to its first name in a module. Not a dict, so walks pass over it."""


_ARRAYS = (np.ndarray, Operand)
_SEQUENCES = (list, tuple)
_HOLDERS = (Weight, Module, list, tuple, dict, Transformed)
_PLAIN = frozenset({bool, int, float, str, type(None), _FirstNames})  # quicker than isinstance


def _children(module: Module) -> list[Module]:
    found: list[Any] = []
    for name, member in module._members():
        _visit(name, member, (id(module),), found, enters_modules=False)
    return list(_once(pair for pair in found if isinstance(pair[1], Module)).values())


def _walk(path: str, part: object) -> list[tuple[str, object]]:
    """Every weight and module under every path to it, except paths that go round in a circle."""
    found: list[tuple[str, object]] = []
    _visit(path, part, (), found)
    return found


def _visit(
    path: str, part: object, above: tuple[int, ...], found: list[Any], enters_modules: bool = True
) -> None:
    members: Iterable[tuple[Any, object]]
    while isinstance(part, Transformed):
        part = part.function
    if isinstance(part, Weight):
        found.append((path, part))
    if id(part) in above:
        return
    if isinstance(part, Module):
        found.append((path, part))
        members = part._members() if enters_modules else ()
    elif isinstance(part, dict):
        members = part.items()
    elif isinstance(part, _SEQUENCES):
        members = enumerate(part)
    else:
        return
    above = (*above, id(part))
    for name, member in members:
        if type(member) not in _PLAIN and isinstance(member, _HOLDERS):
            _visit(buffers.join(path, str(name)), member, above, found, enters_modules)


def _once(parts: Iterable[tuple[str, Part]]) -> dict[str, Part]:
    first: dict[int, tuple[str, Part]] = {}
    for path, part in parts:
        first.setdefault(id(part), (path, part))
    return dict(first.values())


def _weights_in(path: str, holder: object) -> list[tuple[str, Weight]]:
    return [(name, part) for name, part in _walk(path, holder) if isinstance(part, Weight)]


def _keep_tied_tables_dense(model: Module) -> None:
    """A weight that a sparse layer made a table of is needed whole if others hold it too."""
    looked_up = {
        buffers.join(path, "weight")
        for path, module in model._parts(Module)
        if module._looks_up_rows
    }
    for name, table in model._parts(Table):
        if table._was_dense and name not in looked_up:
            table.__class__ = Weight  # type: ignore[assignment]
            naming.warn(
                f"The weight of a sparse embedding is also {name!r}, which needs all of it, so it "
                "is trained as a dense weight. Build the embedding with sparse=False."
            )
