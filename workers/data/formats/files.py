"""From a path to its columns. The content, not the extension, tells the format."""

import os
import pkgutil
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from workers.data.columns import Arrays
from workers.data.formats.idx import is_idx, read_idx
from workers.data.formats.limits import unpacked_bytes
from workers.data.formats.npy import read_folder
from workers.data.formats.table import FileTable, Options
from workers.system.urls import local_copy, locate

# The bytes that a file starts with, and its reader in this package. To add a format, write a module
# with a function `(path: Path, options: Options) -> FileTable` and list it here. It is imported
# only when a file needs it, and raises ValueError for bad content.
READERS = {
    b"\x93NUMPY": "npy:read_npy",
    b"PK\x03\x04": "npy:read_npz",
    b"PK\x05\x06": "npy:read_npz",  # an empty archive
    b"PAR1\x15": "parquet:read_parquet",
}
_FLAG = re.compile(r" --(delimiter|encoding|decimal|date-order|header-line|missing|text|ignore)\b")
_NOT_READ = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, which can run code",
    (b"\xd0\xcf\x11\xe0",): "an Excel workbook",
    (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed with something other than gzip",
    tuple(READERS): "a binary table inside a gzip file or a pipe",
    (b"[{", b'{"', b"[\n", b"{\n"): "JSON",
}


def read(
    path: str | os.PathLike[str],
    *,
    delimiter: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    header_line: int | None = None,
    missing: Sequence[str] = (),
    text: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Arrays:
    """The columns of a CSV, TSV, Parquet, .npz, .npy or IDX file, or of a folder of .npy files.

    Whatever had to be skipped or assumed on the way is reported as a warning.
    """
    options = Options(delimiter, encoding, decimal, date_order, header_line, missing, text, ignore)
    with keywords_for_flags():
        table = read_table(path, options)
    for note in table.notes:
        warnings.warn(for_python(f"{path}: {note}"), stacklevel=2)
    return table.columns


def for_python(message: str) -> str:
    """If the message names a command-line flag, add the Python keyword for it."""
    if flag := _FLAG.search(message):
        keyword = flag[1].replace("-", "_")
        return f"{message} (In Python: workers.readers.read(path, {keyword}=...).)"
    return message


@contextmanager
def keywords_for_flags() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        error.args = (for_python(str(error)),) if type(error) is ValueError else error.args
        raise


def read_table(path: str | os.PathLike[str], options: Options) -> FileTable:
    file = locate(path)
    if not file.exists():
        raise FileNotFoundError(f"There is no data file or folder {file}.")
    with naming(file):
        table = _read_format(local_copy(file), options)
        if table.rows == 0:
            raise ValueError("It has no rows of data.")
    return table


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name before any error about its content."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read_format(path: Path, options: Options) -> FileTable:
    if path.is_dir():
        return read_folder(path, options)
    if path.is_file():  # A pipe can be read only once.
        with path.open("rb") as stream:
            start = stream.read(max(map(len, READERS)))
        for magic, reader in READERS.items():
            if start.startswith(magic):
                table: FileTable = pkgutil.resolve_name(f"{__package__}.{reader}")(path, options)
                return table
    content = unpacked_bytes(path)  # IDX and text may also be gzipped or piped.
    if is_idx(content):
        return read_idx(path, content, options)
    for starts, what in _NOT_READ.items():
        if content[:64].startswith(starts):
            raise ValueError(f"It is {what}, and is not read. Save it as CSV, Parquet or .npz.")
    from workers.data.formats.text.delimited import read_delimited

    return read_delimited(content, options)
