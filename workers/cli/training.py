"""`tapefleet train` and `tapefleet resume`."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from workers.cli import options
from workers.system.streams import forgiving_streams
from workers.system.urls import Location, locate

if TYPE_CHECKING:
    from workers.result import Result

_table = partial(options.in_panel, "Training on a table")


@dataclass(frozen=True)
class TableFlags:
    target: Annotated[str | None, _table("The column to predict.")] = None
    task: Annotated[str | None, _table("classification or regression.")] = None
    hidden: Annotated[str | None, _table("The layers' widths; 128,64 by default.")] = None
    holdout: Annotated[float | None, _table("The share of rows held out.")] = None
    seed: Annotated[int | None, _table("Decides the split and the initial weights.")] = None
    text: Annotated[str | None, _table("Columns to treat as categories.")] = None
    ignore: Annotated[str | None, _table("Columns to leave out.")] = None


def train(
    what: Annotated[str, typer.Argument(help="A JOB.py, a data file or folder, or 'digits'.")],
    *,
    settings: options.Settings = None,
    run_dir: Annotated[Path | None, typer.Option(help="By default runs/NAME-N.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume a run in --run-dir.")] = False,
    warm_start: Annotated[
        Path | None, typer.Option(help="An earlier run to go on from, as on the next day's data.")
    ] = None,
    as_json: options.Json = False,
    controls: options.ControlFlags,
    where: options.PlacementFlags,
    table: TableFlags,
    reading: options.ReadFlags,
) -> None:
    """Train a job file, a table, a folder of logs, or the embedded digits."""
    from workers.runs.settings import overridden, parse_value, split_settings

    if resume and run_dir is None:
        raise ValueError("--resume needs the --run-dir to resume from.")
    placement = where.arguments()
    flags = options.given(table) | options.given(reading)
    values = split_settings(settings or [])
    earlier = warm_start or parse_value(values.get("warm_start", "None"))
    if earlier := earlier and locate(str(earlier)).resolve():
        values["warm_start"] = repr(str(earlier))
    with forgiving_streams():
        source = _source_of(what, flags, earlier, run_dir if resume else None)
    source["settings"] = overridden(source.get("settings", {}), values)
    with nullcontext(run_dir) if run_dir else _new_directory(what) as path:
        _run(source, placement, controls, path, resume=resume, as_json=as_json)


def resume(
    run: options.Run,
    *,
    settings: options.Settings = None,
    job_file: options.JobFile = None,
    as_json: options.Json = False,
    controls: options.ControlFlags,
    where: options.PlacementFlags,
) -> None:
    """Resume a run from its last checkpoint. --set epochs=N makes it longer."""
    from workers.runs.directory import RunDirectory
    from workers.runs.settings import overridden, split_settings
    from workers.runs.sources import stored_source

    with forgiving_streams():
        source = stored_source(run, job_file)
    source["settings"] = overridden(source.get("settings", {}), split_settings(settings or []))
    stored = RunDirectory(run).settings()
    placement = stored.get("placement", {})  # where it ran, by default
    if placement:
        least, most = placement.pop("least"), placement.pop("most")
        placement["workers"] = most if least == most else (least, most)
    if controls.tensorboard is None:
        controls = replace(controls, tensorboard=stored.get("tensorboard", False))
    _run(source, placement | where.arguments(), controls, run, resume=True, as_json=as_json)


@contextmanager
def _new_directory(what: str) -> Iterator[Path]:
    """runs/NAME-N, which is removed if the run is refused before it begins."""
    stem = Path(re.split(r"[*?[]", what)[0]).name  # of a glob, what comes before it
    name = stem.partition(".")[0].rstrip("-_=") or "run"
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        with suppress(FileExistsError):  # making the folder is what claims its number
            (path := Path("runs", f"{name}-{number}")).mkdir()
            break
    try:
        yield path
    finally:
        if not (path / "run.json").exists():
            with suppress(OSError):
                (path / ".lock").unlink(missing_ok=True)
                path.rmdir()
                path.parent.rmdir()


def _source_of(
    what: str, table: dict[str, Any], earlier: Location | None, resumed: Location | None
) -> dict[str, Any]:
    """`table` holds the given flags for training on a table, and `earlier` the warm start."""
    from workers.data.streams import is_stream_source
    from workers.runs.sources import file_source

    path = locate(what)
    if what == "digits" or path.suffix == ".py":
        if table:
            flag = next(iter(table)).replace("_", "-")
            hint = f"If its job() or Job has such a setting, use --set {next(iter(table))}=VALUE."
            raise ValueError(f"--{flag} is for training on a table, and {what} is a job. {hint}")
        return {"kind": "digits"} if what == "digits" else file_source(path)
    if not path.exists() and not is_stream_source(path):
        raise FileNotFoundError(f"There is no {what}. Name a JOB.py, a data file, or digits.")
    before = (_begun_source(resumed) or _table_source(earlier)) if earlier else {}
    if before:
        table = {"target": before["recipe"]["target"]["name"], "previous": before["recipe"]} | table
    if "target" not in table:
        raise ValueError(f"Say which column of {what} to predict: --target COLUMN.")
    from workers import tabular

    recipe = tabular.plan(path, **table)
    typer.echo(tabular.describe(recipe), err=True)
    return {"kind": "table", "recipe": recipe, "settings": before.get("settings", {})}


def _begun_source(run_dir: Location | None) -> dict[str, Any]:
    """A run's own copy of what it took from its warm start, which may be gone by now."""
    from workers.runs.directory import RunDirectory

    if run_dir is None or not (run := RunDirectory(run_dir)).holds_a_run:
        return {}
    settings = run.settings()
    source: dict[str, Any] = settings.get("source") or {}
    return source if "warm_start" in settings and source.get("kind") == "table" else {}


def _table_source(run: Location) -> dict[str, Any]:
    from workers.runs.directory import RunDirectory

    source: dict[str, Any] = RunDirectory(run).settings().get("source") or {}
    if source.get("kind") != "table":
        raise ValueError(
            f"The run in {run} was trained by a job, so it does not say how to encode columns. Go "
            "on with that job: tapefleet train JOB.py --warm-start RUN."
        )
    return source


def _run(
    source: dict[str, Any],
    placement: dict[str, Any],
    flags: options.ControlFlags,
    run_dir: Path,
    *,
    resume: bool,
    as_json: bool,
) -> None:
    from workers.backends.placement import Placement
    from workers.driver.run import run_job
    from workers.driver.supervisor import Controls
    from workers.runs.sources import build
    from workers.training import launcher_for

    controls = Controls(**options.given(flags))
    defaults: dict[str, Any] = {"compile": source["kind"] in ("digits", "table")}
    launcher = launcher_for(Placement.of(**defaults | placement), source=source)
    with forgiving_streams(), options.job_output(as_json):
        job = build(source)
        typer.echo(f"Run directory: {run_dir}", err=True)
        result = run_job(job, launcher, controls, run_dir, resume=resume)
        typer.echo(_summary(result, source))
    if as_json:  # unlike other output, a failure to write this is an error
        options.print_json(result.summary())


def _summary(result: "Result", source: dict[str, Any]) -> str:
    from workers.runs.directory import WEIGHTS_FILE, RunDirectory
    from workers.runs.history import format_metrics, last_row

    run = RunDirectory(result.run_dir)
    seconds = (last_row(run, result.steps) or {}).get("seconds", 0)
    ending = "Stopped early after" if result.stop_reason == "early_stopping" else "Finished"
    lines = [f"{ending} {result.steps:,} steps in {seconds:.1f} s."]
    if result.metrics:
        step = run.settings()["result"]["weights_step"]
        lines.append(f"Validation:  {format_metrics(result.metrics)}")
        if step != result.steps:
            lines[-1] += f" (the best, at step {step:,}, whose weights are kept)"
    lines.append(f"Fingerprint: {result.fingerprint}")
    lines.append(f"Weights:     {result.run_dir / WEIGHTS_FILE}")
    if source["kind"] == "table":
        from workers import tabular

        lines.append(tabular.verdict(source["recipe"], result.metrics))
    return "\n".join(lines)
