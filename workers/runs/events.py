"""A history as TensorBoard's event files. Writing them needs the extra `tensorboard`."""

import struct
import time
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workers.runs.directory import RunDirectory, with_nans
from workers.runs.history import Row, read_history

EVENT_FILES = "events.out.tfevents.*.tapefleet"

_TRAINING = "loss", "lr", "grad_norm", "staleness", "bytes_pushed", "bytes_pulled"
_TIMES = "seconds", "compute_seconds", "wait_seconds"
_FILE_BYTES = 1 << 20  # an object store is sent the whole of a file that has grown


def scalars(row: Row) -> dict[str, float]:
    """A row's numbers by tag, as in `train/loss`, `terms/kl` and `validation/accuracy`."""
    clock = "simulated_time" if row.get("simulated") else "time"
    numbers = {f"train/{name}": row[name] for name in _TRAINING if name in row}
    numbers |= {f"{clock}/{name}": row[name] for name in _TIMES if name in row}
    for key in "validation", "terms", "lr":
        if isinstance(row.get(key), dict):
            numbers.pop(f"train/{key}", None)
            numbers |= {f"{key}/{name}": value for name, value in row[key].items()}
    return with_nans(numbers)


def require_tensorboard() -> None:
    if not find_spec("tensorboardX"):
        advice = "TensorBoard's files need an extra: pip install 'tapefleet[tensorboard]'"
        raise ModuleNotFoundError(advice, name="tensorboardX")


class EventLog:
    """Appends to new event files in a folder. State: the newest file, and the last step written.

    No file is changed or deleted, as a TensorBoard that is reading it would stop there.
    """

    def __init__(self, folder: Path, step: int = 0) -> None:
        """What the folder's earlier files hold after `step` is superseded."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._begin_file()
        self._restart(step)

    def append(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if self._path.stat().st_size > _FILE_BYTES:
                self._begin_file()
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars(row).items()]
            # TensorBoard's "relative" axis then shows the run's own clock.
            self._write(step=row["step"], wall_time=row["seconds"], summary={"value": values})
            self._step = row["step"]

    def rewind(self, step: int) -> None:
        """Have TensorBoard forget the steps after `step`, even if it has read them already."""
        if step < self._step:
            self._restart(step)

    def _restart(self, step: int) -> None:
        self._write(step=step + 1, session_log={"status": "START"})
        self._step = step

    def _begin_file(self) -> None:
        """TensorBoard reads files in the order of their names."""
        self._path = self._folder / EVENT_FILES.replace("*", str(time.time_ns()))
        self._write(file_version="brain.Event:2")

    def _write(self, **fields: Any) -> None:
        # tensorboardX's own writers take a thread, and sync the disk at every flush.
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        event = Event(**fields).SerializeToString()
        parts = struct.pack("<Q", len(event)), event
        with self._path.open("ab") as file:
            file.write(b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))


def events_after(step: int, run: RunDirectory) -> EventLog:
    """A run's own log. It begins with the history, unless the last driver wrote events too."""
    if not step or run.settings().get("tensorboard"):
        return EventLog(run.events_path, step)
    log = EventLog(run.events_path)
    log.append(read_history(run, step))
    return log
