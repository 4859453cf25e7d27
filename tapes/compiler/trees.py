"""Arguments and results as trees: containers that can be taken apart and built again."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tapes.core.semigroups import Collect, Mean

_RECORDS = {Mean: Mean.__slots__, Collect: Collect.__slots__}


class Container(NamedTuple):
    """A container without its parts. `names` are a dict's keys, or a record's fields."""

    kind: Any
    names: tuple[Any, ...] | None = None

    def build(self, *parts: Any) -> Any:
        kind, names = self
        if kind is slice:
            return slice(*parts)
        if names is None:
            return getattr(kind, "_make", kind)(parts)
        if issubclass(kind, dict):
            return kind(zip(names, parts, strict=True))
        record = object.__new__(kind)
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(record, name, part)
        return record


def split(node: Any) -> tuple[Container, Sequence[Any]] | None:
    """A container and its parts; None for a leaf."""
    kind = type(node)
    if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return Container(kind), node
    if kind is dict or kind is OrderedDict:
        return Container(kind, tuple(node)), tuple(node.values())
    if kind is slice:
        return Container(kind), (node.start, node.stop, node.step)
    names = _RECORDS.get(kind)
    if dataclasses.is_dataclass(kind) and not callable(node):  # a callable one may be a module
        names = tuple(getattr(node, "__dict__", ()) or (f.name for f in dataclasses.fields(kind)))
    return None if names is None else (Container(kind, names), [getattr(node, n) for n in names])


def leaves(tree: Any) -> Iterator[Any]:
    if (found := split(tree)) is None:
        yield tree
    else:
        for part in found[1]:
            yield from leaves(part)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A copy of the tree, with `function` of each leaf."""
    if (found := split(tree)) is None:
        return function(tree)
    container, parts = found
    return container.build(*(map_leaves(function, part) for part in parts))
