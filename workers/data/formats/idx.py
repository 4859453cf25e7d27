"""IDX, the format of MNIST: a type code, the sizes of the axes, then big-endian values."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workers.data.datasets import Arrays
from workers.data.formats.limits import Content, unpacked_bytes

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}


def is_idx(content: Content) -> bool:
    return len(content) >= 4 and content[:2] == b"\0\0" and content[2] in _DTYPES


def read_idx(path: Path, content: Content) -> Arrays:
    """The file's array. A file of images brings the labels that lie beside it."""
    name = next((word for word in ("images", "labels") if word in path.name), "data")
    arrays = {name: _parse(path, content)}
    labels = path.with_name(re.sub(r"images(.)idx\d", r"labels\1idx1", path.name))
    if labels != path and labels.exists():
        arrays["labels"] = _parse(labels, unpacked_bytes(labels))
    return arrays


def _parse(path: Path, content: Content) -> NDArray[Any]:
    if not is_idx(content) or len(content) < (start := 4 + 4 * content[3]):
        raise ValueError(f"{path.name} has no valid IDX header.")
    dtype = np.dtype(_DTYPES[content[2]])
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    claimed, present = math.prod(shape) * dtype.itemsize, len(content) - start
    if claimed != present:
        raise ValueError(
            f"{path.name} claims the shape {shape}, {claimed:,} bytes, but holds {present:,}. "
            "It is damaged or cut short."
        )
    return (
        np.frombuffer(content, dtype.newbyteorder(">"), offset=start).reshape(shape).astype(dtype)
    )
