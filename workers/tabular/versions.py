"""The two kinds of recipe: for a table in one file, and for a log, whose modules need pyarrow."""

from collections.abc import Mapping
from typing import Any

from workers.data.datasets import Dataset
from workers.data.formats.table import Options
from workers.tabular import encoding, split
from workers.tabular.encoding import Recipe

TABLE, LOG = 1, 2  # a recipe's "version"


def encoder_of(recipe: Recipe) -> Any:
    if recipe["version"] != LOG:
        return encoding.Encoder.of(recipe)
    from workers.tabular.logs.encoding import LogEncoder

    return LogEncoder.of(recipe)


def training_data(recipe: Recipe) -> Mapping[str, Dataset]:
    if recipe["version"] != LOG:
        return split.training_data(recipe)
    from workers.tabular.logs.split import training_data

    return training_data(recipe)


def read_new_rows(
    recipe: Recipe, data: Any, options: Options, *, labelled: bool
) -> tuple[Dataset, list[str]]:
    """Files or columns in memory, encoded as in training; and notes on the reading."""
    if recipe["version"] != LOG:
        return encoding.read_new_rows(recipe, data, options, labelled=labelled)
    from workers.tabular.logs.encoding import read_new_rows

    return read_new_rows(recipe, data, options, labelled=labelled)
