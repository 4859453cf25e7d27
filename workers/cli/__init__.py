"""The `tapefleet` command. Its modules import the trainer only when a command runs."""

import sys
import sysconfig
import traceback
import warnings
from pathlib import Path

import typer

from workers.cli import experiments, inference, options, status, training
from workers.system.packages import OUR_PACKAGES

_EXPLAINED = (
    ValueError,
    TypeError,
    OSError,
    RuntimeError,
    FloatingPointError,
    MemoryError,
    ImportError,
)
_NOT_THE_USERS = (
    *(str(Path(__file__).parents[2] / package) for package in OUR_PACKAGES),
    *(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "scripts")),
)

app = typer.Typer(
    help="Train NumPy models on Ray, with the same weights whatever crashes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    *(training.train, training.resume, status.status),
    *(inference.evaluate, inference.predict, inference.export),
    *(experiments.sweep, experiments.report, experiments.replay),
):
    app.command()(options.as_command(_command))


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="tapefleet")
    except Exception as error:
        sys.exit(_explain(error))


def _explain(error: Exception) -> str:
    """A mistake gets a few lines. Only the user's own code, or a bug of ours, gets a traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    in_files = [frame for frame in frames if Path(frame.filename).is_absolute()]
    users = [frame for frame in in_files if not frame.filename.startswith(_NOT_THE_USERS)]
    notes = getattr(error, "__notes__", [])
    if users:
        lines = ["Traceback (most recent call last):\n", *traceback.format_list(users)]
        return "".join([*lines, *traceback.format_exception_only(error)]).rstrip()
    if notes and notes[0].startswith("Traceback"):  # from a worker: ours here would add nothing
        return str(notes[0])
    if isinstance(error, _EXPLAINED):
        return "\n".join([f"error: {error}", *notes])
    return "".join(traceback.format_exception(error)).rstrip()
