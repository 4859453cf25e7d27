"""Stored runs as TensorBoard's event files."""

import os
from collections.abc import Iterable
from pathlib import Path

from workers.experiments.report.groups import read_runs
from workers.runs.events import EVENT_FILES, EventLog


def write_events(paths: Iterable[str | os.PathLike[str]], output: Path) -> None:
    """A folder for each run under `output`, in which these events replace any earlier export."""
    for run in read_runs(paths):
        for earlier in (output / run.name).glob(EVENT_FILES):
            earlier.unlink()
        EventLog(output / run.name).append(run.history)
