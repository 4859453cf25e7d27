"""NumPy's own formats. Each header is checked against the file's size before it is used."""

import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from workers.data.formats.limits import MEBIBYTE, check_expansion, check_shape
from workers.data.formats.table import FileTable, Options, table_of

_LONGEST_HEADER = 4 * MEBIBYTE  # NumPy's own limit leaves room for only some 500 fields


def array_files(folder: Path) -> list[Path]:
    """The folder's .npy files, without the hidden `._` files that macOS leaves on other disks."""
    files = (file for file in folder.iterdir() if not file.name.startswith("."))
    return sorted(file for file in files if file.suffix.lower() == ".npy")


def read_folder(folder: Path, options: Options) -> FileTable:
    if not (files := array_files(folder)):
        raise ValueError("The folder has no .npy files. For any other format, name the file.")
    return table_of({file.stem: _map(file) for file in files}, options)


def read_npy(path: Path, options: Options) -> FileTable:
    array = _map(path)
    fields = array.dtype.names
    return table_of({f: array[f] for f in fields} if fields else {path.stem: array}, options)


def read_npz(path: Path, options: Options) -> FileTable:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if not members:
                raise ValueError(
                    "It is a zip archive without .npy arrays. Save a workbook as CSV, and unpack "
                    "any other archive."
                )
            check_expansion(path.stat().st_size, sum(member.file_size for member in members))
            arrays = {member.filename[:-4]: _unpack(archive, member) for member in members}
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise ValueError(f"The archive is damaged, cut short or locked ({error}).") from error
    return table_of(arrays, options)


def _map(path: Path) -> np.ndarray:
    with path.open("rb") as stream:
        _check_header(stream, path.name, path.stat().st_size)
    array: np.ndarray = np.load(path, "r", allow_pickle=False, max_header_size=_LONGEST_HEADER)
    return array


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(member) as stream:
        _check_header(stream, member.filename, member.file_size)
        stream.seek(0)
        return npy.read_array(stream, allow_pickle=False, max_header_size=_LONGEST_HEADER)


def _check_header(stream: IO[bytes], name: str, size: int) -> None:
    try:
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream, _LONGEST_HEADER)
    except (ValueError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise ValueError(f"{name} has no valid .npy header ({error}).") from error
    if dtype.hasobject:
        raise ValueError(
            f"{name} holds pickled Python objects, which can run code and are never loaded. "
            "Save numbers, or text with array.astype(str)."
        )
    check_shape(name, shape, max(dtype.itemsize, 1), size - stream.tell(), exact=False)
