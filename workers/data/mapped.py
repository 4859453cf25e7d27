"""Memory-mapped arrays that travel to other processes as their paths."""

import mmap
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, Literal
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from workers.data.formats.limits import memory_limit

# Views of one file share a map, as each map takes a file descriptor.
_OPEN_FILES: WeakValueDictionary[tuple[str, int, int, str], NDArray[np.uint8]] = (
    WeakValueDictionary()
)


class MappedArray:
    """A view of a file, pickled as its place there. State: `_view`, reopened at the first read."""

    def __init__(self, view: np.ndarray, path: str, offset: int) -> None:
        self.path, self.file_size, self.offset = path, os.path.getsize(path), offset
        self.shape, self.dtype, self.strides = view.shape, view.dtype, view.strides
        self.is_writable = view.flags.writeable
        self._view: np.ndarray | None = view

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_view": None}

    def open(self, kind: type[np.ndarray] = np.ndarray) -> np.ndarray:
        """The array. Where it was reopened, writes stay in the process and never reach the file."""
        if self._view is None:
            whole = self._map_file("c" if self.is_writable else "r")
            self._view = np.ndarray(self.shape, self.dtype, whole, self.offset, self.strides)
        return self._view.view(kind)

    def _map_file(self, mode: Literal["r", "c"]) -> NDArray[np.uint8]:
        key = (self.path, self._check_file().st_ino, self.file_size, mode)
        if (whole := _OPEN_FILES.get(key)) is None:
            try:
                whole = _OPEN_FILES[key] = np.memmap(self.path, np.uint8, mode)
            except OSError:
                if mode == "r":
                    raise
                return self._map_file("r")  # Linux refuses a private map larger than its memory
        return whole

    def _check_file(self) -> os.stat_result:
        node = socket.gethostname()
        if not os.path.exists(self.path):
            raise FileNotFoundError(
                f"{self.path} does not exist on {node}. Memory-mapped data is not sent to workers: "
                "put it at this path on every node, or load it into memory with np.array()."
            )
        if (status := os.stat(self.path)).st_size != self.file_size:
            raise ValueError(
                f"{self.path} has {status.st_size:,} bytes on {node}, but had {self.file_size:,} "
                "when the job was made. Every node needs the same file, unchanged during the run."
            )
        return status


def mapped_column(column: np.ndarray) -> MappedArray | None:
    """A column's place in its file, if it is an `np.memmap` or an ordinary view of one."""
    *_, root = takewhile(lambda owner: isinstance(owner, np.ndarray), owners(column))
    return _locate(column) if isinstance(root, np.memmap) else None


def reduce_mapped(value: Any, *, across_nodes: bool = False) -> Any:
    """How to pickle a view of a mapped file without loading it; NotImplemented for anything else.

    It goes as its path. Other nodes may lack the file, so `across_nodes` sends the contents, as a
    buffer beside the pickle, unless they are too large for memory.
    """
    kind = type(value)
    if kind is np.ma.MaskedArray and _locate(value.data):
        return kind, (value.data, value.mask, None, False, True, 0, value.fill_value)
    if kind not in (np.ndarray, np.memmap, np.recarray) or (mapped := _locate(value)) is None:
        return NotImplemented
    if not across_nodes or value.nbytes > memory_limit():
        return MappedArray.open, (mapped, kind)
    if kind is np.ndarray:
        return NotImplemented
    return _received, (np.asarray(value), kind, mapped.is_writable)


def _received(array: np.ndarray, kind: type[np.ndarray], is_writable: bool) -> np.ndarray:
    return (array.copy("K") if is_writable else array).view(kind)


def owners(view: Any) -> Iterator[Any]:
    """An array, and each object in turn whose memory it borrows."""
    while view is not None:
        yield view
        view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)


def _locate(view: np.ndarray) -> MappedArray | None:
    """None unless another process that opened the file would find the same bytes."""
    *holders, memory = owners(view)
    if not view.size or not isinstance(memory, mmap.mmap):
        return None
    content, holder = np.frombuffer(memory, np.uint8), holders[-1]
    # Only an np.memmap records its mode, its file's name and its offset in the file.
    is_memmap = isinstance(holder, np.memmap) and holder.offset is not None
    # A copy-on-write map may hold changes that its file lacks.
    if holder.mode == "c" if is_memmap else content.flags.writeable:
        return None
    path = _path_of(content, holder.filename and str(holder.filename) if is_memmap else None)
    if path is None or not os.path.isfile(path):
        return None
    if is_memmap:
        return MappedArray(view, path, holder.offset + view.ctypes.data - holder.ctypes.data)
    is_whole_file = content.size == os.path.getsize(path)
    offset = view.ctypes.data - content.ctypes.data
    return MappedArray(view, path, offset) if is_whole_file else None


def _path_of(content: NDArray[np.uint8], filename: str | None) -> str | None:
    """The name of a map's file, unless the file was deleted or replaced after it was mapped."""
    start, size = content.ctypes.data, content.size + -content.size % mmap.PAGESIZE
    with suppress(OSError):  # only Linux tells
        current = os.readlink(f"/proc/self/map_files/{start:x}-{start + size:x}")
        # The user's name for it may be a link that leads to the right place on each node.
        if filename is None or os.path.realpath(filename) != current:
            return None if current.endswith(" (deleted)") else current
    return filename
