"""A finished run's model, and a file's rows as that run's job takes them."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from workers.data.collating import dataset_for
from workers.data.columns import Arrays
from workers.data.datasets import Dataset, as_dataset
from workers.data.formats.files import naming, read_table
from workers.data.formats.table import FileTable, Options, find_column, some_of
from workers.data.streams import is_parquet, is_stream_source, stream
from workers.data.streams.dataset import Stream
from workers.digits import from_columns
from workers.job import Job
from workers.result import load
from workers.runs import sources
from workers.runs.directory import RunDirectory
from workers.system.urls import locate
from workers.tabular.model import LogNetwork
from workers.tabular.versions import read_new_rows


def open_model(run: Path, job_file: Path | None) -> tuple[Job, Any]:
    result, job = load(run), sources.rebuild(run, job_file)
    return job, result.restore(job.model)


def open_run(
    run: Path, job_file: Path | None, data: Path | None, flags: dict[str, Any], *, labelled: bool
) -> tuple[Job, Any, Dataset]:
    """A run's job and trained model, and the rows of `data` or else the job's validation rows."""
    job, model = open_model(run, job_file)
    if data:
        rows, notes = read_rows(run, job, data, Options(**flags), labelled=labelled)
        for note in [
            *notes,
            *(model.describe_new_ids(rows) if isinstance(model, LogNetwork) else ()),
        ]:
            print(note, file=sys.stderr)
        return job, model, rows
    if job.validation is None:
        raise ValueError("This job has no validation data. Name a file: evaluate RUN DATA.")
    return job, model, dataset_for(job.validation, job.collate)


def read_rows(
    run: Path, job: Job, data: Path, options: Options, *, labelled: bool
) -> tuple[Dataset, list[str]]:
    """The rows, and notes on how they were read."""
    source = RunDirectory(run).settings().get("source") or {}
    if (kind := source.get("kind")) == "table":
        rows, notes = read_new_rows(source["recipe"], data, options, labelled=labelled)
    elif is_stream_source(data) or (_is_streamed(job) and is_parquet(data)):
        from workers.data.streams.peeking import column_types

        names = list(options.select(column_types(data)))
        if isinstance(job.train, Stream):  # which may leave out columns that cannot be read
            names = [name for name in names if name in job.train.schema.names]
        rows, notes = stream(data, names), []
    else:
        table = read_table(data, options)
        with naming(data):
            columns = from_columns(table.columns) if kind == "digits" else _renamed(table, job)
        rows, notes = as_dataset(columns), table.notes
    return rows, notes


def _is_streamed(job: Job) -> bool:
    """Whether the job's batches are a stream's. Its files need not be here any more."""
    is_gone = isinstance(job.train, str | os.PathLike) and not locate(job.train).exists()
    return (
        isinstance(job.train, Stream)
        or is_stream_source(job.train)
        or (is_gone and not locate(job.train).suffix)
    )


def _renamed(table: FileTable, job: Job) -> Arrays:
    """The columns, also under the job's names for them. Adds a note for each with NaN."""
    columns = dict(table.columns)
    # Other kinds of training data would have to be opened, and need not be here any more.
    for name in job.train if isinstance(job.train, Mapping) else table.columns:
        if (found := find_column(name, table.columns)) is None:
            continue
        column = columns[name] = table.columns[found]
        if column.ndim == 1 and column.dtype.kind == "f" and (gaps := np.isnan(column)).any():
            table.notes.append(
                f"Column {found!r} has no value in {gaps.sum():,} row(s), from "
                f"{table.locate(int(gaps.argmax()))} on. The job gets NaN there."
            )
    return columns


@contextmanager
def explaining_absent_columns(rows: Dataset) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        names = some_of(rows[np.zeros(1, np.int64)])
        asked = error.args[0] if error.args else None
        raise ValueError(
            f"The job asked for {asked!r}, but the data's columns are {names}."
        ) from error
