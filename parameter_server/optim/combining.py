"""Optimizers made of optimizers, and the route that one weight takes through them.

Chains and groups form a tree whose leaves are links. A link is identified by its place, the path
from the root, so all shards agree on which clip is meant, whichever weights they hold.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

from parameter_server.optim.base import Optimizer, State, require_optimizer
from parameter_server.optim.rules import RowWiseAdagrad
from parameter_server.optim.schedules import UnseenScheduleError, rate_at
from parameter_server.optim.transforms import ClipByGlobalNorm
from tapes.devices import Array

Place: TypeAlias = tuple[int, ...]


class Link(NamedTuple):
    """A leaf on a weight's route. The keys of its state begin with `prefix`."""

    optimizer: Any
    place: Place
    prefix: str


class _Branch(Optimizer):
    """A node with children. Its `init` and `update` run the route of an unnamed weight."""

    children: tuple[Any, ...]

    @property
    def elementwise(self) -> bool:  # type: ignore[override]
        return all(is_elementwise(child) for child in self.children)

    def init(self, weight: Array) -> State:
        return {
            link.prefix + key: value
            for link in route(self, "")
            for key, value in (link.optimizer.init(weight) or {}).items()
        }

    def update(self, delta: Array, state: State, weight: Array, step: int) -> Array:
        for optimizer, _, prefix in route(self, ""):
            own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
            delta = optimizer.update(delta, own, weight, step)
            state.update({prefix + key: value for key, value in own.items()})
        return delta


@dataclass(repr=False)
class Chain(_Branch):
    children: tuple[Any, ...]

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.children))})"


@dataclass(repr=False)
class Groups(_Branch):
    patterns: tuple[str, ...]
    children: tuple[Any, ...]

    def choose(self, name: str) -> int:
        """The index of the first pattern that matches `name`."""
        for index, pattern in enumerate(self.patterns):
            if fnmatchcase(name, pattern):
                return index
        raise ValueError(
            f"the weight {name!r} matches none of the optimizer's groups {list(self.patterns)}: "
            "add a last group '*' for the rest, or freeze the weight"
        )

    def __repr__(self) -> str:
        return f"groups({dict(zip(self.patterns, self.children, strict=True))!r})"


def chain(*links: Any) -> Optimizer:
    """Pass each delta through `links` in order, each seeing the result of the one before."""
    if not links:
        raise ValueError("chain needs at least one optimizer, as in chain(L2(1e-4), SGD(0.1))")
    for link in links:
        require_optimizer(link)
    return Chain(links)


def groups(optimizers: Mapping[str, Any]) -> Optimizer:
    """Give each weight the optimizer of the first shell-style pattern that matches its name."""
    patterns = tuple(optimizers) if isinstance(optimizers, Mapping) else ()
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            "groups needs a mapping of name pattern to optimizer, as in "
            f"groups({{'head.*': Adam(1e-3), '*': Adam(1e-5)}}), not {optimizers!r}"
        )
    for optimizer in optimizers.values():
        require_optimizer(optimizer)
    return Groups(patterns, tuple(optimizers.values()))


def _leaves(node: Any, name: str | None, place: Place = ()) -> Iterator[tuple[Any, Place]]:
    """The links that the weight `name` meets, in order; for no name, all links."""
    if not isinstance(node, _Branch):
        yield node, place
    elif isinstance(node, Groups) and name is not None:
        index = node.choose(name)
        yield from _leaves(node.children[index], name, (*place, index))
    else:
        for index, child in enumerate(node.children):
            yield from _leaves(child, name, (*place, index))


def route(optimizer: Any, name: str) -> list[Link]:
    """The links of the weight `name`. They are named by class: `adam.`, then `adam_2.`."""
    seen: Counter[str] = Counter()
    links = []
    for leaf, place in _leaves(optimizer, name):
        kind = type(leaf).__name__.lower()
        seen[kind] += 1
        links.append(Link(leaf, place, f"{kind}." if seen[kind] == 1 else f"{kind}_{seen[kind]}."))
    return links


def clip_rounds(optimizer: Any) -> list[Place | None]:
    """For each round of a step, the place of the clip whose global norm it computes.

    The first round checks the raw deltas, so it serves a clip only if that is the first link.
    """
    leaves = list(_leaves(optimizer, None))
    clips = [place for leaf, place in leaves if isinstance(leaf, ClipByGlobalNorm)]
    return [*clips] if leaves[0][1] in clips else [None, *clips]


def rates_at(node: Any, step: int) -> float | dict[str, float] | None:
    """The `lr` of a chain's last link that has one; by pattern, if several groups have one."""
    if isinstance(node, Chain):
        found = (rates_at(child, step) for child in reversed(node.children))
        return next((each for each in found if each is not None), None)
    if isinstance(node, Groups):
        rates: dict[str, float] = {}
        for pattern, child in zip(node.patterns, node.children, strict=True):
            if isinstance(own := rates_at(child, step), dict):
                rates |= {f"{pattern} {inner}": rate for inner, rate in own.items()}
            elif own is not None:
                rates[pattern] = own
        return rates if len(rates) > 1 else next(iter(rates.values()), None)
    try:
        return float(rate_at(node.lr, step))
    except UnseenScheduleError:
        raise
    except Exception:  # a user's link may mean anything by `lr`, and `update` reports real errors
        return None


def is_elementwise(optimizer: Any) -> bool:
    """Whether the optimizer may be given slices of weights."""
    return bool(getattr(optimizer, "elementwise", False))


def can_split(optimizer: Any, names: Iterable[str]) -> bool:
    """Whether it may be given slices of these weights, whatever it does with the tables."""
    with suppress(ValueError):  # a weight that no group takes is reported by `check_optimizer`
        return all(is_elementwise(leaf) for name in names for leaf, _ in _leaves(optimizer, name))
    return False


def check_optimizer(optimizer: Any, dense_names: Iterable[str], tables: Collection[str]) -> None:
    """Refuse an optimizer that cannot train the weights and sparse tables of these names."""
    require_optimizer(optimizer)
    _check_patterns(optimizer, [*dense_names, *tables])
    for name in tables:
        for link in route(optimizer, name):
            require_rowwise(link, name)


def require_rowwise(link: Link, table: str) -> None:
    """Refuse a link that cannot be applied to a few rows alone."""
    if not is_elementwise(link.optimizer) and not isinstance(link.optimizer, RowWiseAdagrad):
        raise ValueError(
            f"{type(link.optimizer).__name__} needs whole weights, but the sparse table {table!r} "
            "is updated a few rows at a time: set elementwise = True on its class if that holds, "
            "or give the table another optimizer with optim.groups"
        )


def _check_patterns(node: Any, names: list[str]) -> None:
    if isinstance(node, Chain):
        for child in node.children:
            _check_patterns(child, names)
    elif isinstance(node, Groups):
        for index, pattern in enumerate(node.patterns):
            taken = [name for name in names if node.choose(name) == index]
            if taken:
                _check_patterns(node.children[index], taken)
            elif not any(fnmatchcase(name, pattern) for name in names):
                shown = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
                raise ValueError(
                    f"the optimizer's group {pattern!r} matches no trainable weight: "
                    f"correct or remove it (the names are {shown})"
                )
            elif pattern != "*":
                raise ValueError(
                    f"earlier patterns take every weight of the optimizer's group {pattern!r}: "
                    "the first match wins, so move it up"
                )
