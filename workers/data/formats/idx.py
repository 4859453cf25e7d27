"""IDX, the format of MNIST: a type code, the sizes of the axes, then big-endian values."""

import re
import struct
from pathlib import Path

import numpy as np

from workers.data.formats.limits import Content, check_shape, unpacked_bytes
from workers.data.formats.table import FileTable, Options, table_of

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: "i2", 0x0C: "i4", 0x0D: "f4", 0x0E: "f8"}


def is_idx(content: Content) -> bool:
    return len(content) >= 4 and content[:2] == b"\0\0" and content[2] in _DTYPES


def read_idx(path: Path, content: Content, options: Options) -> FileTable:
    """The file's array. A file of images brings the labels that lie beside it."""
    name = next((word for word in ("images", "labels") if word in path.name), "data")
    arrays = {name: _parse(path, content)}
    labels = path.with_name(re.sub(r"images(.)idx\d", r"labels\1idx1", path.name))
    if labels != path and labels.exists():
        arrays["labels"] = _parse(labels, unpacked_bytes(labels))
    return table_of(arrays, options)


def _parse(path: Path, content: Content) -> np.ndarray:
    if not is_idx(content) or len(content) < (start := 4 + 4 * content[3]):
        raise ValueError(f"{path.name} has no valid IDX header.")
    dtype = np.dtype(_DTYPES[content[2]])
    shape = struct.unpack_from(f">{content[3]}I", content, 4)
    check_shape(path.name, shape, dtype.itemsize, len(content) - start, exact=True)
    values = np.frombuffer(content, dtype.newbyteorder(">"), offset=start)
    return values.reshape(shape).astype(dtype)
