"""The fixed binary tree over slot numbers, along which deltas are combined.

Float addition is not associative. Adding along one tree, whoever holds which part of it, is what
makes the result independent of the number of workers and of who finished first.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]


@lru_cache(16)  # a worker mostly gets the same slots at every step
def largest_nodes(root: range, slots: tuple[int, ...]) -> tuple[range, ...]:
    """The fewest nodes under `root` that make up `slots`, which are sorted."""
    held = bisect_left(slots, root.stop) - bisect_left(slots, root.start)
    if held == len(root):
        return (root,)
    if not held:
        return ()
    left, right = halves(root)
    return largest_nodes(left, slots) + largest_nodes(right, slots)


@lru_cache(16)
def siblings(root: range, slots: tuple[int, ...]) -> dict[range, range]:
    """For each node whose parent lies within the sorted `slots`, that parent's other half."""
    pairs: dict[range, range] = {}
    nodes = list(largest_nodes(root, slots))
    while nodes:
        if len(node := nodes.pop()) > 1:
            left, right = halves(node)
            pairs |= {left: right, right: left}
            nodes += left, right
    return pairs


class Cover(Generic[T]):
    """Values for disjoint nodes, collected until they cover the root.

    State: those values, and a bit for each slot that none of them covers.
    """

    def __init__(self, root: range) -> None:
        self.nodes: dict[range, T] = {}
        self._root = root
        self._missing = _bits(root)

    @property
    def is_complete(self) -> bool:
        return not self._missing

    def add(self, node: range, value: T) -> None:
        """Take `value` in place of any below it, unless its node is covered already."""
        bits = _bits(node)
        if not (new := self._missing & bits):
            return
        if new != bits:  # nodes overlap only if one is below the other
            self.nodes = {each: x for each, x in self.nodes.items() if each.start not in node}
        self.nodes[node] = value
        self._missing ^= new

    def parts(self, read: Callable[[T], U], combine: Callable[[U, U], U]) -> list[U]:
        """The root's value, or its two halves', so that the last addition can be fused."""
        tops = [self._root] if self._root in self.nodes else halves(self._root)
        return [self._value(node, read, combine) for node in tops]

    def _value(self, node: range, read: Callable[[T], U], combine: Callable[[U, U], U]) -> U:
        if node in self.nodes:
            return read(self.nodes[node])
        left, right = halves(node)
        return combine(self._value(left, read, combine), self._value(right, read, combine))


def _bits(node: range) -> int:
    return (1 << node.stop) - (1 << node.start)
