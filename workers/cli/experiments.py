"""`tapefleet sweep`, `report` and `replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from workers.cli import options
from workers.system.streams import forgiving_streams
from workers.system.urls import Url

_GRID_HELP = "Values of a parameter of job(), a field of Job, workers, servers or a condition."
Grid = Annotated[list[str] | None, typer.Option("--set", metavar="NAME=A,B,...", help=_GRID_HELP)]


def sweep(
    what: Annotated[str, typer.Argument(help="A JOB.py file, or 'digits'.")],
    *,
    grid: Grid = None,
    run_dir: Annotated[Path | None, typer.Option(help="By default runs/NAME-sweep.")] = None,
    simulate: Annotated[bool, typer.Option("--simulate", help="Use a virtual cluster.")] = False,
    as_json: options.Json = False,
    controls: options.ControlFlags,
    where: options.PlacementFlags,
) -> None:
    """Train every combination of the --set values. Run it again to finish what is left."""
    from workers.experiments.results import format_table
    from workers.experiments.sweeps import Sweep
    from workers.runs.sources import file_source, job_function

    source = {"kind": "digits"} if what == "digits" else file_source(Path(what).expanduser())
    path, axes = run_dir or Path("runs", f"{Path(what).stem}-sweep"), _parse_grid(grid or [])
    flags = where.arguments() | options.given(controls)
    arguments = {name: value for name, value in flags.items() if value is not None}
    if what == "digits" and not simulate:
        arguments.setdefault("compile", True)
    with forgiving_streams(), options.job_output(as_json):
        plan = Sweep(job_function(source), axes, path, arguments, simulate=simulate, source=source)
        typer.echo(f"Sweep directory: {path}", err=True)
        rows = plan.run()
        typer.echo(format_table(rows))
        for written in path / "results.csv", path / "report.html":
            if written.exists():
                typer.echo(f"Wrote {written}")
    if as_json:
        options.print_json({"run_dir": str(path), "trials": rows})
    if any(row["status"] == "failed" for row in rows):
        raise typer.Exit(1)


def _parse_grid(assignments: list[str]) -> dict[str, dict[str, Any]]:
    from workers.experiments.trials import split_values
    from workers.runs.settings import parse_value, split_settings

    axes: dict[str, dict[str, Any]] = {}
    for assignment in assignments:
        ((name, texts),) = split_settings([assignment]).items()
        for text in split_values(texts):
            is_range = name == "workers" and ":" in text
            value = options.parse_workers(text) if is_range else parse_value(text)
            axes.setdefault(name, {})[text] = value
    if not axes:
        raise ValueError("Say what to vary, as in --set lr=0.1,0.01 --set seed=0,1,2.")
    return axes


def report(
    runs: Annotated[list[Path], typer.Argument(help="Directories of runs, or of sweeps.")],
    output: Annotated[Path, options.output("The page.")] = Path("report.html"),
    target: Annotated[
        str | None, typer.Option(metavar="NAME=VALUE", help="What to time, as in accuracy=0.9.")
    ] = None,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also save each figure here, as SVG and PDF.")
    ] = None,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write TensorBoard's event files here.")
    ] = None,
) -> None:
    """Compare runs on one self-contained HTML page."""
    from workers.experiments.report.page import write_report
    from workers.experiments.report.tensorboard import write_events
    from workers.runs.events import require_tensorboard

    if isinstance(tensorboard, Url):
        raise ValueError(f"{tensorboard} is a URL, and --tensorboard takes a local folder only.")
    if output.suffix not in (".html", ".htm"):
        raise ValueError(f"--output names a page, such as report.html, not {output}.")
    for folder in figures, tensorboard:
        if folder and folder.is_file():
            raise NotADirectoryError(f"{folder} is a file. Name a folder to write into.")
    if tensorboard:
        require_tensorboard()
    write_report(runs, output, target, figures)
    typer.echo(f"Wrote {output}")
    if figures:
        typer.echo(f"Wrote figures under {figures}")
    if tensorboard:
        write_events(runs, tensorboard)
        typer.echo(f"Wrote event files under {tensorboard}")


def replay(
    run: options.Run,
    job_file: options.JobFile = None,
    progress: options.ShowProgress = True,
    as_json: options.Json = False,
) -> None:
    """Compute a run's weights again in this process, and check their fingerprint."""
    from workers.experiments.replay import replay as compute_again
    from workers.result import load
    from workers.runs.sources import rebuild

    result = load(run)
    with options.job_output(as_json):
        fingerprint = compute_again(run, rebuild(run, job_file), progress=progress)
    matches = fingerprint == result.fingerprint
    typer.echo(f"Recorded: {result.fingerprint}\nReplayed: {fingerprint}", err=as_json)
    if as_json:
        answer = {"fingerprint": fingerprint, "recorded": result.fingerprint}
        options.print_json(answer | {"matches": matches, "steps": result.steps})
    if not matches:
        raise RuntimeError(
            "The replay gave other weights. Either the job's code has changed, or it draws random "
            "numbers that are not from its seed, or this processor or these libraries round "
            "differently from those in the run's run.json."
        )
    typer.echo("The same weights, bit for bit.", err=as_json)
