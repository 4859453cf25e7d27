"""Shared memory that has no name, so nothing is left of it however its processes end.

A segment is an unlinked file in /dev/shm. Another process of the same user opens it through its
creator's /proc entry. It is mapped in huge pages, which Linux does only at an aligned address, and
if asked. In small pages, each of a table's scattered rows costs a walk through the page tables.
"""

import ctypes
import errno
import logging
import mmap
import os
import tempfile
import weakref
from functools import cache
from typing import Any, TypeAlias

import numpy as np

Name: TypeAlias = list[int]  # pid, file descriptor, inode

_FOLDER = "/dev/shm"
_HUGE = 2 << 20
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25
_segments: dict[int, tuple[Name, int]] = {}  # the name and the address, by the id of the array
_attached: weakref.WeakValueDictionary[tuple[int, bool], np.ndarray] = weakref.WeakValueDictionary()


def shortage(nbytes: int) -> str | None:
    """Why `nbytes` of shared memory are not available, or None if they are."""
    if not (os.access(_FOLDER, os.W_OK) and os.path.isdir("/proc/self/fd")):
        return f"this system has no {_FOLDER} and /proc"
    room = os.statvfs(_FOLDER)
    if (free := room.f_bavail * room.f_frsize) < nbytes:
        return (
            f"{_FOLDER} has {free / 1e6:,.1f} MB free and {nbytes / 1e6:,.1f} MB are needed "
            "(in Docker, raise --shm-size)"
        )
    return None


def allocate(nbytes: int) -> np.ndarray:
    """Zeroed bytes: shared if there is room, or else private, in which case sending copies them."""
    if not nbytes:
        return np.zeros(0, np.uint8)
    try:
        file = tempfile.TemporaryFile(dir=_FOLDER)  # noqa: SIM115 (it is closed with its array)
        segment = _create(file.fileno(), nbytes)
    except OSError as error:
        logging.getLogger("tapefleet").warning(
            "%.1f MB of shared memory cannot be had (%s), so they are copied, which is slower.",
            *(nbytes / 1e6, error.strerror),
        )
        return np.zeros(nbytes, np.uint8)
    weakref.finalize(segment, file.close)
    return _named(segment, [os.getpid(), file.fileno(), os.fstat(file.fileno()).st_ino])


class GrowingSegment:
    """A `Region` that others can attach. No size is known ahead, so /dev/shm's does not limit it.

    State: its file, which is made longer and mapped anew, so that nothing is copied.
    """

    def __init__(self) -> None:
        self._descriptor = os.memfd_create("tapefleet")
        weakref.finalize(self, os.close, self._descriptor)

    def grow(self, nbytes: int) -> np.ndarray:
        file = os.fstat(self._descriptor)
        nbytes += -nbytes % (_HUGE if nbytes > 8 * _HUGE else mmap.PAGESIZE)
        segment = _create(self._descriptor, max(nbytes, file.st_size + mmap.PAGESIZE), file.st_size)
        return _named(segment, [os.getpid(), self._descriptor, file.st_ino])


def attach(name: Name, *, writable: bool = False) -> np.ndarray:
    """Raises OSError if its creator has released it."""
    if (segment := _attached.get((name[-1], writable))) is None:
        segment = _attached[name[-1], writable] = _named(attach_anew(name, writable=writable), name)
    return segment


def attach_anew(name: Name, *, writable: bool = False) -> np.ndarray:
    """A mapping of its own, of all that the segment has grown to."""
    pid, descriptor, inode = name
    opened = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR if writable else os.O_RDONLY)
    try:
        if os.fstat(opened).st_ino != inode:
            raise FileNotFoundError(f"Process {pid} no longer has that shared memory.")
        # In one go, as a table's rows would each take a page fault.
        return _map(opened, mmap.MAP_SHARED | mmap.MAP_POPULATE, writable=writable)
    finally:
        os.close(opened)


def locate(array: np.ndarray) -> list[Any] | None:
    """The name of the segment that a view lies in, and its offset there."""
    segment = array.base if isinstance(array.base, np.ndarray) else array
    if (known := _segments.get(id(segment))) is None or not array.flags.c_contiguous:
        return None
    name, start = known
    return [name, 0 if array.nbytes in (0, segment.nbytes) else _address(array) - start]


def _named(segment: np.ndarray, name: Name) -> np.ndarray:
    _segments[id(segment)] = name, _address(segment)
    weakref.finalize(segment, _segments.pop, id(segment))
    return segment


def _address(array: np.ndarray) -> int:
    if array.flags.writeable:  # far quicker than NumPy's ways
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    return array.ctypes.data


def _create(descriptor: int, nbytes: int, held: int = 0) -> np.ndarray:
    """Fill a file of `held` bytes up with zeros, in huge pages where Linux has them."""
    room = os.statvfs(descriptor)
    if room.f_blocks and nbytes > room.f_bavail * room.f_frsize:  # or it would fill up, then fail
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.ftruncate(descriptor, nbytes)
    array = _map(descriptor, mmap.MAP_SHARED, writable=True)
    for start in range(
        held - held % _HUGE, nbytes, _HUGE
    ):  # a huge page grows from at least one small one
        os.posix_fallocate(descriptor, start, 1)
    _libc().madvise(*_span(array), _MADV_COLLAPSE)
    os.posix_fallocate(descriptor, held, nbytes - held)  # fail now, not with SIGBUS at a write
    return array


def _map(descriptor: int, flags: int, *, writable: bool) -> np.ndarray:
    """Python's mmap takes no address. So the file is mapped over a larger, anonymous mapping."""
    nbytes = os.fstat(descriptor).st_size
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    if nbytes < _HUGE:
        return np.frombuffer(mmap.mmap(descriptor, nbytes, flags, protection), np.uint8)
    # Unmapping that one unmaps the file too.
    # A private mapping that can be written to would count against the limits on memory.
    room = mmap.mmap(-1, nbytes + _HUGE, mmap.MAP_SHARED | _MAP_NORESERVE, protection)
    padding = -np.frombuffer(room, np.uint8).ctypes.data % _HUGE
    array = np.frombuffer(room, np.uint8, nbytes, padding)
    flags |= _MAP_FIXED
    if _libc().mmap(*_span(array), protection, flags, descriptor, ctypes.c_long()) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return array


def _span(array: np.ndarray) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    return libc
