"""What a column of a log is, judged by its name, its type and a sample of its rows."""

import re
import shlex
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from workers.data.formats.table import FileTable
from workers.tabular.columns import is_named_as_id, learn_numeric, note_outliers, words_of
from workers.tabular.logs.features import (
    SECONDS,
    Clock,
    Feature,
    Ids,
    Quantity,
    is_list,
    is_text,
    numbers_of,
    seconds_of,
)
from workers.tabular.outliers import find_bounds

_TIME = re.compile(r".*\b(time|timestamp|ts|date|datetime|dt|ds|day|week|month|year|at)( \w?s)?")
_ID_NOUN = re.compile(
    r"user|item|ad|movie|product|shop|customer|session|campaign|creative|advertiser|publisher"
    r"|device|site|app|author|seller|(.* )?hash"
)
_INDEX_NAMES = "__null_dask_index__", "Unnamed: 0"  # Dask's, and pandas' by way of CSV
_ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d|$)"
_UNIX_SECONDS = 5e8, 4e9  # 1985 to 2096
_HASHES = 2**53  # no count or amount is as large
_WIDE = 100_000  # from the least whole number to the greatest
_LONG_TAIL = 8  # deviations

Found = list[Feature] | str  # a column's features, or the reason why it is of no use


def learn_features(name: str, column: Any, sample: FileTable, *, as_id: bool) -> Found:
    """`sample` takes any notes."""
    if not name:
        return "it has no name"
    if name in _INDEX_NAMES and not as_id:
        return "a DataFrame's index"
    values = column.flatten() if is_list(column.type) else column
    kind = values.type
    if values.null_count == len(values):
        return "empty in the sample"
    is_id = as_id or is_named_as_id(name) or bool(_ID_NOUN.fullmatch(words_of(name)))
    if not as_id and not is_list(column.type) and (found := _as_time(name, column)):
        return found
    if as_id or is_text(getattr(kind, "storage_type", kind)):
        return _as_ids(name, column)
    if pa.types.is_integer(kind):
        if is_id or is_list(column.type) or _largest(values) > _HASHES:
            return _as_ids(name, column)
        return _as_whole_numbers(name, column, sample)
    if is_id and pa.types.is_floating(kind) and pc.all(pc.equal(*_floored(values))).as_py():
        return _as_ids(name, column)
    if pa.types.is_time(kind):
        return f"it holds {kind}"
    if is_list(column.type) and pc.count_distinct(pc.list_value_length(column), "all").as_py() > 1:
        return "lists of numbers that differ in length"
    return _as_quantity(name, column, sample)


def _as_time(name: str, column: Any) -> Found | None:
    kind, ticks = column.type, 0
    is_named = bool(_TIME.fullmatch(words_of(name)))
    if is_named and (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        least, most = pc.min_max(column).as_py().values()
        early, late = _UNIX_SECONDS
        ticks = next(
            (t for t in (1, 10**3, 10**6, 10**9) if early < least / t <= most / t < late), 0
        )
        if not ticks:
            numbers = numbers_of(name, column)[:, 0]
            return (
                "it only rises with time"
                if least < most and (np.diff(numbers) >= 0).all()
                else None
            )
    elif not (pa.types.is_timestamp(kind) or pa.types.is_date(kind) or _is_dated_text(column)):
        return None
    seconds = seconds_of(column, ticks)
    seconds = seconds[~np.isnan(seconds)]
    cycles = [
        cycle
        for cycle, length in SECONDS.items()
        if np.ptp(seconds) > 0.8 * length and np.ptp(seconds % length) > 0
    ]
    return [Clock(name, "time", ticks, cycles)] if cycles else "times too close to show a cycle"


def _is_dated_text(column: Any) -> bool:
    if column.type == pa.string() and pc.all(pc.match_substring_regex(column, _ISO_DATE)).as_py():
        with suppress(pa.ArrowInvalid):
            seconds_of(column, 0)
            return True
    return False


def _as_ids(name: str, column: Any) -> Found:
    is_bag = is_list(column.type)
    kind = column.type.value_type if is_bag else column.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    ids = Ids(name, "id", "integer" if is_number else "text", is_bag, 0)
    keys = ids.encode(column)
    counts = np.unique(keys if isinstance(keys, np.ndarray) else keys.values, return_counts=True)[1]
    if len(counts) == 1 and not is_bag:
        return "constant in the sample"
    if np.count_nonzero(counts > 1) <= bool(column.null_count) and len(counts) > 2:
        return "an id that never repeats in the sample"
    return [Ids(name, "id", ids.keys, is_bag, len(counts))]


def _as_whole_numbers(name: str, column: Any, sample: FileTable) -> Found:
    """They may be counts or codes. Those that repeat are used as both, and the model chooses."""
    found, values = _as_quantity(name, column, sample), column.drop_null()
    counts = pc.value_counts(values).field("counts").to_numpy()
    if isinstance(found, str) or len(counts) <= 2:
        return found
    least, most = pc.min_max(values).as_py().values()
    if most - least >= _WIDE and len(counts) > len(values) / 2:
        sample.notes.append(
            f"Column {name!r} is used as a number, but its values are far apart and seldom "
            f"repeat. If they are ids, add --text {shlex.quote(name)}."
        )
    if counts[counts > 1].sum() < len(values) / 10:
        return found
    return [*found, Ids(name, "id", "integer", False, len(counts))]


def _as_quantity(name: str, column: Any, sample: FileTable) -> Found:
    values, rows = numbers_of(name, column), np.arange(len(column))
    bounds = find_bounds(values)
    note_outliers(name, values, bounds, sample, "Such values count as missing")
    plain = learn_numeric(name, values, rows, bounds)
    if not any(plain.deviation) and plain.missing in (0, len(rows)):
        return "empty in the sample" if plain.missing else "constant in the sample"
    values = numbers_of(name, column, bounds)
    is_logged = values.shape[1] == 1 and bool(
        np.nanmax(values) > plain.mean[0] + _LONG_TAIL * plain.deviation[0]
    )
    if is_logged:
        plain = learn_numeric(name, numbers_of(name, column, bounds, is_logged), rows)
    return [Quantity(name, "number", is_logged, plain.mean, plain.deviation, plain.missing, bounds)]


def _largest(values: Any) -> int:
    return int(max(map(abs, pc.min_max(values).as_py().values())))


def _floored(values: Any) -> tuple[Any, Any]:
    numbers = values.filter(pc.invert(pc.is_nan(values)))
    return numbers, pc.floor(numbers)
