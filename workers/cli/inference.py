"""The commands that use a finished run. None of them starts Ray."""

import io
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from workers.cli import options

if TYPE_CHECKING:
    from workers.data.datasets import Dataset
    from workers.job import Job

_NOT_CSV = {".gz", ".json", ".npy", ".npz", ".parquet", ".xls", ".xlsx", ".zip"}


@options.with_groups
def evaluate(
    run: options.Run,
    data: Annotated[
        Path | None, typer.Argument(help="Labelled rows; by default the job's validation data.")
    ] = None,
    *,
    job_file: options.JobFile = None,
    as_json: options.Json = False,
    reading: options.Rereading,
) -> None:
    """Score a finished run on labelled rows."""
    from workers.data.datasets import as_dataset
    from workers.inference.inputs import explaining_absent_columns, restore
    from workers.runs.directory import to_json
    from workers.worker import evaluation

    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # a job may print
        job, model = restore(run, job_file)
        if data is None and job.validation is None:
            raise ValueError("This job has no validation data. Name a file: evaluate RUN DATA.")
        rows = _read(run, job, data, reading, labelled=True) if data else as_dataset(job.validation)
        with explaining_absent_columns(rows):
            metrics = evaluation.evaluate(job, model, rows)
    if as_json:
        print(to_json({"rows": len(rows), "metrics": metrics}))
    else:
        print(f"rows: {len(rows):,}", *(f"{k}: {v:.6g}" for k, v in metrics.items()), sep="\n")


@options.with_groups
def predict(
    run: options.Run,
    data: Annotated[Path, typer.Argument(help="The rows to predict for.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The CSV to write; - is standard output.")
    ] = Path("-"),
    *,
    job_file: options.JobFile = None,
    reading: options.Rereading,
) -> None:
    """Write a run's predictions as CSV, one line for each row of the data, in order."""
    from workers.inference.inputs import explaining_absent_columns, restore
    from workers.inference.outputs import refuse_overwriting, writing
    from workers.inference.predictions import predictions, write_csv

    if output.suffix.lower() in _NOT_CSV:
        raise ValueError(f"Predictions are written as CSV, which {output} would not open as.")
    refuse_overwriting(output, run, data, job_file)
    with redirect_stdout(sys.stderr):  # what a job prints must not land in the CSV
        job, model = restore(run, job_file)
    rows = _read(run, job, data, reading, labelled=False)
    with explaining_absent_columns(rows), writing(output) as stream, redirect_stdout(sys.stderr):
        text = io.TextIOWrapper(stream, encoding="utf-8", newline="")
        try:
            write_csv(predictions(job, model, rows), text)
        finally:
            text.detach()  # Flushes, and leaves standard output open.
    if output != Path("-"):
        typer.echo(f"Wrote {len(rows):,} predictions to {output}", err=True)


def export(
    run: options.Run,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A .safetensors or .npz file; RUN.safetensors if unset."
        ),
    ] = None,
) -> None:
    """Write a run's weights as safetensors or .npz."""
    from workers.inference.export import WRITERS
    from workers.inference.outputs import refuse_overwriting, writing
    from workers.runs.directory import RunDirectory

    weights = RunDirectory(run).weights_path
    output = output or Path(f"{run.resolve().name}.safetensors")
    if output.suffix.lower() not in WRITERS:
        raise ValueError(f"--output must end in {' or '.join(WRITERS)}, unlike {output}.")
    if not weights.exists():
        raise FileNotFoundError(f"{run} is not a finished run: it has no {weights.name}.")
    refuse_overwriting(output, run)
    with writing(output) as stream:
        WRITERS[output.suffix.lower()](weights, stream)
    typer.echo(f"Wrote {output}", err=True)


def _read(
    run: Path, job: "Job", data: Path, reading: options.Rereading, *, labelled: bool
) -> "Dataset":
    from workers.data.formats.table import Options
    from workers.inference.inputs import read_rows

    rows, notes = read_rows(run, job, data, Options(**asdict(reading)), labelled=labelled)
    for note in notes:
        typer.echo(note, err=True)
    return rows
