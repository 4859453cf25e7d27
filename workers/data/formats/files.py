"""From a path to its columns. The content, not the extension, tells the format."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from workers.data.datasets import Arrays, Columns
from workers.data.formats.idx import is_idx, read_idx
from workers.data.formats.limits import unpacked_bytes
from workers.data.formats.npy import read_folder, read_npy, read_npz
from workers.data.formats.table import FileTable, Options

_FLAG = re.compile(r" --(delimiter|encoding|decimal|date-order|header-line|missing|text|ignore)\b")
_NOT_READ = {
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a pickle, which can run code",
    (b"\xd0\xcf\x11\xe0",): "an Excel workbook",
    (b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed with something other than gzip",
    (b"PAR1\x15", b"PK\x03\x04", b"\x93NUMPY"): "a binary table inside a gzip file or a pipe",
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
    options = Options(
        delimiter=delimiter,
        encoding=encoding,
        decimal=decimal,
        date_order=date_order,
        header_line=header_line,
        missing=missing,
        text=text,
        ignore=ignore,
    )
    with keywords_for_flags():
        table = read_table(path, options)
    for note in table.notes:
        warnings.warn(for_python(f"{path}: {note}"), stacklevel=2)
    return table.columns


def for_python(message: str) -> str:
    """A message that names a flag, for a caller who has no command line to put it on."""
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
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"There is no data file or folder {file}.")
    with naming(file):
        table = _read_format(file, options)
        if table.rows == 0:
            raise ValueError("It has no rows of data.")
    return table


@contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name before any complaint about its content."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _read_format(path: Path, options: Options) -> FileTable:
    if path.is_dir():
        return table_of(read_folder(path), options)
    if path.is_file():  # A pipe can be read only once.
        with path.open("rb") as stream:
            magic = stream.read(6)
        if magic.startswith(b"\x93NUMPY"):
            return table_of(read_npy(path), options)
        if magic.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            return table_of(read_npz(path), options)
        if magic.startswith(b"PAR1\x15"):
            from workers.data.formats.parquet import read_parquet

            return read_parquet(path, options)
    content = unpacked_bytes(path)
    if is_idx(content):
        return table_of(read_idx(path, content), options)
    for starts, what in _NOT_READ.items():
        if content[:8].startswith(starts):
            raise ValueError(f"It is {what}, and is not read. Save it as CSV, Parquet or .npz.")
    from workers.data.formats.text.delimited import read_delimited

    return read_delimited(content, options)


def table_of(arrays: Arrays, options: Options) -> FileTable:
    columns = {name: arrays[name] for name in options.select(arrays)}
    return FileTable(columns, len(Columns(columns or arrays)))
