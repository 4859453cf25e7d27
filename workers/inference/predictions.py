"""A job's predictions, and how they are written as CSV."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, TextIO

import numpy as np

from workers.data.collating import collated
from workers.data.columns import Arrays, to_array
from workers.data.datasets import Dataset
from workers.job import Job
from workers.models import model_for
from workers.system import logger
from workers.worker.seeding import seeded_globals

# A spreadsheet may also split a cell at a semicolon or a tab, and run what follows.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[-+=@])|^(?=[\t\r])")
_HARMLESS = re.compile(r"[-+](\d+([.,]\d+)?([eE][-+]?\d+)?)?")


def predict_of(job: Job) -> Callable[..., Any]:
    if job.predict is None:
        raise ValueError(
            "This job does not say what to predict. Give its Job a function such as "
            "predict=lambda model, batch: {'prediction': model(batch['x'])}; no new run is needed."
        )
    return job.predict


def predictions(job: Job, module: Any, data: Dataset) -> Iterator[Arrays]:
    """The columns that `job.predict` gives, a batch at a time, in row order."""
    predict, model, rows_with_nan = predict_of(job), model_for(job, module), 0
    for start in range(0, len(data), job.batch_size):
        rows = np.arange(start, min(start + job.batch_size, len(data)))
        rng = partial(np.random.default_rng, [job.seed, start])
        with seeded_globals(job.seed, "prediction", start):
            batch = collated(data[rows], job.collate)
            outputs = model.predict(predict, batch, rng)
        if not isinstance(outputs, Mapping) or not outputs:
            raise TypeError(
                f"predict must return named columns, as in {{'prediction': values}}, not "
                f"{outputs if isinstance(outputs, Mapping) else type(outputs).__name__}."
            )
        columns = {str(name): to_array(name, values) for name, values in outputs.items()}
        for name, column in columns.items():
            if column.shape[:1] != rows.shape:
                raise ValueError(
                    f"predict gave {name!r} the shape {column.shape} for {len(rows)} rows. "
                    "It must give one entry for each row."
                )
        floats = [x.reshape(len(rows), -1) for x in columns.values() if x.dtype.kind == "f"]
        rows_with_nan += int(np.any([np.isnan(x).any(axis=1) for x in floats], axis=0).sum())
        yield columns
    if rows_with_nan:
        logger.warning(
            "%d of %d predictions hold NaN. Look for empty cells or huge numbers in those rows.",
            *(rows_with_nan, len(data)),
        )


def write_csv(batches: Iterable[Arrays], stream: TextIO) -> None:
    """One line for each row. A column with several values a row becomes `name_0`, `name_1`..."""
    writer = csv.writer(stream, lineterminator="\n")
    for place, batch in enumerate(batches):
        columns = {}
        for name, array in batch.items():
            for index in np.ndindex(array.shape[1:]):
                columns["_".join([name, *map(str, index)])] = _texts(array[:, *index])
        if place == 0:
            writer.writerow(map(escape_formula, columns))
        writer.writerows(zip(*columns.values(), strict=True))


def escape_formula(text: str) -> str:
    """Text that no spreadsheet runs as a formula. Numbers and a lone sign stay as they are."""
    return text if _HARMLESS.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def _texts(column: np.ndarray) -> list[str]:
    if column.dtype.hasobject:
        column = np.where(np.equal(column, np.array(None)), "", column)
    texts: list[str] = column.astype(str).tolist()
    if column.dtype.kind in "biuf":
        return texts
    safe = {text: escape_formula(text) for text in set(texts)}
    return [safe[text] for text in texts]
