"""The default network for a table, and its job."""

import math
import warnings
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from parameter_server import optim
from tapes import nn
from workers.data.columns import Arrays
from workers.data.formats.files import for_python, keywords_for_flags
from workers.data.formats.table import Options
from workers.job import Best, Job
from workers.tabular.encoding import Encoder, Recipe, read_new_rows
from workers.tabular.split import training_data
from workers.tabular.targets import Classification

_ROWS_AT_ONCE = 4096


class TableNetwork(nn.Module):
    """Dense layers over a row's standardised numbers and its categories' embeddings."""

    def __init__(self, recipe: Recipe, dropout: float) -> None:
        super().__init__()
        encoder, width = Encoder.of(recipe), recipe["sizes"]["embedding"]
        self._target = encoder.target
        self._read = partial(read_new_rows, recipe, options=Options(), labelled=False)
        inputs = sum(column.width for column in encoder.numeric)
        if encoder.categorical:
            self.embedding = nn.Embedding(int(encoder.offsets[-1]), width)
            # Starting at zero, a category has no effect until the data gives it one.
            self.embedding.weight.data = np.zeros(self.embedding.weight.shape, np.float32)
            inputs += width * len(encoder.categorical)
        widths = [inputs, *recipe["hidden"]]
        layers: list[nn.Module] = []
        for before, after in pairwise(widths):
            layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(dropout)]
        self.layers = nn.Sequential(*layers, nn.Linear(widths[-1], encoder.target.outputs))

    def forward(self, batch: Arrays) -> Any:
        inputs = [batch["numbers"]] if "numbers" in batch else []
        if (codes := batch.get("categories")) is not None:
            inputs.append(self.embedding(codes).reshape(len(codes), -1))
        if not inputs:
            raise ValueError("A table's rows must be encoded first: use model.predict(data).")
        return self.layers(inputs[0] if len(inputs) == 1 else np.concatenate(inputs, axis=1))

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
) -> Job:
    """The job that a recipe describes. It opens the data file only once rows are asked for."""
    encoder, data, sizes = Encoder.of(recipe), training_data(recipe), recipe["sizes"]
    return Job(
        model=TableNetwork(recipe, dropout),
        loss=encoder.target.loss,
        metrics=encoder.target.metrics,
        predict=encoder.target.predict,
        optimizer=optim.AdamW(lr, weight_decay=weight_decay),
        train=data["train"],
        validation=data["validation"],
        batch_size=sizes["batch_size"],
        epochs=sizes["epochs"],
        best=Best("loss", "min", sizes["patience"] if patience is None else patience),
        seed=recipe["seed"],
        micro_batches=sizes["micro_batches"],
    )
