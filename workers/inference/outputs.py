"""Writes a command's output without overwriting a run, its data or its code."""

import io
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import all_suffixes
from pathlib import Path
from typing import IO, TextIO

from workers.runs.directory import RunDirectory, replacing
from workers.runs.transfers import EVENTS
from workers.system.urls import Location, Url, locate


def refuse_overwriting(
    output: Location, run_dirs: Iterable[Location], *inputs: Location | None
) -> None:
    """An earlier output may be replaced, but not a run's file, an input or a Python module."""
    if not output.is_file():
        return
    if output.resolve().suffix in all_suffixes():  # the job may import it, now or only in training
        raise ValueError(f"{output} is a Python module. Give --output another name.")
    places: list[Location] = [output, *output.resolve().parents]
    runs = [RunDirectory(place) for place in places if (place / "run.json").is_file()]
    sources = [RunDirectory(each).settings().get("source", {}) for each in run_dirs]
    protected = dict.fromkeys(inputs, "the data itself, or its job") | {
        **{s.get("recipe", s).get("path"): "what the run was trained from" for s in sources},
        **{path: f"a part of the run {run.path}" for run in runs for path in run.own_paths},
        **{run.path / EVENTS: f"a part of the run {run.path}" for run in runs},
    }
    for path, what in protected.items():
        if path and any(_is_same(place, locate(path)) for place in places):
            raise ValueError(f"{output} is {what}. Give --output another name.")


def _is_same(one: Location, other: Location) -> bool:
    if isinstance(one, Url) or isinstance(other, Url):
        return one == other
    return other.exists() and one.samefile(other)


def scratch_folder(output: Location) -> tempfile.TemporaryDirectory[str]:
    """Beside a local output, as the system's temporary folder may be held in memory."""
    is_local = isinstance(output, Path) and output.parent.is_dir()
    beside = str(output.parent) if is_local and (output.is_file() or not output.exists()) else None
    return tempfile.TemporaryDirectory(prefix=".export-", dir=beside)


@contextmanager
def writing(path: Location) -> Iterator[IO[bytes]]:
    """A stream to the path. A file there is replaced only once the new one is whole."""
    if path == Path("-"):
        yield sys.stdout.buffer
    elif isinstance(path, Url):
        with tempfile.TemporaryFile() as stream:
            yield stream
            stream.seek(0)
            path.upload(stream)
    elif path.exists() and not path.is_file():  # a pipe or a device
        with path.open("wb") as stream:
            yield stream
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path.resolve(), durable=False) as partial, partial.open("wb") as stream:
            yield stream


@contextmanager
def writing_text(path: Location, errors: str = "strict") -> Iterator[TextIO]:
    with writing(path) as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8", errors=errors, newline="")
        try:
            yield text
        finally:
            text.detach()  # Flushes, and leaves standard output open.
