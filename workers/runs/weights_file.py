"""weights.safetensors, streamed from a checkpoint, and the fingerprint of what it holds."""

import hashlib
import json
import math
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from parameter_server.storage.checkpoints import Checkpoint

# The library writes only arrays that are whole in memory, which a large table never is.
_CODES = {"b": "BOOL", "f": "F{}", "i": "I{}", "u": "U{}"}


def _code(dtype: np.dtype) -> str:
    return _CODES[dtype.kind].format(8 * dtype.itemsize)


def write_weights(path: Path, checkpoint: Checkpoint, keys: Mapping[str, str]) -> str:
    """Write the checkpoint's array `keys[name]` under each name, and return their fingerprint."""
    dtypes = {name: np.dtype(checkpoint.arrays[key]["dtype"]) for name, key in keys.items()}
    names = sorted(keys, key=lambda name: (-dtypes[name].itemsize, name))  # so each is aligned
    header: dict[str, Any] = {}
    offset = 0
    for name in names:
        shape = checkpoint.arrays[keys[name]]["shape"]
        end = offset + math.prod(shape) * dtypes[name].itemsize
        header[name] = {"dtype": _code(dtypes[name]), "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256(start := struct.pack("<Q", len(text)) + text)
    with path.open("wb") as file:
        file.write(start)
        for name in names:
            for chunk in checkpoint.chunks(keys[name]):
                digest.update(chunk.values.data)
                file.write(chunk.values.data)
    return digest.hexdigest()


def fingerprint_of(path: Path) -> str | None:
    """None if there is no such file."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def map_weights(path: Path, mode: Literal["c", "r"] = "c") -> dict[str, np.ndarray]:
    """The file's arrays, read from the disk as they are touched. Writes stay in memory."""
    dtypes = {_code(np.dtype(char)): np.dtype(char) for char in "?efdbhiqBHIQ"}
    try:
        data = np.memmap(path, np.uint8, mode).view(np.ndarray)
        start = 8 + int(data[:8].view("<u8")[0])
        return {
            name: data[start:][slice(*entry["data_offsets"])]
            .view(dtypes[entry["dtype"]])
            .reshape(entry["shape"])
            for name, entry in json.loads(data[8:start].tobytes()).items()
        }
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} is missing. Resume the run to write it again.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged. Resume the run to write it again.") from error
