"""The two tasks. Each has its encoding, loss, metrics, predictions and baseline in one class.

A batch of a log also has the rows without a target, and `labelled` to tell them from the others.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

import tapes
from tapes import nn
from workers.data.columns import Arrays, to_array
from workers.data.formats.table import FileTable, Kind, fold_name, some_of
from workers.tabular.columns import (
    MOST_CATEGORIES,
    UNKNOWN,
    NumericFeature,
    Vocabulary,
    count_labels,
    label_of,
    learn_numeric,
    note_outliers,
    refuse_infinities,
    usual_range,
)

MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class Classification:
    name: str
    task: Literal["classification"]
    kind: Kind
    labels: list[str]
    spellings: list[str]  # the labels as the training file wrote them
    commonest: int

    @property
    def outputs(self) -> int:
        return len(self.labels)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.labels)

    def check(self, column: np.ndarray, rows: np.ndarray, table: FileTable) -> None:
        if (unknown := rows[self.encode(column[rows]) == UNKNOWN]).size:
            raise ValueError(
                f"Column {self.name!r} has {label_of(column[unknown[0]])!r} in "
                f"{table.locate(int(unknown[0]))}, but the model knows only the classes "
                f"{some_of(self.spellings)}."
            )

    def encode(self, column: np.ndarray) -> np.ndarray:
        return self._vocabulary.codes(_as_labels(column))

    def loss(self, model: Any, batch: Arrays) -> Any:
        return nn.cross_entropy(model(batch), batch["target"], ignore_index=_ignored(batch))

    def metrics(self, model: Any, batch: Arrays) -> dict[str, Any]:
        logits, targets, ignored = model(batch), batch["target"], _ignored(batch)
        scores = {"accuracy": nn.accuracy(logits, targets, ignore_index=ignored)}
        if self.outputs == 2:
            odds = logits[:, 1] - logits[:, 0]
            scores["auc"] = tapes.metrics.auc(odds, targets.astype(np.int8), ignore_index=ignored)
            scores["log_loss"] = nn.cross_entropy(logits, targets, ignore_index=ignored)
        return scores

    def predict(self, model: Any, batch: Arrays) -> Arrays:
        probabilities = nn.softmax(model(batch), -1)
        names = (f"probability_{spelling}" for spelling in self.spellings)
        prediction = np.take_along_axis(np.array(self.spellings), probabilities.argmax(axis=1), 0)
        return {"prediction": prediction, **dict(zip(names, probabilities.T, strict=True))}

    def as_read(self, predicted: np.ndarray) -> np.ndarray:
        """Predicted spellings as the values that reading them gives."""
        if self.kind == "text":
            return predicted
        numbers = to_array(self.name, list(map(_number, self.labels)))
        return np.take(numbers, Vocabulary(self.spellings).codes(predicted))

    def baseline(self, targets: np.ndarray) -> dict[str, float]:
        shares = np.unique(targets, return_counts=True)[1] / len(targets)
        entropy = {"log_loss": abs(float(shares @ np.log(shares)))} if self.outputs == 2 else {}
        return {"accuracy": float(np.mean(targets == self.commonest)), **entropy}

    def verdict(self, metrics: Mapping[str, float], baseline: Mapping[str, float]) -> str:
        text = (
            f"Accuracy {metrics['accuracy']:.3f}, against {baseline['accuracy']:.3f} for always "
            f"answering {self.spellings[self.commonest]!r}."
        )
        if "log_loss" in baseline and "auc" in metrics:  # the first release stored neither
            text += (
                f"\nAUC {metrics['auc']:.4f} and log loss {metrics['log_loss']:.4f}, against 0.5 "
                f"and {baseline['log_loss']:.4f} for always answering the classes' shares."
            )
        return text

    def describe(self) -> str:
        return f"target, {self.outputs:,} classes ({some_of(self.spellings, 6)})"


@dataclass(frozen=True)
class Regression:
    """The model learns the standardised value. All that it reports is in the target's units."""

    name: str
    task: Literal["regression"]
    kind: Kind
    mean: float
    deviation: float
    outputs: ClassVar[int] = 1

    def check(self, column: np.ndarray, rows: np.ndarray, table: FileTable) -> None:
        NumericFeature(self.name, "number", [self.mean], [self.deviation], 0).check(column, table)

    def encode(self, column: np.ndarray) -> np.ndarray:
        standard = (column.astype(np.float64).reshape(-1, 1) - self.mean) / self.deviation
        return standard.astype(np.float32)

    def loss(self, model: Any, batch: Arrays) -> Any:
        if (labelled := batch.get("labelled")) is None:
            return nn.mse_loss(model(batch), batch["target"])
        errors = np.where(labelled, model(batch) - batch["target"], 0)
        return tapes.Mean((errors * errors).sum(), labelled.sum())

    def metrics(self, model: Any, batch: Arrays) -> dict[str, Any]:
        errors, targets = model(batch) - batch["target"], batch["target"]
        labelled = batch.get("labelled", np.ones_like(targets, bool))
        return {
            "r2": tapes.Collect(_r_squared, errors, targets, labelled),
            "rmse": tapes.Collect(self._rmse, errors, labelled),
        }

    def predict(self, model: Any, batch: Arrays) -> Arrays:
        return {"prediction": model(batch)[:, 0].astype(np.float64) * self.deviation + self.mean}

    def baseline(self, targets: np.ndarray) -> dict[str, float]:
        return {"r2": _r_squared(targets, targets), "rmse": self._rmse(targets)}

    def verdict(self, metrics: Mapping[str, float], baseline: Mapping[str, float]) -> str:
        return (
            f"R squared {metrics['r2']:.3f} and RMSE {metrics['rmse']:.4g}, against "
            f"{baseline['r2']:.3f} and {baseline['rmse']:.4g} for always answering {self.mean:.4g}."
        )

    def describe(self) -> str:
        return f"target, a number, mean {self.mean:.4g}, deviation {self.deviation:.4g}"

    def _rmse(self, errors: np.ndarray, rows: Any = ...) -> float:
        return self.deviation * math.sqrt(np.square(errors[rows], dtype=np.float64).mean())


Target = Classification | Regression
TASKS: dict[str, type[Target]] = {"classification": Classification, "regression": Regression}


def labelled_rows(name: str, table: FileTable) -> np.ndarray:
    """The rows that have a target. The table notes any others."""
    column = table.columns[name]
    if column.size != len(column):
        raise ValueError(f"The target {name!r} must have one value a row, not {column.shape[1:]}.")
    column = table.columns[name] = column.reshape(-1)
    is_missing = column != column
    if column.dtype.kind in "OU":
        is_missing |= np.equal(column.astype(object), np.array(None)) | (column == "")
    if is_missing.all():
        raise ValueError(f"The target {name!r} has no values.")
    if is_missing.any():
        table.notes.append(
            f"Rows without a target are left out: {is_missing.sum():,} of {table.rows:,}, the "
            f"first in {table.locate(int(is_missing.argmax()))}."
        )
    return np.flatnonzero(~is_missing)


def choose_task(name: str, table: FileTable, rows: np.ndarray, asked: str | None) -> str:
    """Labels and a few whole numbers are classes; other numbers are a quantity."""
    values = table.columns[name][rows]
    if values.dtype.kind not in "biufOSU":
        raise ValueError(f"The target {name!r} holds {values.dtype}, not numbers or labels.")
    refuse_infinities(name, table.columns[name], table)
    if values.dtype.kind in "OSU":
        if asked == "regression":
            raise ValueError(
                f"Regression needs numbers, but {name!r} holds text such as {values[0]!r}."
            )
        return "classification"
    distinct = np.unique(values)
    are_few = len(distinct) <= min(MOST_NUMBERED_CLASSES, len(rows) / 2)
    are_classes = len(distinct) == 2 or (are_few and (distinct % 1 == 0).all())
    return asked or ("classification" if are_classes else "regression")


def learn_target(name: str, table: FileTable, rows: np.ndarray, task: str) -> Target:
    column = table.columns[name]
    if task == "regression":
        feature = learn_numeric(name, column, rows)
        outcome = "In a target they drown the other values: correct or empty any that are wrong"
        note_outliers(name, column, usual_range(column, rows), table, outcome)
        if feature.deviation[0] > 0:
            return Regression(name, "regression", "number", feature.mean[0], feature.deviation[0])
    elif len(counts := count_labels(_as_labels(column), rows)) > 1:
        if len(counts) > MOST_CATEGORIES:
            raise ValueError(
                f"{name!r} has {len(counts):,} classes, over the {MOST_CATEGORIES:,} allowed."
            )
        is_text = column.dtype.kind in "OSU"
        labels = sorted(map(str, counts), key=str if is_text else _number)
        _note_similar_labels(labels, table)
        written = {
            label_of(int(value) if isinstance(value, bool) else value): text
            for value, text in table.spellings.items()
        }
        if column.dtype.kind == "b":
            written = {"0": "False", "1": "True"} | written
        spellings = [written.get(label, label) for label in labels]
        commonest = labels.index(max(labels, key=counts.__getitem__))
        kind: Kind = "text" if is_text else "number"
        return Classification(name, "classification", kind, labels, spellings, commonest)
    raise ValueError(f"The target {name!r} is the same in every training row: nothing to learn.")


def _note_similar_labels(labels: list[str], table: FileTable) -> None:
    """Yes and yes may be one class mistyped, but A and a may be two letters."""
    first: dict[str, str] = {}
    for label in labels:
        if (other := first.setdefault(fold_name(label), label)) != label:
            table.notes.append(f"{other!r} and {label!r} are taken as different classes.")
            return


def _number(label: str) -> int | float:
    """A whole number keeps every bit."""
    return int(label) if label.removeprefix("-").isdecimal() else float(label)


def _as_labels(column: np.ndarray) -> np.ndarray:
    """Truth values count as 0 and 1, as they do in a column with gaps."""
    return column.astype(np.int8) if column.dtype.kind == "b" else column.reshape(-1)


def _ignored(batch: Arrays) -> int | None:
    return UNKNOWN if "labelled" in batch else None


def _r_squared(errors: np.ndarray, targets: np.ndarray, rows: Any = ...) -> float:
    unexplained = float(np.square(errors[rows], dtype=np.float64).mean())
    variance = float(targets[rows].var(dtype=np.float64))
    return 1 - unexplained / variance if variance > 0 else float(unexplained == 0)
