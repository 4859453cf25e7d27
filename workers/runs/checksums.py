"""Checksums of arrays, taken a block at a time so that none is copied whole."""

import math
import mmap
import zlib
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from workers.data.mapped import owners

_BLOCK_BYTES = 1 << 20
_EXACT = {str, bytes, int, float, bool, type(None)}


def checksum(array: np.ndarray, so_far: int = 0) -> int:
    """The CRC-32 of the array's bytes in C order, or of the values of its objects."""
    for block in _blocks(array):
        if array.dtype.hasobject:
            data: Any = _stable_repr(block.reshape(-1).tolist()).encode(errors="backslashreplace")
        else:
            data = np.ascontiguousarray(block).reshape(-1).view(np.uint8).data
        so_far = zlib.crc32(data, so_far)
    return so_far


def is_mapped(array: Any) -> bool:
    """Whether reading all of it would load a file."""
    return any(isinstance(each, mmap.mmap) for each in owners(array))


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    # An object takes far more room than its pointer.
    most = 1024 if array.dtype.hasobject else max(_BLOCK_BYTES // max(array.itemsize, 1), 1)
    if array.size <= most:
        yield array
    elif rows := most // math.prod(array.shape[1:]):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        yield from (block for row in array for block in _blocks(row))


def _stable_repr(value: Any, depth: int = 8) -> str:
    """A repr that is the same in every process. An unknown object gives only its class."""
    match value:
        case np.ndarray():
            return f"{value.dtype}{value.shape}{checksum(value)}"
        case np.generic():
            return _stable_repr(value.item(), depth)
        case (
            None | str() | bytes() | Number() | date() | time() | timedelta() | PurePath() | UUID()
        ):
            return repr(value) if type(value) in _EXACT else str(value)
        case list() | tuple() if _EXACT.issuperset(map(type, value)):
            return repr(list(value))
        case list() | tuple() if depth:
            return f"[{', '.join(_stable_repr(each, depth - 1) for each in value)}]"
        case Mapping() | set() | frozenset() if depth:
            items = value.items() if isinstance(value, Mapping) else value
            return f"{{{', '.join(sorted(_stable_repr(each, depth - 1) for each in items))}}}"
    return type(value).__name__
