"""Sizes past which a file is refused, before the memory for it is taken."""

import gzip
import io
import math
import mmap
import zlib
from pathlib import Path

from tapes.devices import cgroups

Content = bytes | mmap.mmap

MEBIBYTE = 2**20
MOST_COLUMNS = 100_000
LONGEST_FIELD = 16 * MEBIBYTE
GREATEST_EXPANSION = 250
ALWAYS_UNPACKED = 256 * MEBIBYTE


def memory_limit() -> int:
    """The most bytes of data that are loaded."""
    import psutil

    return int(min(psutil.virtual_memory().total, cgroups.memory_limit())) // 2


def check_memory(size: int) -> None:
    if size > (limit := memory_limit()):
        raise ValueError(
            f"It holds {size // MEBIBYTE:,} MiB or more, and the limit is half of this machine's "
            f"memory, {limit // MEBIBYTE:,} MiB. A folder of .npy files can be of any size."
        )


def check_expansion(packed: int, unpacked: int) -> None:
    if unpacked > max(ALWAYS_UNPACKED, GREATEST_EXPANSION * packed):
        raise ValueError(
            f"It unpacks to over {GREATEST_EXPANSION} times its size, which is the limit, as a "
            "compression bomb does. If it is sound, save it uncompressed."
        )
    check_memory(unpacked)


def check_width(columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise ValueError(
            f"It has {columns:,} columns, and the limit is {MOST_COLUMNS:,}. "
            "Save data this wide as a matrix, in an .npz or .npy file."
        )


def check_shape(name: str, shape: tuple[int, ...], itemsize: int, size: int, exact: bool) -> None:
    """Refuse a header whose shape needs more than `size` bytes or, if `exact`, fewer."""
    if not (size if exact else 0) <= (claimed := math.prod(shape) * itemsize) <= size:
        raise ValueError(
            f"{name} claims the shape {shape}, {claimed:,} bytes, but holds {size:,}. "
            "It is damaged or cut short."
        )


def unpacked_bytes(path: Path) -> Content:
    """The content of a file, which may be gzipped."""
    check_memory(size := path.stat().st_size)
    with path.open("rb") as file:
        # Mapping spares a large file a copy, which no other core could help with.
        is_large = size > MEBIBYTE
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if is_large else file.read()
    if content[:2] != b"\x1f\x8b":
        return content
    packed, unpacked = io.BytesIO(content), io.BytesIO()
    try:
        with gzip.open(packed) as stream:
            while unpacked.write(stream.read(8 * MEBIBYTE)):
                check_expansion(packed.tell(), unpacked.tell())
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"The gzip data is damaged or cut short ({error}).") from error
    return unpacked.getvalue()
