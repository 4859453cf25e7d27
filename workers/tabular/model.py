"""The default networks for a table and for a log, and their jobs."""

import math
import re
import warnings
from functools import partial, reduce
from itertools import pairwise
from operator import add
from typing import Any

import numpy as np

from parameter_server import optim
from tapes import nn
from workers.data.columns import Arrays
from workers.data.datasets import Dataset
from workers.data.formats.files import for_python, keywords_for_flags
from workers.data.formats.table import Options
from workers.data.ragged import Ragged
from workers.job import Best, Job
from workers.tabular.encoding import Encoder, Recipe
from workers.tabular.targets import Classification
from workers.tabular.versions import LOG, encoder_of, read_new_rows, training_data

_ROWS_AT_ONCE = 4096
_TABLE_LR = 0.05


class _Network(nn.Module):
    """A model that knows its recipe, and so can predict from raw data."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._target = encoder_of(recipe).target
        needed = {name: value for name, value in recipe.items() if name != "files"}
        self._read = partial(read_new_rows, needed, options=Options(), labelled=False)

    def predict(self, data: Any) -> Arrays:
        """The columns of `tapefleet predict`, for a file, a DataFrame or a mapping of columns."""
        with keywords_for_flags():
            rows, notes = self._read(data)
        for note in notes:
            warnings.warn(for_python(note), stacklevel=2)
        chunks = np.array_split(np.arange(len(rows)), math.ceil(len(rows) / _ROWS_AT_ONCE))
        parts = [self._target.predict(self, rows[chunk]) for chunk in chunks]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        if isinstance(self._target, Classification):
            columns["prediction"] = self._target.as_read(columns["prediction"])
        return columns


class TableNetwork(_Network):
    """Dense layers over a row's standardised numbers and its categories' embeddings."""

    def __init__(self, recipe: Recipe, dropout: float) -> None:
        super().__init__(recipe)
        encoder, width = Encoder.of(recipe), recipe["sizes"]["embedding"]
        inputs = sum(column.width for column in encoder.numeric)
        if encoder.categorical:
            self.embedding = nn.Embedding(int(encoder.offsets[-1]), width)
            # Starting at zero, a category has no effect until the data gives it one.
            self.embedding.weight.data = np.zeros(self.embedding.weight.shape, np.float32)
            inputs += width * len(encoder.categorical)
        self.layers = _dense([inputs, *recipe["hidden"]], encoder.target.outputs, dropout)

    def forward(self, batch: Arrays) -> Any:
        inputs = [batch["numbers"]] if "numbers" in batch else []
        if (codes := batch.get("categories")) is not None:
            inputs.append(self.embedding(codes).reshape(len(codes), -1))
        if not inputs:
            raise ValueError("A table's rows must be encoded first: use model.predict(data).")
        return self.layers(inputs[0] if len(inputs) == 1 else np.concatenate(inputs, axis=1))


class LogNetwork(_Network):
    """A DeepFM: dense layers over a row's numbers and its ids' rows, and those rows' products.

    A row's first number is its id's own weight, and the others are its factors. Among more than
    two classes, a layer weighs the products for each.
    """

    def __init__(self, recipe: Recipe, dropout: float, limits: dict[str, Any]) -> None:
        super().__init__(recipe)
        encoder, width = encoder_of(recipe), recipe["sizes"]["embedding"]
        self.tables = nn.ModuleDict()
        for ids in encoder.ids:
            name = re.sub(r"\W", "_", ids.name)
            while name in self.tables or hasattr(self.tables, name):
                name += "_"
            layer = nn.DynamicEmbeddingBag if ids.is_list else nn.DynamicEmbedding
            self.tables[name] = layer(width, **limits)
        inputs = width * len(encoder.ids) + sum(column.width for column in encoder.numeric)
        outputs = encoder.target.outputs
        self.layers = _dense([inputs, *recipe["hidden"]], outputs, dropout)
        if encoder.ids:
            self.products = nn.Linear(width, outputs, bias=False)
            if outputs <= 2:
                self.products.weight.data = np.eye(outputs, dtype=np.float32)[:, -1:].repeat(
                    width, 1
                )
            self._is_factor = np.arange(width) > 0

    def forward(self, batch: Arrays) -> Any:
        if "numbers" not in batch and "ids 0" not in batch:
            raise ValueError("A log's rows must be encoded first: use model.predict(data).")
        fields = [table(batch[f"ids {n}"]) for n, table in enumerate(self.tables.values())]
        if not fields:
            return self.layers(batch["numbers"])
        # The products of all pairs add up to half of the sum's square less the sum of squares.
        total, squares = reduce(add, fields), reduce(add, [field * field for field in fields])
        terms = np.where(self._is_factor, 0.5 * (total * total - squares), total)
        numbers = [batch["numbers"]] if "numbers" in batch else []
        return self.layers(np.concatenate([*fields, *numbers], axis=1)) + self.products(terms)

    def describe_new_ids(self, rows: Dataset) -> list[str]:
        """Some new ids are normal. A column of them has usually changed its spelling."""
        batch, shares = rows[np.arange(count := min(len(rows), _ROWS_AT_ONCE))], []
        for place, (name, table) in enumerate(self.tables.items()):
            column, known = batch[f"ids {place}"], table.keys
            keys = column.values if isinstance(column, Ragged) else column
            if new := np.sum(known.searchsorted(keys) == known.searchsorted(keys, "right")):
                shares.append(f"{name} {100 * new / len(keys):.3g}%")
        title = f"Ids that the model has no row for, in the first {count:,} rows"
        return [f"{title}: {', '.join(shares)}."] if shares else []


def _dense(widths: list[int], outputs: int, dropout: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(dropout)]
    return nn.Sequential(*layers, nn.Linear(widths[-1], outputs))


def choose_sizes(encoder: Encoder, rows: int) -> dict[str, int]:
    """The recipe keeps these, so that a later release's choice cannot change a stored run."""
    most = max((len(column.labels) for column in encoder.categorical), default=0)
    batch_size = min(1024, max(32, 2 ** round(math.log2(rows / 64))))
    return {
        "embedding": min(16, max(4, math.ceil(math.sqrt(most)))),
        "batch_size": batch_size,
        "micro_batches": 2 if batch_size < 128 else 4,
        "epochs": 200,
        # An epoch of a small table is too few steps to judge by.
        "patience": min(50, max(5, 300 // math.ceil(rows / batch_size))),
    }


def job(
    recipe: Recipe,
    lr: float = 1e-3,
    dropout: float = 0.1,
    weight_decay: float = 0.01,
    patience: int | None = None,
    *,
    table_lr: float | None = None,
    min_count: int | None = None,
    steps_to_live: int | None = None,
    max_rows: int | None = None,
) -> Job:
    """The job that a recipe describes. It opens the data only once rows are asked for.

    The last four settings are those of a log's dynamic tables.
    """
    encoder, data, sizes = encoder_of(recipe), training_data(recipe), recipe["sizes"]
    limits = {"min_count": min_count, "steps_to_live": steps_to_live, "max_rows": max_rows}
    limits = {name: limit for name, limit in limits.items() if limit is not None}
    optimizer: Any = optim.AdamW(lr, weight_decay=weight_decay)
    model: nn.Module
    if recipe["version"] == LOG:
        model = LogNetwork(recipe, dropout, limits)
        if encoder.ids:
            for_tables = optim.RowWiseAdagrad(_TABLE_LR if table_lr is None else table_lr)
            optimizer = optim.groups({"tables.*": for_tables, "*": optimizer})
    elif limits or table_lr is not None:
        raise ValueError(
            f"{next(iter(limits), 'table_lr')} is for the dynamic tables of a folder of logs, and "
            "a single file has none."
        )
    else:
        model = TableNetwork(recipe, dropout)
    return Job(
        model=model,
        loss=encoder.target.loss,
        metrics=encoder.target.metrics,
        predict=encoder.target.predict,
        optimizer=optimizer,
        train=data["train"],
        validation=data["validation"],
        batch_size=sizes["batch_size"],
        epochs=sizes["epochs"],
        best=Best("loss", "min", sizes["patience"] if patience is None else patience),
        seed=recipe["seed"],
        micro_batches=sizes["micro_batches"],
    )
