"""history.jsonl: a line per committed step, each step once. Damage costs only the lines it hits."""

import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from parameter_server.storage.checkpoints import sync
from workers.runs.directory import RunDirectory, to_json, with_nans
from workers.system import logger

Row: TypeAlias = dict[str, Any]

_BLOCK_BYTES = 1 << 20
_COUNTS = "step", "epoch", "samples", "bytes_pushed", "bytes_pulled", "staleness"
_TIMES = "seconds", "compute_seconds", "wait_seconds"
_GARBAGE_TO_ZERO = bytes(byte if 32 <= byte < 128 or byte == 10 else 0 for byte in range(256))


def history_bytes(run: RunDirectory) -> bytes:
    return run.history_path.read_bytes() if run.history_path.exists() else b""


def read_history(run: RunDirectory, steps: int | None, data: bytes | None = None) -> list[Row]:
    """The rows of the first `steps` steps, or all. Warns if any of them is missing.

    `data` is the file as it was earlier. Parsing is the slow part, so only that need wait.
    """
    data = history_bytes(run) if data is None else data
    found = {row["step"]: row for line in io.BytesIO(data) if (row := _parse(line))}
    steps = max(found, default=0) if steps is None else steps
    rows = [found[step] for step in sorted(found) if 0 < step <= steps]
    if len(rows) < steps:
        _warn_of_damage(run.history_path, steps)
    return rows


def check_history(run: RunDirectory, steps: int) -> None:
    """Warn if one of the first `steps` steps is missing. A long file's lines are only counted."""
    if not run.history_path.exists() or run.history_path.stat().st_size <= _BLOCK_BYTES:
        read_history(run, steps)
        return
    lines = 0
    with run.history_path.open("rb") as file:
        while lines < steps and (block := file.read(_BLOCK_BYTES) + file.readline()):
            intact = block.translate(_GARBAGE_TO_ZERO).partition(b"\0")[0]
            lines += intact.count(b"}\n")
            if len(intact) < len(block):
                break
    if lines < steps:
        _warn_of_damage(run.history_path, steps)


def last_row(run: RunDirectory, step: int) -> Row | None:
    """The row of `step`, or else the last one before it."""
    return _find_from_end(run.history_path, step)[0]


def append_history(run: RunDirectory, rows: Iterable[Row]) -> None:
    try:
        with run.history_path.open("a", encoding="utf-8") as file:
            file.writelines(to_json(row) + "\n" for row in rows)
    except OSError as error:
        error.filename = str(run.history_path)
        raise


def truncate_history(run: RunDirectory, step: int) -> None:
    """Drop the steps after `step`. Only those are read: they may be garbage, as none was synced."""
    run.history_path.touch()
    os.truncate(run.history_path, _find_from_end(run.history_path, step)[1] if step else 0)


def sync_history(run: RunDirectory) -> None:
    if run.durable:
        run.history_path.touch()
        sync(run.history_path)


def format_metrics(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in with_nans(metrics).items())


def _find_from_end(path: Path, step: int) -> tuple[Row | None, int]:
    """The last row up to `step`, and where its line ends."""
    with suppress(FileNotFoundError):
        for line, end in _lines_backwards(path):
            if (row := _parse(line)) and row["step"] <= step:
                return row, end
    return None, 0


def _lines_backwards(path: Path) -> Iterator[tuple[bytes, int]]:
    with path.open("rb") as file:
        start = end = file.seek(0, os.SEEK_END)
        while end:
            start = file.seek(max(start - _BLOCK_BYTES, 0))
            lines = io.BytesIO(file.read(end - start)).readlines()
            for line in reversed(lines[1:] if start else lines):  # the first may be cut
                yield line, end
                end -= len(line)


def _parse(line: bytes) -> Row | None:
    """None for a damaged line, or one that the driver died while writing."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        row: Row = json.loads(line)
        row |= with_nans({name: row[name] for name in ("loss", "grad_norm") if name in row})
        row |= {name: with_nans(row[name]) for name in ("validation", "terms") if name in row}
        are_numbers = all(isinstance(row[name], int | float) for name in (*_TIMES, "loss"))
        if are_numbers and all(type(row[name]) is int for name in _COUNTS) and line[-1:] == b"\n":
            return row
    return None


def _warn_of_damage(path: Path, steps: int) -> None:
    logger.warning(
        "%s is damaged or cut short, so the history lacks some of steps 1 to %s. The weights do "
        "not depend on it.",
        *(path, f"{steps:,}"),
    )
