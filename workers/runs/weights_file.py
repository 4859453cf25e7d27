"""weights.safetensors, streamed from a checkpoint, and the fingerprint of what it holds."""

import hashlib
import json
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from parameter_server.storage.sharding import WeightSpec
from tapes.devices import dtype_named

# The library writes only arrays that are whole in memory, which a large table never is.
_CODES = {"b": "BOOL", "f": "F{}", "i": "I{}", "u": "U{}", "c": "C{}"}


def _code(dtype: np.dtype) -> str:
    return "BF16" if dtype.name == "bfloat16" else _CODES[dtype.kind].format(8 * dtype.itemsize)


_DTYPES = {_code(each): each for each in map(np.dtype, "?efdbhiqBHIQF")}


def _dtype(code: str) -> np.dtype:
    return dtype_named("bfloat16") if code == "BF16" else _DTYPES[code]


class StreamedArray(NamedTuple):
    spec: WeightSpec
    pieces: Iterable[np.ndarray]  # of its flat elements, in order


def write_weights(path: Path, arrays: Mapping[str, StreamedArray]) -> str:
    """Returns their fingerprint."""
    names = sorted(arrays, key=lambda name: (-arrays[name].spec.dtype.itemsize, name))  # to align
    header: dict[str, Any] = {}
    offset = 0
    for name in names:
        spec = arrays[name].spec
        end = offset + spec.nbytes
        header[name] = {
            "dtype": _code(spec.dtype),
            "shape": spec.shape,
            "data_offsets": [offset, end],
        }
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    digest = hashlib.sha256(start := struct.pack("<Q", len(text)) + text)
    with path.open("wb") as file:
        file.write(start)
        for name in names:
            for values in arrays[name].pieces:
                digest.update(data := values.view(np.uint8).data)
                file.write(data)
    return digest.hexdigest()


def fingerprint_of(path: Path) -> str | None:
    """None if there is no such file."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def map_weights(path: Path, mode: Literal["c", "r"] = "c") -> dict[str, np.ndarray]:
    """The file's arrays, read from the disk as they are touched. Writes stay in memory."""
    try:
        data = np.memmap(path, np.uint8, mode).view(np.ndarray)
        start = 8 + int(data[:8].view("<u8")[0])
        return {
            name: data[start:][slice(*entry["data_offsets"])]
            .view(_dtype(entry["dtype"]))
            .reshape(entry["shape"])
            for name, entry in json.loads(data[8:start].tobytes()).items()
        }
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} is missing. Resume the run to write it again.") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged. Resume the run to write it again.") from error
