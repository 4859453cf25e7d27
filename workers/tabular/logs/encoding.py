"""A log's rows as the model's batches."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from workers.data.columns import is_instance
from workers.data.datasets import Columns, Dataset
from workers.data.formats.files import naming, read_table
from workers.data.formats.table import Options, some_of
from workers.data.ragged import Column, Ragged
from workers.data.streams import is_parquet, is_stream_source, names_files
from workers.data.streams.dataset import Stream
from workers.data.streams.opening import Footers
from workers.data.streams.schema import plain_type
from workers.tabular.columns import UNKNOWN, label_of
from workers.tabular.encoding import Recipe, matching_names
from workers.tabular.logs.features import FEATURES, Clock, Ids, Quantity, as_array, numbers_of
from workers.tabular.targets import TASKS, Classification, Target


@dataclass(frozen=True)
class LogEncoder:
    """From an Arrow table to a batch, as a recipe says."""

    numeric: list[Quantity | Clock]
    ids: list[Ids]
    target: Target

    @classmethod
    def of(cls, recipe: Recipe) -> "LogEncoder":
        features = [FEATURES[each["kind"]](**each) for each in recipe["columns"]]
        return cls(
            [each for each in features if not isinstance(each, Ids)],
            [each for each in features if isinstance(each, Ids)],
            TASKS[recipe["target"]["task"]](**recipe["target"]),
        )

    @property
    def features(self) -> list[Quantity | Clock | Ids]:
        return [*self.numeric, *self.ids]

    def names(self, *, labelled: bool) -> list[str]:
        names = dict.fromkeys(each.name for each in self.features)
        return [*names, *[self.target.name] * labelled]

    def encode(self, names: list[str], table: Any) -> dict[str, Column]:
        """`names` are what training called the table's columns."""
        columns = {n: plain(column) for n, column in zip(names, table.columns, strict=True)}

        def encoded(feature: Quantity | Clock | Ids) -> Column:
            with naming_column(feature.name):
                return feature.encode(columns[feature.name])

        batch = {f"ids {place}": encoded(each) for place, each in enumerate(self.ids)}
        if self.numeric:
            batch["numbers"] = np.hstack([encoded(each) for each in self.numeric])
        if self.target.name in columns:
            batch["target"], batch["labelled"] = self.encode_target(columns[self.target.name])
        return batch

    def encode_target(self, column: Any) -> tuple[np.ndarray, np.ndarray]:
        """The targets, and which rows have one. A stream keeps the others, to count for nothing."""
        target = self.target
        with naming_column(target.name):
            if not isinstance(target, Classification):
                values = target.encode(numbers_of(target.name, column))
                return np.nan_to_num(values), ~np.isnan(values)
            if pa.types.is_null(column.type):
                column = column.cast(pa.int8())
            encoded = column.dictionary_encode(null_encoding="encode")
            labels = as_array(target.name, encoded.dictionary)
            codes = target.encode(labels)
            if new := [name for each in labels[codes == UNKNOWN] if (name := label_of(each))]:
                raise ValueError(
                    f"It has {new[0]!r}, but the model knows only the classes "
                    f"{some_of(target.spellings)}."
                )
        codes = codes[encoded.indices.to_numpy()]
        return codes, codes != UNKNOWN

    def stream(self, footers: Footers, *, labelled: bool) -> Stream:
        names = self.names(labelled=labelled)
        with naming(footers.source):
            found = matching_names(names, footers.types)
        return footers.stream(found).map(partial(self.encode, names))


def plain(column: Any) -> Any:
    """One array, without a dictionary or the like."""
    column = column.cast(plain_type(column.type))
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


@contextmanager
def naming_column(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, pa.ArrowNotImplementedError) as error:
        text = str(error)
        if text.startswith(f"Column {name!r}"):
            raise
        raise ValueError(f"Column {name!r}: {text[:1].upper()}{text[1:]}") from None


def read_new_rows(
    recipe: Recipe, data: Any, options: Options, *, labelled: bool
) -> tuple[Dataset, list[str]]:
    """Files or columns in memory, encoded as the log was; and notes on the reading."""
    encoder = LogEncoder.of(recipe)
    if is_stream_source(data) or (names_files(data) and is_parquet(data)):
        return encoder.stream(Footers(data), labelled=labelled), []
    names, notes = encoder.names(labelled=labelled), []
    place = data if names_files(data) else "The data"
    if names_files(data):
        # A column that is both an id and a number is read as a number.
        kinds = {each.name: each.read_as for each in reversed(encoder.features)}
        kinds |= {encoder.target.name: encoder.target.kind} if labelled else {}
        table = read_table(data, replace(options, kinds=kinds))
        data, notes = table.columns, table.notes
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        keys = dict.fromkeys(key for row in data for key in row)
        data = {key: [row.get(key) for row in data] for key in keys}
    if not isinstance(data, Mapping) and not is_instance(data, "pandas", "DataFrame"):
        table = pa.table(data)
        data = dict(zip(table.column_names, table.columns, strict=True))
    with naming(place):
        found = matching_names(names, list(data))
        table = pa.table([_to_arrow(name, data[name]) for name in found], names)
        if not len(table):
            raise ValueError("It has no rows.")
        return Columns(encoder.encode(names, table)), notes


def _to_arrow(name: str, column: Iterable[Any]) -> Any:
    with naming_column(name):
        if isinstance(column, pa.Array | pa.ChunkedArray):
            return column
        if isinstance(column, Ragged):
            offsets = np.append(column.offsets, len(column.values))
            return pa.LargeListArray.from_arrays(offsets, _to_arrow(name, column.values))
        if isinstance(column, np.ndarray) and column.ndim > 1:
            flat = pa.array(column.ravel(), from_pandas=True)
            return pa.FixedSizeListArray.from_arrays(flat, column[0].size)
        try:
            return pa.array(column, from_pandas=True)
        except OverflowError:  # ids past int64 have the same keys as text
            return pa.array(list(map(_spelled, column)), from_pandas=True)


def _spelled(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_spelled, value))
    return str(value) if isinstance(value, int | np.integer) else value
