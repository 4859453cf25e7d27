"""Which files a folder, a glob or a list stands for, and the values in their Hive paths."""

import os
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileSelector, FileType

from workers.data.formats.table import some_of
from workers.system.urls import Location, Url, filesystem, locate, retrying

_WILDCARD = re.compile(r"[*?[]")
_PARQUET_NAME = re.compile(r"\.(parquet|parq|pq)\b", re.IGNORECASE)
_HIVE_KEY = re.compile(r"([^/=]+)=[^/]*/")
_LAST_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*/?$")
_HIDDEN = re.compile(r"(^|/)(\.|_(?![^/]*=))")  # _SUCCESS, _temporary and .crc, but not _day=1


class Listed(NamedTuple):
    location: Location
    name: str  # from the folder that holds all the files, so that the data can be moved


def list_files(source: Any) -> list[Listed]:
    """A list keeps its order. Otherwise files go by name, with part.2 before part.10."""
    sources = source if isinstance(source, list | tuple) else [source]
    found = [_expand(locate(each)) for each in sources]
    locations = [location for _, files in found for location in files]
    if repeated := [each for each, count in Counter(locations).items() if count > 1]:
        raise ValueError(f"{repeated[0]} is listed more than once.")
    # Names start above the partitions, so that one day's files have the columns of all days.
    root = posixpath.commonpath(
        [_LAST_PARTITIONS.sub("", f"/{folder}") or "/" for folder, _ in found]
    )
    return [Listed(each, posixpath.relpath(f"/{_path(each)}", root)) for each in locations]


def partitions(files: Sequence[Listed]) -> list[dict[str, Any]]:
    """What each file's `key=value` folders say, as Arrow scalars of one type for each key."""
    names = [file.name for file in files]
    keys = dict.fromkeys(unquote(key) for name in names for key in _HIVE_KEY.findall(name))
    if not keys:
        return [{} for _ in files]
    import pyarrow.dataset as ds  # which takes a while, as it imports pandas

    hive = ds.HivePartitioning(pa.schema(dict.fromkeys(keys, pa.string())))
    values = [ds.get_partition_keys(hive.parse(name)) for name in names]
    columns = {key: pa.array([each.get(key) for each in values], pa.string()) for key in keys}
    for key, column in columns.items():
        with suppress(pa.ArrowInvalid):
            if (numbers := column.cast(pa.int64())).cast(pa.string()) == column:  # unlike 007
                columns[key] = numbers
    return [{key: column[file] for key, column in columns.items()} for file in range(len(files))]


def _expand(source: Location) -> tuple[str, list[Location]]:
    """The folder that holds all of a source's files, and the files."""
    store, path = filesystem(source)
    info = retrying(lambda: store.get_file_info(path), source)
    if info.type == FileType.File:
        return posixpath.dirname(path), [_at(source, path)]
    if info.type == FileType.Directory:
        folder, matches = path, [info]
    elif wildcard := _WILDCARD.search(path):
        folder = posixpath.dirname(path[: wildcard.start()])
        pattern = path.removeprefix(folder).strip("/").split("/")
        matches = retrying(lambda: list(_glob(store, folder, pattern)), source)
        if not matches:
            raise FileNotFoundError(f"No file matches {source}.")
    else:
        raise FileNotFoundError(f"There is no data file or folder {source}.")
    paths = retrying(lambda: {each for match in matches for each in _below(store, match)}, source)
    others = {each for each in paths if not _is_parquet(store, each, source)}
    listed = some_of(sorted(posixpath.relpath(each, folder) for each in others), most=5)
    if not paths - others:
        raise ValueError(
            f"{source} has no Parquet files{f', only {listed}' if others else ''}. A folder must "
            "hold Parquet or .npy files. For any other format, name the file."
        )
    if others:
        warnings.warn(f"{source}: left out, as they are not Parquet: {listed}.", stacklevel=2)
    return folder, [_at(source, each) for each in sorted(paths - others, key=_natural_order)]


def _glob(store: Any, folder: str, pattern: list[str]) -> Iterator[Any]:
    first, *rest = pattern
    if first == "**" and rest:
        yield from _glob(store, folder, rest)
    for info in store.get_file_info(FileSelector(folder, allow_not_found=True)):
        name = info.base_name
        if not fnmatchcase(name, first) or (_HIDDEN.match(name) and not _HIDDEN.match(first)):
            continue
        if not rest:
            yield info
        elif info.type == FileType.Directory:
            yield from _glob(store, info.path, pattern if first == "**" else rest)


def _below(store: Any, top: Any) -> Iterator[str]:
    if top.type != FileType.Directory:
        yield top.path
        return
    if store.type_name == "local":  # pyarrow's listing leaves out a link to nothing
        links = (each for each in Path(top.path).rglob("[!._]*.parquet") if not each.exists())
        yield from map(str, links)
    for info in store.get_file_info(FileSelector(top.path, recursive=True)):
        name = info.path.removeprefix(top.path)
        if "/_delta_log/" in name or name.endswith(".metadata.json"):
            raise ValueError(
                f"{top.path} holds a Delta Lake or Iceberg table, whose folder also keeps deleted "
                "rows. Give the list of the table's current files."
            )
        if info.type != FileType.Directory and not _HIDDEN.search(name):
            yield info.path


def _is_parquet(store: Any, path: str, source: Location) -> bool:
    """Hive's files have no extension. One that has it counts even if it is damaged."""

    def start() -> Any:
        with store.open_input_file(path) as file:
            return file.read(4)

    return (
        bool(_PARQUET_NAME.search(posixpath.basename(path))) or retrying(start, source) == b"PAR1"
    )


def _natural_order(path: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]+)", path)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)], path


def _path(location: Location) -> str:
    return filesystem(location)[1]


def _at(source: Location, path: str) -> Location:
    """A path in the file system of `source`."""
    if isinstance(source, Path):
        return Path(os.path.abspath(path))
    place, mark, options = source.partition("?")
    bucket = "/".join(place.split("/")[:3])
    return Url(bucket + path.removeprefix(_path(Url(bucket + mark + options))) + mark + options)
