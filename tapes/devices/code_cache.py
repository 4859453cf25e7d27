"""Compiled code on disk, made once for a machine however many processes ask for it at once.

An entry's name holds a hash of everything that its code depends on, so it is never stale and any
copy of the package may use it. A cache that cannot be read, written or locked only costs time.
"""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

WAIT_SECONDS = 30.0  # for another process's compilation, after which that process counts as frozen
_UNUSED_SECONDS = 60 * 24 * 3600  # after which an entry is deleted
_DIGEST_BYTES = hashlib.sha256().digest_size
_LOCKS = "locks"


def folders() -> list[Path]:
    """Every entry goes to each of these that can be written.

    The user's outlives a copy of the package that a cluster has unpacked for one job. The
    package's own serves a container's image, or an installation that others may only read.
    """
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "tapefleet")]
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    found = [Path(users, "tapefleet"), Path(__file__).with_name("__pycache__") / "tapefleet"]
    return found if any(map(_is_writable, found)) else found + _temporary_folder()


def read(name: str) -> bytes | None:
    for path in (folder / name for folder in folders()):
        with suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(code := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                with suppress(OSError):
                    os.utime(path)  # marks it as in use
                return code
    return None


def write(name: str, code: bytes) -> None:
    """Not atomic: the checksum exposes an entry that is half written, as it does a damaged one."""
    for folder in folders():
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(hashlib.sha256(code).digest() + code)
            _delete_unused(folder)


@contextmanager
def claim(name: str) -> Iterator[bytes | None]:
    """Gives the entry; or None, and then others wait while the block compiles and writes it.

    Claims nest as kernels call each other, which is one order for all processes, so they cannot
    deadlock. The system frees the lock of a process that dies.
    """
    with ExitStack() as held:
        code = read(name)
        if code is None and (locks := _lock_folder()):
            import filelock

            path = locks / name
            with suppress(OSError, NotImplementedError):  # a timeout, or no locks on this disk
                locks.mkdir(parents=True, exist_ok=True)
                held.enter_context(filelock.FileLock(path).acquire(WAIT_SECONDS, 0.02))
                held.callback(_delete, path)
            code = read(name)
        yield code


def is_compiling(since: float) -> bool:
    """Whether a process of this machine is compiling an entry that it claimed after that time."""
    with suppress(OSError):
        locks = _lock_folder()
        return bool(locks and any(path.stat().st_mtime >= since for path in locks.iterdir()))
    return False


def _lock_folder() -> Path | None:
    return next((folder / _LOCKS for folder in folders() if _is_writable(folder)), None)


def _is_writable(folder: Path) -> bool:
    """Whether it, or the nearest folder above it that exists, takes new files."""
    existing = next(filter(os.path.exists, (folder, *folder.parents)), folder)
    return os.path.isdir(existing) and os.access(existing, os.W_OK)


def _temporary_folder() -> list[Path]:
    """Entries are run as code, so a folder that anyone else could have written to is refused."""
    with suppress(OSError):
        folder = Path(tempfile.gettempdir(), f"tapefleet_cache_{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
        if (status := folder.lstat()).st_uid == os.getuid() and not status.st_mode & 0o077:
            return [folder]
    return []


def _delete_unused(folder: Path) -> None:
    for entry in os.scandir(folder):
        if entry.is_file() and entry.stat().st_mtime < time.time() - _UNUSED_SECONDS:
            _delete(entry.path)


def _delete(path: str | Path) -> None:
    with suppress(OSError):
        os.unlink(path)
