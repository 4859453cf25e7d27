"""Histories as TensorBoard's event files. Needs the extra `tensorboard`."""

import os
from collections.abc import Iterable
from pathlib import Path

from workers.experiments.report.groups import read_runs

_SCALARS = "loss", "staleness", "bytes_pushed", "bytes_pulled"
_TIMES = "seconds", "compute_seconds", "wait_seconds"
_SUFFIX = ".tapefleet"


def write_events(paths: Iterable[str | os.PathLike[str]], output: Path) -> None:
    """A folder for each run under `output`, in which these events replace any earlier export."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise ImportError(
            "TensorBoard's files need an extra: pip install 'tapefleet[tensorboard]'"
        ) from None
    for run in read_runs(paths):
        folder = output.resolve() / run.name
        for earlier in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        clock = "simulated_time" if run.is_simulated else "time"
        with SummaryWriter(str(folder), filename_suffix=_SUFFIX, max_queue=1000) as writer:
            for row in run.history:
                scalars = {f"train/{name}": row[name] for name in _SCALARS}
                scalars |= {f"{clock}/{name}": row[name] for name in _TIMES}
                scalars |= {f"validation/{k}": v for k, v in row.get("validation", {}).items()}
                for tag, value in scalars.items():
                    # TensorBoard's "relative" axis then shows the run's own clock.
                    writer.add_scalar(tag, value, row["step"], walltime=row["seconds"])
