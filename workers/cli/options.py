"""Flags that several commands share."""

import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from workers.system.urls import locate


def as_command(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of its dataclass parameters. Locate paths and URLs."""
    flags: list[inspect.Parameter] = []
    groups: dict[str, Any] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flags += inspect.signature(groups[name]).parameters.values()
        else:
            flags.append(parameter)

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, value in values.items():
            if isinstance(value, Path):  # a shell leaves the ~ in --output=~/x, and in quotes
                values[name] = locate(value)
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        command(**values)

    signature = inspect.Signature([flag.replace(kind=flag.KEYWORD_ONLY) for flag in flags])
    flat.__dict__["__signature__"] = signature
    flat.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return flat


def given(group: Any) -> dict[str, Any]:
    """The flags of a group that the user set."""
    return {name: value for name, value in asdict(group).items() if value not in (None, "")}


def job_output(as_json: bool) -> AbstractContextManager[object]:
    """With --json, what a job prints goes to standard error."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def print_json(value: Any) -> None:
    from workers.runs.directory import to_json

    typer.echo(to_json(value))


def in_panel(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, show_default=False, **more)


def output(text: str) -> Any:
    return typer.Option("--output", "-o", help=text)


_where = functools.partial(in_panel, "Where it runs")
_reading = functools.partial(in_panel, "Reading a text file")

Run = Annotated[Path, typer.Argument(help="The run's directory.")]
JobFile = Annotated[
    Path | None, typer.Option("--job", help="The job's file, if the run does not know where it is.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="A parameter of job(), or a field of Job."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Workers = Annotated[
    str | None, _where("A number, or LEAST:MOST. 0 trains in this process.", metavar="N")
]
Address = Annotated[str | None, _where("A Ray cluster: auto or HOST:PORT; or local, for none.")]
Resources = Annotated[str | None, _where("What each needs from Ray, as in CPU=2,GPU=0.5.")]
CheckpointEvery = Annotated[int | None, typer.Option(help="Steps; by default every 30 seconds.")]
SlotTimeout = Annotated[float | None, typer.Option(help="Seconds before a worker is replaced.")]
ShowProgress = Annotated[bool, typer.Option("--progress/--no-progress", help="Show progress.")]


@dataclass(frozen=True)
class ControlFlags:
    checkpoint_every: CheckpointEvery = None
    slot_timeout: SlotTimeout = None
    progress: ShowProgress = True
    tensorboard: Annotated[
        bool | None, typer.Option(help="Write TensorBoard's event files as the run goes.")
    ] = None


@dataclass(frozen=True)
class ReadFlags:
    delimiter: Annotated[str | None, _reading("The character between fields, or 'tab'.")] = None
    encoding: Annotated[str | None, _reading("The file's encoding, such as shift-jis.")] = None
    decimal: Annotated[str | None, _reading("The decimal mark: . or ,")] = None
    date_order: Annotated[str | None, _reading("How to read 01/02/2024: dmy or mdy.")] = None
    header_line: Annotated[int | None, _reading("The header's line, from 1; 0 for none.")] = None
    missing: Annotated[str, _reading("More spellings of a missing value, as in -999,unknown.")] = ""


@dataclass(frozen=True)
class InferenceReadFlags(ReadFlags):
    """A job's columns are not recorded in its run, so its later files need these two as well."""

    text: Annotated[str, _reading("Columns to keep as written.")] = ""
    ignore: Annotated[str, _reading("Columns to leave out.")] = ""


@dataclass(frozen=True)
class PlacementFlags:
    workers: Workers = None
    servers: Annotated[int | None, _where("Shards of the parameter server.")] = None
    device: Annotated[str | None, _where("cpu or cuda.")] = None
    address: Address = None
    transport: Annotated[str | None, _where("auto, or only tcp or ray (calls).")] = None
    worker_resources: Resources = None
    server_resources: Resources = None
    compile: Annotated[
        bool | None, _where("Trace and replay each slot; the default for digits and tables.")
    ] = None
    threads: Annotated[int | None, _where("For each worker; by default its share of CPUs.")] = None

    def arguments(self) -> dict[str, Any]:
        """The flags that were given, as `train`'s arguments."""
        arguments = given(self)
        if self.workers:
            arguments["workers"] = parse_workers(self.workers)
        for name in arguments.keys() & {"worker_resources", "server_resources"}:
            arguments[name] = _parse_resources(arguments[name])
        if self.address == "local" or (self.workers == "0" and not self.address):
            arguments["address"] = None  # whatever a resumed run had before
        return arguments


def parse_workers(text: str) -> int | tuple[int, int]:
    least, colon, most = text.partition(":")
    try:
        return (int(least), int(most)) if colon else int(text)
    except ValueError:
        raise ValueError(f"--workers takes a number or LEAST:MOST, not {text!r}.") from None


def _parse_resources(text: str) -> dict[str, float]:
    try:
        pairs = (part.split("=") for part in text.split(","))
        return {name.strip(): float(amount) for name, amount in pairs}
    except ValueError:
        raise ValueError(f"Resources are written as in CPU=2,GPU=0.5, not {text!r}.") from None
