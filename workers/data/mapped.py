"""Memory-mapped arrays that travel to other processes as their paths."""

import mmap
import os
import socket
from contextlib import suppress
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from workers.data.formats.limits import memory_limit

# Views of one file share a map, as each map takes a file descriptor.
_OPEN_FILES: WeakValueDictionary[tuple[str, int, int, str], NDArray[np.uint8]] = (
    WeakValueDictionary()
)


class MappedArray:
    """A view of a file. It pickles as its place in the file and is reopened when first read."""

    def __init__(self, view: NDArray[Any], path: str, offset: int) -> None:
        self.path, self.file_size, self.offset = path, os.path.getsize(path), offset
        self.shape, self.dtype, self.strides = view.shape, view.dtype, view.strides
        self.is_writable = view.flags.writeable
        self._view: NDArray[Any] | None = view

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_view": None}

    def open(self, kind: type[NDArray[Any]] = np.ndarray) -> NDArray[Any]:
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


def mapped_column(column: NDArray[Any]) -> MappedArray | None:
    """A column's place in its file, if it is an `np.memmap` or an ordinary view of one."""
    root = column
    while isinstance(root.base, np.ndarray):
        root = root.base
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


def _received(array: NDArray[Any], kind: type[NDArray[Any]], is_writable: bool) -> NDArray[Any]:
    return (array.copy("K") if is_writable else array).view(kind)


def _locate(view: NDArray[Any]) -> MappedArray | None:
    """None unless another process that opened the file would find the same bytes."""
    if not view.size or (found := _map_behind(view)) is None:
        return None
    path = _path_of(found)
    if path is None or not os.path.isfile(path):
        return None
    is_whole_file = found.size == os.path.getsize(path)
    start = 0 if found.file_offset is None and is_whole_file else found.file_offset
    if start is None:
        return None
    return MappedArray(view, path, start + view.ctypes.data - found.address)


class _Map(NamedTuple):
    address: int
    size: int
    file_offset: int | None  # only an np.memmap records this and the file's name
    filename: str | None


def _map_behind(view: NDArray[Any]) -> _Map | None:
    holder: Any = None
    owner: Any = view
    while not isinstance(owner, mmap.mmap):
        base = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
        if base is None:
            return None
        holder, owner = owner, base
    content = np.frombuffer(owner, np.uint8)
    address, size = content.ctypes.data, len(owner)
    # A copy-on-write map may hold changes that its file lacks. Only an np.memmap tells its mode.
    if not isinstance(holder, np.memmap) or holder.offset is None:
        return None if content.flags.writeable else _Map(address, size, None, None)
    if holder.mode == "c":
        return None
    file_offset = holder.offset - (holder.ctypes.data - address)
    return _Map(address, size, file_offset, holder.filename and str(holder.filename))


def _path_of(found: _Map) -> str | None:
    """The file's name, unless the file was deleted or replaced after it was mapped."""
    end = found.address + found.size + -found.size % mmap.PAGESIZE
    with suppress(OSError):  # only Linux tells
        current = os.readlink(f"/proc/self/map_files/{found.address:x}-{end:x}")
        # The user's name for it may be a link that leads to the right place on each node.
        if found.filename is None or os.path.realpath(found.filename) != current:
            return None if current.endswith(" (deleted)") else current
    return found.filename
