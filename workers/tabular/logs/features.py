"""How each kind of column of a log becomes the model's input, an Arrow block at a time.

A column may come in another type than it had in training, as when pandas has made floats of ids.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tapes.nn.keys import MISSING, keys_of
from workers.data.arrow import VARYING_LISTS, from_chunks
from workers.data.formats.table import Kind
from workers.data.ragged import Column, from_lengths
from workers.tabular.columns import numbers

SECONDS = {"day": 86_400, "week": 7 * 86_400}
_FAR = 8  # deviations
_NO_ID = pa.array(["", "NA", "N/A", "NaN", "nan", "null", "NULL", "None", "<NA>", "\\N"])


@dataclass(frozen=True)
class Ids:
    """Whole numbers or text, or lists of either, which are the keys of a dynamic table."""

    name: str
    kind: Literal["id"]
    keys: Literal["integer", "text"]
    is_list: bool
    distinct: int  # in the sample

    @property
    def read_as(self) -> Kind:
        """A CSV file's ids are read as written, so that they keep every digit."""
        return "text"

    def encode(self, column: Any) -> Column:
        if pa.types.is_null(column.type) and self.is_list:
            column = column.cast(pa.list_(pa.null()))
        if is_list(column.type) != self.is_list:
            was = "lists of ids" if self.is_list else "one id a row"
            raise ValueError(f"It held {was} in training, but holds {column.type}.")
        encode = _text_keys if self.keys == "text" else _integer_keys
        if not self.is_list:
            return encode(column)
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        return from_lengths(encode(column.flatten()), lengths)

    def describe(self) -> str:
        what = "lists of ids" if self.is_list else "id"
        return f"{what}, {self.distinct:,} different {self.keys}s in the sample"


@dataclass(frozen=True)
class Quantity:
    """Numbers, standardised and then clipped. A missing one becomes the mean, with an indicator."""

    name: str
    kind: Literal["number"]
    is_logged: bool
    mean: list[float]
    deviation: list[float]
    missing: int  # rows of the sample
    bounds: list[float] | None  # a number outside them counts as missing

    @property
    def read_as(self) -> Kind:
        return "number"

    @property
    def width(self) -> int:
        return len(self.mean) + bool(self.missing)

    def encode(self, column: Any) -> NDArray[np.float32]:
        values = numbers_of(self.name, column, self.bounds, self.is_logged)
        if values.shape[1] != len(self.mean) and not pa.types.is_null(column.type):
            raise ValueError(f"It has {values.shape[1]} values a row, but had {len(self.mean)}.")
        return self.scale(values)

    def scale(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        standard = (values - self.mean) / np.where(self.deviation, self.deviation, np.inf)
        is_missing = np.isnan(standard)
        standard[is_missing] = 0
        flags = [is_missing.any(axis=1, keepdims=True)] if self.missing else []
        return np.concatenate([standard.clip(-_FAR, _FAR), *flags], axis=1, dtype=np.float32)

    def describe(self) -> str:
        text = f"number, mean {self.mean[0]:.4g}, deviation {self.deviation[0]:.4g}"
        if len(self.mean) > 1:
            text = f"{len(self.mean):,} numbers a row"
        elif self.is_logged:
            text = "number with a long tail, as its logarithm"
        return text + (", with gaps" if self.missing else "")


@dataclass(frozen=True)
class Clock:
    """Times, as their place in the day or the week. A trend would not hold for tomorrow."""

    name: str
    kind: Literal["time"]
    ticks: int  # to a second, if the times are whole numbers counted from 1970; else 0
    cycles: list[str]

    @property
    def read_as(self) -> Kind:
        return "number" if self.ticks else "date"

    @property
    def width(self) -> int:
        return 2 * len(self.cycles)

    def encode(self, column: Any) -> NDArray[np.float32]:
        return self.waves(seconds_of(column, self.ticks))

    def waves(self, seconds: NDArray[np.float64]) -> NDArray[np.float32]:
        turns = [seconds % SECONDS[cycle] / SECONDS[cycle] for cycle in self.cycles]
        angles = (2 * np.pi * np.column_stack(turns)).astype(np.float32)
        waves: NDArray[np.float32] = np.hstack([np.sin(angles), np.cos(angles)])
        return np.nan_to_num(waves)

    def describe(self) -> str:
        return f"time, as the time of {' and '.join(self.cycles)}"


Feature = Ids | Quantity | Clock
FEATURES: dict[str, type[Feature]] = {"id": Ids, "number": Quantity, "time": Clock}


def is_list(kind: Any) -> bool:
    return isinstance(kind, (*VARYING_LISTS, pa.FixedSizeListType))


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.binary()) or pa.types.is_fixed_size_binary(kind)


def as_array(name: str, column: Any) -> np.ndarray:
    return from_chunks(name, column.type, [column], len(column))


def numbers_of(
    name: str, column: Any, bounds: list[float] | None = None, is_logged: bool = False
) -> NDArray[np.float64]:
    """A matrix, with NaN for what is missing or out of bounds."""
    if pa.types.is_duration(column.type):
        values = as_array(name, column) / np.timedelta64(1, "s")
    elif pa.types.is_nested(getattr(column.type, "storage_type", column.type)):
        values = as_array(name, column)
    else:
        values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    matrix = values.astype(np.float64, copy=False).reshape(len(column), -1)
    if np.isinf(matrix).any():
        raise ValueError("It has an infinite value. Correct it or make it null.")
    return bounded_and_logged(matrix, bounds, is_logged)


def bounded_and_logged(
    matrix: np.ndarray, bounds: list[float] | None, is_logged: bool
) -> NDArray[np.float64]:
    """A copy with NaN for what is out of bounds, and with a long tail as its logarithm."""
    matrix = numbers(matrix, bounds)
    if is_logged:  # in float32, whose logarithm is the same on every processor
        matrix = np.copysign(np.log((1 + abs(matrix)).clip(max=1e38).astype(np.float32)), matrix)
    return matrix


def seconds_of(column: Any, ticks: int) -> NDArray[np.float64]:
    """Since 1970, in UTC. A missing time is NaN."""
    if is_text(column.type):
        has_zone = pc.any(pc.match_substring_regex(column, r"\d:\d\d.*(Z|[-+][\d:]+)$")).as_py()
        column = _without(column, _NO_ID).cast(pa.timestamp("ns", "UTC" if has_zone else None))
    if pa.types.is_temporal(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.timestamp("us", getattr(column.type, "tz", None)), safe=False)
        column, ticks = column.cast(pa.int64()), 10**6
    if not ticks:
        raise ValueError(f"It held dates in training, but holds {column.type}.")
    counted = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return np.floor(counted / ticks)  # type: ignore[no-any-return]


def _text_keys(column: Any) -> NDArray[np.int64]:
    """Each distinct text is hashed once. An empty one is missing, as it is in a CSV file."""
    column = getattr(column, "storage", column)  # of a UUID
    if pa.types.is_floating(column.type):  # 7.0 is spelled 7
        column = pc.if_else(pc.is_nan(column), None, column).cast(pa.int64())
    encoded = (column if is_text(column.type) else column.cast(pa.string())).dictionary_encode()
    words = encoded.dictionary.to_numpy(zero_copy_only=False)
    keys = np.append(np.where(words.astype(bool), keys_of(words), MISSING), MISSING)
    return keys[encoded.indices.fill_null(-1).to_numpy()]  # type: ignore[no-any-return]


def _integer_keys(column: Any) -> NDArray[np.int64]:
    if pa.types.is_floating(column.type):
        return keys_of(column.to_numpy(zero_copy_only=False))
    if is_text(column.type):
        column = pc.replace_substring_regex(_without(column, _NO_ID), r"\.0*$", "")
    if not pa.types.is_integer(column.type):
        try:
            column = column.cast(pa.int64())
        except pa.ArrowInvalid as error:
            try:
                column = column.cast(pa.uint64())
            except pa.ArrowInvalid:
                raise ValueError(f"It held whole numbers in training. {error}.") from None
    if not column.null_count:
        return keys_of(column.to_numpy())
    gaps = column.is_null().to_numpy(zero_copy_only=False)
    return np.where(gaps, MISSING, keys_of(column.fill_null(0).to_numpy()))


def _without(column: Any, spellings: Any) -> Any:
    return pc.if_else(pc.is_in(column, spellings), None, column)
