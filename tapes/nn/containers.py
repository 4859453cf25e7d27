"""Modules that hold other modules."""

import itertools
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from tapes.core.transformed import Transformed
from tapes.nn import naming
from tapes.nn.module import Module


class _Container(Module):
    """State: its modules by name, kept apart from its attributes so that any name is allowed."""

    def __init__(self) -> None:
        self._held: dict[str, Module] = {}

    def add_module(self, name: str, module: Module) -> None:
        self._hold({name: module})

    def _members(self) -> Iterable[tuple[str, object]]:
        others = (item for item in vars(self).items() if item[0] != "_held")
        return *vars(self).get("_held", {}).items(), *others

    def _hold(self, modules: Mapping[str, Module]) -> None:
        for name, module in modules.items():
            if not isinstance(module, Module | Transformed):
                raise TypeError(
                    f"{type(self).__name__} holds modules, but entry {name} is {module!r}. Pass "
                    "instances one by one, such as nn.ReLU(); wrap a function in a Module subclass."
                )
            if not isinstance(name, str) or not name or "." in name:
                raise ValueError(f"A module's name must be a string without dots, not {name!r}.")
        self._held.update(modules)
        self._adopt(modules)

    def __getattr__(self, name: str) -> Any:
        held = vars(self).get("_held", {})
        return held[name] if name in held else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_held", ()) and not hasattr(Module, name):
            self._hold({name: value})
        else:
            super().__setattr__(name, value)

    def __len__(self) -> int:
        return len(self._held)


class ModuleList(_Container):
    """A list of modules, whose weights are named `0.weight`, `1.weight` and so on."""

    def __init__(self, modules: Iterable[Module] | None = ()) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add several modules at the end."""
        # A slice keeps its modules' numbers, so some may be taken.
        names = (name for name in map(str, itertools.count(len(self))) if name not in self._held)
        self._hold(dict(zip(names, modules, strict=False)))
        return self

    def __iter__(self) -> Iterator[Module]:
        return iter(self._held.values())

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList(list(self)[index]) if isinstance(index, slice) else list(self)[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self._hold({list(self._held)[index]: module})


class Sequential(ModuleList):
    """Passes its input through each module in turn. Give one mapping to name them."""

    def __init__(self, *modules: Module | Mapping[str, Module]) -> None:
        super().__init__()
        named = modules[0] if len(modules) == 1 else None
        entries: Any = named.items() if isinstance(named, Mapping) else enumerate(modules)
        self._hold({str(name): module for name, module in entries})

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict(list(self._held.items())[index]))
        return super().__getitem__(index)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        is_attribute = isinstance(value, Module) and name in vars(self)
        if is_attribute and type(self).forward is Sequential.forward:
            naming.warn(
                f"{type(self).__name__} will not run {name!r}, because it was assigned as an "
                f"attribute. To make it a step, call add_module({name!r}, module)."
            )

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleDict(_Container):
    """A dict of modules, whose weights are named after its keys."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = ()
    ) -> None:
        super().__init__()
        self.update(() if modules is None else modules)

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        """Add or replace modules."""
        self._hold(dict(modules))

    def __setitem__(self, name: str, module: Module) -> None:
        self._hold({name: module})

    def __getitem__(self, name: str) -> Module:
        return self._held[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._held)

    def keys(self) -> KeysView[str]:
        return self._held.keys()

    def values(self) -> ValuesView[Module]:
        return self._held.values()

    def items(self) -> ItemsView[str, Module]:
        return self._held.items()
