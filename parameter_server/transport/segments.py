"""Shared memory that has no name, so nothing is left of it however its processes end.

A segment is an unlinked file in /dev/shm. Another process of the same user opens it through its
creator's /proc entry.
"""

import logging
import os
import tempfile
import weakref
from typing import TypeAlias

import numpy as np

from parameter_server.transport import huge_pages

Name: TypeAlias = list[int]  # pid, file descriptor, inode

_FOLDER = "/dev/shm"
_names: dict[int, Name] = {}  # by the id of a segment's array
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
        segment = huge_pages.create(file.fileno(), nbytes)
    except OSError as error:
        logging.getLogger("tapefleet").warning(
            "%.1f MB of shared memory cannot be had (%s), so they are copied, which is slower.",
            *(nbytes / 1e6, error.strerror),
        )
        return np.zeros(nbytes, np.uint8)
    weakref.finalize(segment, file.close)
    return _named(segment, [os.getpid(), file.fileno(), os.fstat(file.fileno()).st_ino])


def attach(name: Name, *, writable: bool = False) -> np.ndarray:
    """Raises OSError if its creator has released it."""
    pid, descriptor, inode = name
    if (segment := _attached.get((inode, writable))) is None:
        opened = os.open(f"/proc/{pid}/fd/{descriptor}", os.O_RDWR if writable else os.O_RDONLY)
        try:
            if os.fstat(opened).st_ino != inode:
                raise FileNotFoundError(f"Process {pid} no longer has that shared memory.")
            segment = huge_pages.open_whole(opened, writable=writable)
        finally:
            os.close(opened)
        _attached[inode, writable] = _named(segment, name)
    return segment


def locate(array: np.ndarray) -> tuple[Name, int] | None:
    """The segment that a view lies in, and its offset there."""
    segment = array.base if isinstance(array.base, np.ndarray) else array
    if (name := _names.get(id(segment))) is None or not array.flags.c_contiguous:
        return None
    return name, _address(array) - _address(segment)


def _named(segment: np.ndarray, name: Name) -> np.ndarray:
    _names[id(segment)] = name
    weakref.finalize(segment, _names.pop, id(segment))
    return segment


def _address(array: np.ndarray) -> int:
    return int(array.__array_interface__["data"][0])
