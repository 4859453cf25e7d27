"""The arrays that a traced call did not make: its arguments, weights, buffers and constants."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tapes.compiler.trees import leaves

_MOST_CHECKED_BYTES = 4 << 20


class OuterMemory:
    """No step may write to it: a replay could not do so just once, nor start it afresh.

    State: each array's memory with its owner, if any; and a checksum for each use of a constant.
    """

    def __init__(self) -> None:
        self._bases: dict[int, tuple[Any, Any]] = {}
        self._uses: list[tuple[Any, int, str]] = []

    def add(self, tree: Any, owner: Any = None) -> None:
        for base in _bases_in(tree):
            self._bases.setdefault(id(base), (base, owner))

    def add_constant(self, array: Any, line: str) -> None:
        self.add(array)
        if array.nbytes <= _MOST_CHECKED_BYTES:
            self._uses.append((array, zlib.crc32(array.tobytes()), line))

    def holds(self, array: Any) -> bool:
        return any(id(base) in self._bases for base in _bases_in(array))

    def owners_of(self, tree: Any) -> Iterator[int]:
        """The ids of the weights and modules whose memory these arrays share."""
        return (id(self._bases[id(base)][1]) for base in _bases_in(tree) if id(base) in self._bases)

    def overwritten(self) -> str | None:
        """A line that used a constant which has changed since."""
        changed = (line for array, crc, line in self._uses if zlib.crc32(array.tobytes()) != crc)
        return next(changed, None)


def _bases_in(tree: Any) -> Iterator[Any]:
    for array in leaves(tree):
        if isinstance(array, np.ndarray):
            while isinstance(array.base, np.ndarray):
                array = array.base
            yield array
