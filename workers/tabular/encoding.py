"""A table's rows as the model's batches."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from workers.data.columns import Arrays
from workers.data.datasets import Columns, Dataset, as_dataset
from workers.data.formats.files import naming, read_table
from workers.data.formats.table import FileTable, Options, find_column, some_of, table_of
from workers.tabular.columns import UNKNOWN, CategoricalFeature, NumericFeature
from workers.tabular.targets import TASKS, Target, labelled_rows

Recipe = dict[str, Any]


@dataclass(frozen=True)
class Encoder:
    """From raw columns to a batch, as a recipe says."""

    numeric: list[NumericFeature]
    categorical: list[CategoricalFeature]
    target: Target

    @classmethod
    def of(cls, recipe: Recipe) -> "Encoder":
        if recipe["version"] != 1:
            raise ValueError("This run was made by a newer Tapefleet. Upgrade to use it.")
        return cls(
            [NumericFeature(**each) for each in recipe["columns"] if each["kind"] != "text"],
            [CategoricalFeature(**each) for each in recipe["columns"] if each["kind"] == "text"],
            TASKS[recipe["target"]["task"]](**recipe["target"]),
        )

    @property
    def features(self) -> list[NumericFeature | CategoricalFeature]:
        return [*self.numeric, *self.categorical]

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each column's rows start in the one embedding table, then the table's size."""
        return np.cumsum([0, *(len(column.labels) + 1 for column in self.categorical)])

    def embedding_rows(self, codes: np.ndarray) -> np.ndarray:
        rows: np.ndarray = codes - UNKNOWN + self.offsets[:-1]
        return rows

    def __call__(self, raw: Arrays) -> Arrays:
        batch: Arrays = {}
        if self.numeric:
            batch["numbers"] = np.hstack([c.encode(raw[c.name]) for c in self.numeric])
        if self.categorical:
            codes = np.column_stack([c.encode(raw[c.name]) for c in self.categorical])
            batch["categories"] = self.embedding_rows(codes)
        if self.target.name in raw:
            batch["target"] = self.target.encode(raw[self.target.name])
        return batch

    def rows_of(self, raw: Arrays, rows: np.ndarray) -> Dataset:
        """Those rows encoded: now if they are in memory, else a batch at a time."""
        if (source := Columns(raw)).columns is None:
            return _Encoded(self, source, rows)
        return Columns(self(source[rows]))


class _Encoded(Dataset):
    def __init__(self, encoder: Encoder, source: Dataset, rows: np.ndarray) -> None:
        self.encoder, self.source, self.rows, self.length = encoder, source, rows, len(rows)

    def __getitem__(self, indices: np.ndarray) -> Arrays:
        return self.encoder(self.source[self.rows[indices]])


def read_new_rows(
    recipe: Recipe, data: Any, options: Options, *, labelled: bool
) -> tuple[Dataset, list[str]]:
    """A file or columns in memory, encoded as the training file was; and notes on the reading."""
    encoder, trained = Encoder.of(recipe), recipe["options"]
    options = options_as_in_training(recipe, options, labelled=labelled)
    if is_file := isinstance(data, str | os.PathLike):
        table = read_table(data, options)
        has_point = table.dialect.get("decimal") == "."
        if trained["decimal"] == "," and has_point and not options.decimal:
            table.notes.append(
                "Training was given --decimal , but this file is read with a decimal point. If its "
                "1.799 is 1799, pass --decimal , again."
            )
    else:
        given = as_dataset(data)
        table = table_of(given[np.arange(len(given))], options)
    with naming(data if is_file else "The data"):
        rows = check_table(encoder, table, options, labelled=labelled)
    return encoder.rows_of(table.columns, rows), table.notes


def options_as_in_training(recipe: Recipe, options: Options, *, labelled: bool) -> Options:
    encoder, trained = Encoder.of(recipe), recipe["options"]
    needed = [*encoder.features, *[encoder.target] * labelled]
    is_headless = options.header_line is None and trained["header_line"] == 0
    return replace(
        options,
        kinds={column.name: column.kind for column in needed},
        dialect=recipe["habits"],
        missing=list(dict.fromkeys([*trained["missing"], *options.missing])),
        text=list(dict.fromkeys([*trained["text"], *options.text])),
        header_line=0 if is_headless else options.header_line,
    )


def check_table(
    encoder: Encoder, table: FileTable, options: Options, *, labelled: bool
) -> np.ndarray:
    """Give the table training's names and kinds, or refuse it. Returns the rows to use."""
    _interpret_objects(table, options)
    match_names(table, list(options.kinds or ()))
    for column in encoder.features:
        column.check(table.columns[column.name], table)
    if not labelled:
        return np.arange(table.rows)
    rows = labelled_rows(encoder.target.name, table)
    encoder.target.check(table.columns[encoder.target.name], rows, table)
    return rows


def _interpret_objects(table: FileTable, options: Options) -> None:
    """Parse text and Python objects in numeric and date columns, as a CSV file's cells are."""
    import pyarrow as pa  # which workers have no use for

    from workers.data.formats.text.cells import Cells

    for name, kind in options.select(table.columns).items():
        column = table.columns[name]
        if kind in ("number", "date") and column.ndim == 1 and column.dtype.kind in "OU":
            texts = ["" if value is None else str(value) for value in column.tolist()]
            cells = Cells(name, pa.chunked_array([texts], pa.string()), kind, table, options)
            table.columns[name] = cells.read(",")


def match_names(table: FileTable, names: list[str]) -> None:
    found = matching_names(names, table.columns)
    table.columns = {name: table.columns[other] for name, other in zip(names, found, strict=True)}


def matching_names(names: list[str], present: Collection[str]) -> list[str]:
    """What the data calls each of the columns that the model was trained with."""
    found = {name: find_column(name, present) for name in names}
    if absent := [name for name in names if found[name] is None]:
        raise ValueError(f"It lacks columns that the model was trained with: {some_of(absent)}.")
    if len(set(found.values())) < len(names):
        merged = [name for name in names if list(found.values()).count(found[name]) > 1]
        raise ValueError(f"It has one column for {some_of(merged)}, which differed in training.")
    return [str(found[name]) for name in names]
