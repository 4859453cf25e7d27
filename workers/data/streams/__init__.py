"""Parquet files that are never loaded whole. pyarrow is imported only when one is opened."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from workers.data.formats.npy import array_files
from workers.data.streams.dataset import Stream
from workers.system.urls import locate

_Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def stream(source: _Paths, columns: Sequence[str] | None = None) -> Stream:
    """The rows of a folder, glob, list or URL of Parquet files. This reads only their footers."""
    from workers.data.streams.opening import Footers

    if not names_files(source):
        raise TypeError(
            f"stream takes a folder, a glob, a URL or a list of files, not {source!r:.80}."
        )
    columns = [columns] if isinstance(columns, str) else columns
    return Footers(source, columns).stream(columns)


def names_files(data: Any) -> bool:
    """Whether `data` is a path or a URL, or a list of them."""
    paths = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(path, str | os.PathLike) for path in paths)


def is_stream_source(data: Any) -> bool:
    """Whether a job streams `data`. One file, or a folder of .npy files, goes to `read`."""
    if not names_files(data):
        return False
    if isinstance(data, list | tuple):
        return True
    location = locate(data)
    if not location.exists():
        return bool(re.search(r"[*?[]", str(location))) or not isinstance(location, Path)
    if isinstance(location, Path):
        return location.is_dir() and not array_files(location)
    if location.is_file():
        return location.suffix.lower() in (".parquet", ".parq", ".pq")
    return not any(name.endswith(".npy") and "/" not in name for name in location.files())


def is_parquet(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is one local Parquet file, which can be read whole or streamed."""
    if not isinstance(file := locate(path), Path) or not file.is_file():
        return False
    with file.open("rb") as content:
        return content.read(5) == b"PAR1\x15"
