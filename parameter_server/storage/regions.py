"""Memory that grows without ever holding its contents twice."""

import mmap
from contextlib import suppress
from typing import Protocol

import numpy as np

_BLOCK = 2 << 20


class Region(Protocol):
    def grow(self, nbytes: int) -> np.ndarray:
        """At least that many bytes: those so far, then zeros. Earlier arrays are not to be used."""


class PrivateRegion(Region):
    """A page costs nothing until it is written, so this doubles, and frees each block it has moved.

    State: the mapping.
    """

    def __init__(self) -> None:
        self._map: mmap.mmap | None = None

    def grow(self, nbytes: int) -> np.ndarray:
        old, size = self._map, len(self._map or b"")
        if old is not None and nbytes <= size:
            return np.frombuffer(old, np.uint8)
        self._map = mmap.mmap(-1, max(nbytes, 2 * size, mmap.PAGESIZE), mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):  # only Linux has huge pages
            self._map.madvise(mmap.MADV_HUGEPAGE)
        new = np.frombuffer(self._map, np.uint8)
        for start in range(0, size, _BLOCK) if old else ():
            assert old
            block = np.frombuffer(old, np.uint8)[start : start + _BLOCK]
            if block.any():
                new[start : start + len(block)] = block
            old.madvise(mmap.MADV_DONTNEED, start, len(block))
        return new


class GrowingArray:
    """State: `array`, with all the rows that its region has room for."""

    def __init__(self, like: np.ndarray, region: Region | None = None) -> None:
        """It starts with a copy of `like`."""
        self.array, self._region = like[:0], region or PrivateRegion()
        self.reserve(len(like))[: len(like)] = like

    def reserve(self, length: int) -> np.ndarray:
        """The first `length` rows."""
        if length > len(self.array):
            dtype, shape = self.array.dtype, self.array.shape[1:]
            row_bytes = dtype.itemsize * int(np.prod(shape))
            memory = self._region.grow(length * row_bytes)
            self.array = np.ndarray((len(memory) // row_bytes, *shape), dtype, memory)
        return self.array[:length]
