"""The commands that use a finished run. None of them starts Ray."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from workers.cli import options

_NOT_CSV = {".gz", ".json", ".npy", ".npz", ".parquet", ".xls", ".xlsx", ".zip"}


def evaluate(
    run: options.Run,
    data: Annotated[
        Path | None, typer.Argument(help="Labelled rows; by default the job's validation data.")
    ] = None,
    *,
    job_file: options.JobFile = None,
    as_json: options.Json = False,
    reading: options.InferenceReadFlags,
) -> None:
    """Score a finished run on labelled rows."""
    from workers.inference.inputs import explaining_absent_columns, open_run
    from workers.worker import evaluation

    with options.job_output(as_json):
        job, model, rows = open_run(run, job_file, data, asdict(reading), labelled=True)
        with explaining_absent_columns(rows):
            metrics = evaluation.evaluate(job, model, rows)
    if as_json:
        options.print_json({"rows": len(rows), "metrics": metrics})
    else:
        print(f"rows: {len(rows):,}", *(f"{k}: {v:.6g}" for k, v in metrics.items()), sep="\n")


def predict(
    run: options.Run,
    data: Annotated[Path, typer.Argument(help="The rows to predict for.")],
    output: Annotated[Path, options.output("The CSV to write; - is standard output.")] = Path("-"),
    *,
    job_file: options.JobFile = None,
    reading: options.InferenceReadFlags,
) -> None:
    """Write a run's predictions as CSV, one line for each row of the data, in order."""
    from workers.inference.inputs import explaining_absent_columns, open_run
    from workers.inference.outputs import refuse_overwriting, writing_text
    from workers.inference.predictions import predictions, write_csv

    if output.suffix.lower() in _NOT_CSV:
        raise ValueError(f"Predictions are written as CSV, which {output} would not open as.")
    refuse_overwriting(output, [run], data, job_file)
    with redirect_stdout(sys.stderr):  # what a job prints must not land in the CSV
        job, model, rows = open_run(run, job_file, data, asdict(reading), labelled=False)
    with explaining_absent_columns(rows), writing_text(output) as text, redirect_stdout(sys.stderr):
        write_csv(predictions(job, model, rows), text)
    if output != Path("-"):
        typer.echo(f"Wrote {len(rows):,} predictions to {output}", err=True)


def export(
    run: options.Run,
    output: Annotated[
        Path | None, options.output("A .safetensors, .npz or .onnx file; RUN.safetensors if unset.")
    ] = None,
    *,
    table: Annotated[
        str | None, typer.Option(metavar="LAYER", help="Only this table's rows and keys.")
    ] = None,
    trainable: Annotated[
        bool, typer.Option("--trainable", help="Only the weights that are not frozen.")
    ] = False,
    data: Annotated[
        Path | None, typer.Option(help="For ONNX: rows to read in place of the training data.")
    ] = None,
    text_as_keys: Annotated[
        bool, typer.Option("--text-as-keys", help="For ONNX: take text ids as their 64-bit hashes.")
    ] = False,
    job_file: options.JobFile = None,
) -> None:
    """Write a run's weights as safetensors or .npz, or its model as ONNX."""
    from workers.inference.export import WRITERS, export_weights, table_names, trainable_names
    from workers.inference.inputs import open_model
    from workers.inference.outputs import refuse_overwriting
    from workers.runs.directory import RunDirectory

    directory = RunDirectory(run)  # a download lasts as long as this does
    weights = directory.weights_path
    output = output or Path(f"{run.resolve().name}.safetensors")
    if (suffix := output.suffix.lower()) not in (*WRITERS, ".onnx"):
        raise ValueError(f"--output must end in {' or '.join(WRITERS)} or .onnx, unlike {output}.")
    if suffix == ".onnx" and (table is not None or trainable):
        raise ValueError("--table and --trainable write weights, as .safetensors or .npz.")
    if suffix != ".onnx" and (data or text_as_keys):
        raise ValueError("--data and --text-as-keys need an --output that ends in .onnx.")
    if table is not None and trainable:
        raise ValueError("Give --table or --trainable, not both.")
    if not weights.exists():
        raise FileNotFoundError(f"{run} is not a finished run: it has no {weights.name}.")
    if output.is_dir():
        raise IsADirectoryError(f"{output} is a folder. Give --output the name of a file.")
    refuse_overwriting(output, [run], data, job_file)
    if suffix == ".onnx":
        from workers.inference.onnx_model import export_onnx

        export_onnx(run, output, job_file, data, as_keys=text_as_keys)
    elif table is not None:
        export_weights(weights, output, table_names(weights, table))
    elif trainable:
        export_weights(weights, output, trainable_names(open_model(run, job_file)[1]))
    else:
        export_weights(weights, output)
    typer.echo(f"Wrote {output}", err=True)
