"""Arguments and results as trees: containers that can be taken apart and built again."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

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
    kind: type = type(node)
    if _is_leaf(kind):
        return None
    if kind is list or issubclass(kind, tuple):
        return Container(kind), node
    if kind is dict or kind is OrderedDict:
        return Container(kind, tuple(node)), tuple(node.values())
    if kind is slice:
        return Container(kind), (node.start, node.stop, node.step)
    fields = _RECORDS.get(kind) or getattr(node, "__dict__", None)
    names = tuple(fields or (field.name for field in dataclasses.fields(cast(Any, kind))))
    return Container(kind, names), [getattr(node, name) for name in names]


@functools.lru_cache(256)
def _is_leaf(kind: type) -> bool:
    if dataclasses.is_dataclass(kind):
        return "__call__" in dir(kind)  # it may be a module
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make")
    return not is_named_tuple and kind not in (tuple, list, dict, OrderedDict, slice, *_RECORDS)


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
