"""A finished run's model, and a file's rows as that run's job takes them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tapes import nn
from workers import digits
from workers.data.datasets import Arrays, Dataset, as_dataset
from workers.data.formats.files import naming, read_table
from workers.data.formats.table import FileTable, Options, find_column, some_of
from workers.job import Job
from workers.result import load
from workers.runs import sources
from workers.runs.directory import RunDirectory
from workers.tabular.encoding import read_new_rows


def restore(run: Path, job_file: Path | None) -> tuple[Job, nn.Module]:
    result = load(run)
    job = sources.rebuild(run, job_file)
    return job, result.restore(job.model)


def read_rows(
    run: Path, job: Job, data: Path, options: Options, *, labelled: bool
) -> tuple[Dataset, list[str]]:
    """The rows, and notes on how they were read."""
    source = RunDirectory(run).settings().get("source") or {}
    if source.get("kind") == "table":
        return read_new_rows(source["recipe"], data, options, labelled=labelled)
    table = read_table(data, options)
    with naming(data):
        is_digits = source.get("kind") == "digits"
        columns = digits.from_columns(table.columns) if is_digits else _as_in_training(table, job)
    return as_dataset(columns), table.notes


def _as_in_training(table: FileTable, job: Job) -> Arrays:
    """The columns, with those that the job has under its names. The table notes their gaps."""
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
