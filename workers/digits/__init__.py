"""The embedded job: 1,797 handwritten digits of 8 by 8 pixels. NOTICE has their credit."""

import gzip
from importlib import resources
from typing import Any

import numpy as np

from parameter_server import optim
from tapes import nn
from workers.data.columns import Arrays
from workers.data.formats.table import find_column
from workers.job import Job

__all__ = ["job"]

_PIXELS = 64
_FULL_INK = 16


def job(lr: float = 0.005, hidden: int = 128) -> Job:
    """A small dense network, with every fifth image held out."""
    packed = resources.files(__name__).joinpath("digits.csv.gz").read_bytes()
    rows = np.loadtxt(gzip.decompress(packed).decode().splitlines(), np.int64, delimiter=",")
    data = from_columns({"x": rows[:, :_PIXELS], "y": rows[:, _PIXELS]})
    is_held_out = np.arange(len(rows)) % 5 == 0
    return Job(
        model=nn.Sequential(nn.Linear(_PIXELS, hidden), nn.ReLU(), nn.Linear(hidden, 10)),
        loss=_loss,
        metrics=_metrics,
        predict=_predict,
        optimizer=optim.Adam(lr),
        train={name: column[~is_held_out] for name, column in data.items()},
        validation={name: column[is_held_out] for name, column in data.items()},
        batch_size=128,
        epochs=15,
        micro_batches=4,
    )


def from_columns(columns: Arrays) -> Arrays:
    """The job's columns from a file's: 64 pixels from 0 to 16, and perhaps the digit."""
    names = (find_column(name, columns) for name in ("y", "digit", "label", "target"))
    label = next(filter(None, names), None)
    if label is None and len(columns) == _PIXELS + 1:
        label = list(columns)[-1]
    parts = [array.reshape(len(array), -1) for name, array in columns.items() if name != label]
    width = sum(part.shape[1] for part in parts if part.dtype.kind in "iuf")
    if width != _PIXELS or any(part.dtype.kind not in "iuf" for part in parts):
        raise ValueError(
            f"A digit is {_PIXELS} numbers from 0 to {_FULL_INK}, and perhaps a column 'digit'; "
            f"this data has {width} numbers a row in {len(parts)} other columns."
        )
    images = np.hstack(parts).astype(np.float32)
    return {"x": images} | ({"y": columns[label]} if label else {})


def _loss(model: Any, batch: Arrays) -> Any:
    return nn.cross_entropy(model(batch["x"]), batch["y"])


def _metrics(model: Any, batch: Arrays) -> dict[str, Any]:
    return {"accuracy": nn.accuracy(model(batch["x"]), batch["y"])}


def _predict(model: Any, batch: Arrays) -> Arrays:
    probabilities = nn.softmax(model(batch["x"]), -1)
    return {"prediction": probabilities.argmax(axis=1), "probability": probabilities}
