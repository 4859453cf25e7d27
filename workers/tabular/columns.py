"""What is learned about a column from the training rows, and how it becomes the model's input."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from workers.data.columns import is_instance
from workers.data.formats.table import FileTable, fold_name
from workers.tabular.outliers import find_bounds, find_usual_range

MOST_CATEGORIES = 10_000
UNKNOWN = -1
_FAR = 8  # deviations
_VALUES_AT_ONCE = 2**20
_SAMPLED_ROWS = 100_000
_NAN = "nan"  # what NumPy makes of a NaN in a list of strings
_IDENTIFIER = re.compile(r"(.* )?id|index|row( ?(id|number))?|unnamed: 0|column 1")
_ID_NAME = re.compile(
    r"(.* )?(ids?|uid|uuid|guid|sku|(user|item|movie|product|ad|shop|customer|session) ?ids?)"
)
_AS_MISSING = "Such values count as missing"
_DAYS_IN_CYCLES = (365.2425, 7, 1)


def chunks(column: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Those rows a few at a time, so that a memory-mapped column is never loaded whole."""
    step = max(1, _VALUES_AT_ONCE // max(1, math.prod(column.shape[1:])))
    return (column[rows[start : start + step]] for start in range(0, len(rows), step))


def _rows_where(column: np.ndarray, test: Callable[[np.ndarray], Any]) -> np.ndarray:
    """The rows in which any value passes the test."""
    parts = chunks(column, np.arange(len(column)))
    return np.flatnonzero(np.concatenate([test(x).reshape(len(x), -1).any(axis=1) for x in parts]))


def words_of(name: str) -> str:
    """`userID`, `user.id` and `User_Id` are all `user id`."""
    return fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", " ", name))


def is_named_as_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(words_of(name)))


def label_of(value: Any) -> str | None:
    """A value as the text that names its category, the same for 1 and 1.0. None if missing."""
    if value is None or is_instance(value, "pandas.api.typing", "NAType"):
        return None
    if value != value or value == "":
        return None
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def count_labels(column: np.ndarray, rows: np.ndarray) -> Counter[str | None]:
    counts: Counter[str | None] = Counter()
    for chunk in chunks(column, rows):
        for value, count in Counter(chunk.tolist()).items():
            counts[label_of(value)] += count
    return counts


class Vocabulary:
    """Numbers the labels. One spelled in another case, or 1.0 for 1, still finds its number."""

    def __init__(self, labels: Sequence[str | None]) -> None:
        self._exact = {label: code for code, label in enumerate(labels)}
        self._near: dict[str | float, int] = {}
        for code, label in enumerate(labels):
            if label is not None:
                key = self._key(label)
                self._near[key] = UNKNOWN if key in self._near else code

    def codes(self, column: np.ndarray) -> np.ndarray:
        values = column.tolist()
        known = {value: self._code(label_of(value)) for value in set(values)}
        return np.fromiter(map(known.__getitem__, values), np.int64, len(values))

    def _code(self, label: str | None) -> int:
        if label in self._exact:
            return self._exact[label]
        if label is None or label == _NAN:
            return self._exact.get(None, UNKNOWN)
        return self._near.get(self._key(label), UNKNOWN)

    @staticmethod
    def _key(label: str) -> str | float:
        return float(label) if re.fullmatch(r"[-+]?\d{1,15}(\.\d*)?", label) else fold_name(label)


@dataclass(frozen=True)
class NumericFeature:
    """Numbers or dates, standardised. A missing one becomes the mean, with an indicator input.

    A number outside the `bounds` counts as missing.
    """

    name: str
    kind: Literal["number", "date"]
    mean: list[float]
    deviation: list[float]
    missing: int
    bounds: list[float] | None = None

    @property
    def width(self) -> int:
        return len(self.mean) + bool(self.missing)

    def check(self, column: np.ndarray, table: FileTable) -> None:
        """Refuse a later file's column if it is not like the training file's."""
        fits = column.dtype.kind in ("M" if self.kind == "date" else "biufm")
        is_wide = self.kind == "number" and isinstance(column.flat[0], int)  # see workers.data.gaps
        if not (fits or is_wide) and label_of(column.flat[0]) is not None:
            raise ValueError(
                f"Column {self.name!r} held {self.kind}s in training, but holds values such as "
                f"{label_of(column.flat[0])!r}."
            )
        if (width := _quantities(column[:1], self.kind).shape[1]) != len(self.mean):
            raise ValueError(
                f"Column {self.name!r} has {width} values a row, but had {len(self.mean)}."
            )
        refuse_infinities(self.name, column, table)
        note_outliers(self.name, column, self.bounds, table, _AS_MISSING)
        far = _rows_where(column, lambda x: abs(self._standard(_quantities(x, self.kind))) > _FAR)
        if far.size:
            table.notes.append(
                f"Column {self.name!r} is over {_FAR} deviations from its training mean in "
                f"{far.size:,} of its rows, where the model can only extrapolate."
            )

    def encode(self, column: np.ndarray) -> NDArray[np.float32]:
        return self.scale(_quantities(column, self.kind, self.bounds))

    def scale(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        standard = self._standard(values)
        is_missing = np.isnan(standard)
        standard[is_missing] = 0
        flags = [is_missing.any(axis=1, keepdims=True)] if self.missing else []
        return np.concatenate([standard, *flags], axis=1, dtype=np.float32)

    def _standard(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """A value that was constant in training is always 0: the model learned nothing of it."""
        deviation = np.where(self.deviation, self.deviation, np.inf)
        with np.errstate(over="ignore"):
            return (values - self.mean) / deviation

    def describe(self) -> str:
        if self.kind == "date":
            text = "date, as a trend and the time of year, week and day"
        elif len(self.mean) > 1:
            text = f"{len(self.mean):,} numbers a row"
        else:
            text = f"number, mean {self.mean[0]:.4g}, deviation {self.deviation[0]:.4g}"
        return text + (f", {self.missing:,} missing" if self.missing else "")


@dataclass(frozen=True)
class CategoricalFeature:
    """Labels, to be embedded. Being missing is a label too; rare and unseen ones share a code."""

    name: str
    kind: Literal["text"]
    labels: list[str | None]
    rare: int
    missing: int

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.labels)

    def check(self, column: np.ndarray, table: FileTable) -> None:
        _refuse_matrix(self.name, column)
        counts = count_labels(column, np.arange(table.rows))
        labels = np.array([label for label in counts if label not in (None, _NAN)], dtype=object)
        if (unknown := labels[self.encode(labels) == UNKNOWN]).size:
            table.notes.append(
                f"Column {self.name!r} has a category that was rare or unseen in training, such as "
                f"{unknown[0][:40]!r}, in {sum(counts[label] for label in unknown):,} of its rows."
            )

    def encode(self, column: np.ndarray) -> np.ndarray:
        return self._vocabulary.codes(column)

    def describe(self) -> str:
        named = [label for label in self.labels if label is not None]
        examples = ", ".join(repr(label[:20]) for label in named[:3])
        text = f"category, {len(named):,} values ({examples}{', ...' if len(named) > 3 else ''})"
        text += f" and {self.rare:,} rare" if self.rare else ""
        return text + (f", {self.missing:,} missing" if self.missing else "")


def learn_column(
    name: str, table: FileTable, rows: np.ndarray, *, as_text: bool
) -> NumericFeature | CategoricalFeature | str:
    """The column's encoder, or the reason why the column is of no use."""
    column = table.columns[name]
    if as_text or column.dtype.kind in "OSU":
        _refuse_matrix(name, column)
        return _learn_category(name, count_labels(column, rows))
    if column.dtype.kind not in "biufmM":
        raise ValueError(f"Column {name!r} holds {column.dtype}. Pass --ignore {name!r}.")
    refuse_infinities(name, column, table)
    is_id = is_named_as_id(name)
    if column.ndim == 1 and (is_id or _IDENTIFIER.fullmatch(fold_name(name))):
        values = column[rows]
        values = values[values == values]
        is_whole = column.dtype.kind in "iuf" and bool(values.size and (values % 1 == 0).all())
        # A first column without a name numbers the rows only if it has hardly any gaps.
        is_dense = is_whole and np.ptp(values) < len(column)
        if is_whole and len(np.unique(values)) == len(rows) and (is_dense or name != "column_1"):
            return "an identifier"
        if is_whole and is_id:
            return _learn_category(name, count_labels(column, rows))
    bounds = find_bounds(_sample(column, rows)) if column.dtype.kind in "iuf" else None
    note_outliers(name, column, bounds, table, _AS_MISSING)
    outcome = "They are kept, and may flatten the rest; if they stand for no value, empty them"
    note_outliers(name, column, usual_range(column, rows, bounds), table, outcome, bounds)
    feature = learn_numeric(name, column, rows, bounds)
    if not any(feature.deviation) and feature.missing in (0, len(rows)):
        return "empty" if feature.missing else "constant"
    return feature


def usual_range(
    column: np.ndarray, rows: np.ndarray, bounds: list[float] | None = None
) -> list[float] | None:
    """Outside it, a value is far from those in `rows`. Sentinels outside `bounds` do not count."""
    return find_usual_range(_sample(column, rows, bounds)) if column.dtype.kind in "iufM" else None


def _sample(
    column: np.ndarray, rows: np.ndarray, bounds: list[float] | None = None
) -> NDArray[np.float64]:
    most = max(1, min(_SAMPLED_ROWS, _VALUES_AT_ONCE // max(1, math.prod(column.shape[1:]))))
    return _magnitudes(column[rows[:: math.ceil(len(rows) / most)]], bounds)


def _magnitudes(column: np.ndarray, bounds: list[float] | None) -> NDArray[np.float64]:
    """One float for each value. For a date it is the day, without the seasons that follow it."""
    return _quantities(column, "number", bounds)[:, : math.prod(column.shape[1:])]


def note_outliers(
    name: str,
    column: np.ndarray,
    limits: list[float] | None,
    table: FileTable,
    outcome: str,
    bounds: list[float] | None = None,
) -> None:
    """Note how many rows have a value outside `limits` but within `bounds`, and the first."""
    if not limits:
        return
    if (rows := _rows_where(column, lambda x: _outside(_magnitudes(x, bounds), limits))).size:
        first = column[rows[:1]].reshape(1, -1)
        value = first[_outside(_magnitudes(first, bounds), limits)][0]
        shown = value if column.dtype.kind == "M" else f"{value:g}"
        table.notes.append(
            f"Column {name!r} has outliers in {rows.size:,} row(s), such as {shown} in "
            f"{table.locate(int(rows[0]))}. {outcome}."
        )


@np.errstate(over="ignore", invalid="ignore")
def learn_numeric(
    name: str, column: np.ndarray, rows: np.ndarray, bounds: list[float] | None = None
) -> NumericFeature:
    kind: Literal["number", "date"] = "date" if column.dtype.kind == "M" else "number"
    total = count = squares = np.zeros(1)
    missing = 0
    for chunk in chunks(column, rows):
        values = _quantities(chunk, kind, bounds)
        is_missing = np.isnan(values)
        total, count = total + np.nansum(values, axis=0), count + (~is_missing).sum(axis=0)
        missing += int(is_missing.any(axis=1).sum())
    mean = total / np.maximum(count, 1)
    for chunk in chunks(column, rows):
        squares = squares + np.nansum((_quantities(chunk, kind, bounds) - mean) ** 2, axis=0)
    deviation = np.sqrt(squares / np.maximum(count, 1))
    if not np.isfinite(deviation).all():
        raise ValueError(f"Column {name!r} has numbers too large to square. Correct or empty them.")
    deviation[deviation <= 1e-12 * np.abs(mean)] = 0  # all that rounding leaves of a constant
    return NumericFeature(name, kind, mean.tolist(), deviation.tolist(), missing, bounds)


def refuse_infinities(name: str, column: np.ndarray, table: FileTable) -> None:
    if column.dtype.kind == "f" and (rows := _rows_where(column, np.isinf)).size:
        where = table.locate(int(rows[0]))
        raise ValueError(f"Column {name!r} is infinite in {where}. Correct it or leave it empty.")


def _learn_category(name: str, counts: Counter[str | None]) -> CategoricalFeature | str:
    missing = counts.pop(None, 0)
    if len(counts) + bool(missing) == 1:
        return "empty" if missing else "constant"
    # Labels seen once share the code of unseen ones, which is how that code gets trained.
    repeated = sorted((-n, label) for label, n in counts.items() if label is not None and n > 1)
    if not repeated:
        return "text that never repeats"
    labels: list[str | None] = [label for _, label in repeated[:MOST_CATEGORIES]]
    rare = len(counts) - len(labels)
    return CategoricalFeature(name, "text", labels + [None] * bool(missing), rare, missing)


def _refuse_matrix(name: str, column: np.ndarray) -> None:
    if column.ndim > 1:
        raise ValueError(f"Column {name!r} has several labels a row. Split it into columns.")


def _outside(values: NDArray[np.float64], bounds: list[float]) -> NDArray[np.bool_]:
    return (values < bounds[0]) | (values > bounds[1])


def _quantities(
    column: np.ndarray, kind: str, bounds: list[float] | None = None
) -> NDArray[np.float64]:
    """A matrix of floats, with NaN for what is missing or out of bounds."""
    matrix = column.reshape(len(column), -1)
    if matrix.dtype.kind == "M":
        return calendar((matrix - np.datetime64(0, "us")) / np.timedelta64(1, "D"))
    if kind == "date":  # An empty column has no type of its own.
        return _quantities(np.full(matrix.shape, np.datetime64("NaT", "us")), kind)
    if matrix.dtype.kind == "m":
        matrix = matrix / np.timedelta64(1, "s")
    return numbers(matrix, bounds)


def calendar(days: NDArray[np.float64]) -> NDArray[np.float64]:
    """The days since 1970, and the time of the year, the week and the day."""
    angles = np.hstack([2 * np.pi * (days % cycle) / cycle for cycle in _DAYS_IN_CYCLES])
    return np.hstack([days, np.sin(angles), np.cos(angles)])


def numbers(matrix: np.ndarray, bounds: list[float] | None) -> NDArray[np.float64]:
    """A copy as floats, with NaN for what is out of bounds."""
    values = matrix.astype(np.float64)
    if bounds:
        values[_outside(values, bounds)] = np.nan
    return values
