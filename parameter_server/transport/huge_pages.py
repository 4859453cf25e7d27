"""Mapping a shared file in huge pages, which Linux does only at an aligned address, and if asked.

In small pages, each of a table's scattered rows costs a walk through the page tables.
"""

import ctypes
import errno
import mmap
import os
from functools import cache
from typing import Any

import numpy as np

_HUGE = 2 << 20
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25


def create(descriptor: int, nbytes: int) -> np.ndarray:
    """Give an empty file that many zeros. Where Linux has no huge pages, they are in small ones."""
    room = os.statvfs(descriptor)
    if room.f_blocks and nbytes > room.f_bavail * room.f_frsize:  # or it would fill up, then fail
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.ftruncate(descriptor, nbytes)
    array = _map(descriptor, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED)
    for start in range(0, nbytes, _HUGE):  # a huge page grows from at least one small one
        os.posix_fallocate(descriptor, start, 1)
    _libc().madvise(*_span(array), _MADV_COLLAPSE)
    os.posix_fallocate(descriptor, 0, nbytes)  # fail now, not with SIGBUS at a write
    return array


def open_whole(descriptor: int, *, writable: bool) -> np.ndarray:
    """Mapped in one go, as a table's rows would each take a page fault."""
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    return _map(descriptor, protection, mmap.MAP_SHARED | mmap.MAP_POPULATE)


def _map(descriptor: int, protection: int, flags: int) -> np.ndarray:
    """Python's mmap takes no address. So the file is mapped over a larger, anonymous mapping."""
    nbytes = os.fstat(descriptor).st_size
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
