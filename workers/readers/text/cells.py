"""From a column of text to numbers, dates, truth values or labels. No cell is guessed at."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from workers.readers.table import Kind, Options, Table
from workers.readers.text.dates import Dates, parse_iso
from workers.readers.text.numbers import Numerals, matches

MISSING = ("", "na", "n/a", "nan", "null", "#n/a", "<na>", "\\n")
# Among words, these may well be labels.
MISSING_NUMBER = (
    *MISSING,
    "none",
    "nat",
    "nil",
    "n.a.",
    "-nan",
    "?",
    ".",
    "-",
    "--",
    "\u2013",
    "\u2014",
)
EXACT = 2**53  # beyond it, a float64 cannot tell whole numbers apart
_PADDING = " \t\r\n\0\u00a0\u202f\u3000"
_GLANCE = 200
_NEVER_REPEATING = 2000  # rows, after which a search for repeats is not worth its time
_MOST_SPELLINGS = 10_000


class Cells:
    """One column. It is judged by its distinct texts, which are usually few."""

    def __init__(self, name: str, column: Any, kind: Kind | None, options: Options) -> None:
        self.name, self.kind = name, kind
        if len(column[:_NEVER_REPEATING].unique()) == _NEVER_REPEATING:
            texts, self.codes = (
                column.cast(pa.large_string()).combine_chunks(),
                np.arange(len(column)),
            )
        else:
            encoded = column.cast(pa.large_string()).dictionary_encode().combine_chunks()
            texts, self.codes = encoded.dictionary, encoded.indices.to_numpy()
        self.texts = pc.utf8_trim(texts, _PADDING)
        self._declared_missing = [text.lower() for text in options.missing]
        self.is_value = self.other_than(MISSING_NUMBER)
        self.values = self.texts if self.is_value.all() else self.texts.filter(self.is_value)

    def other_than(self, spellings: tuple[str, ...]) -> NDArray[np.bool_]:
        unwanted = [*spellings, *self._declared_missing]
        longest = max(len(text.encode()) for text in unwanted)
        differs: NDArray[np.bool_] = pc.binary_length(self.texts).to_numpy() > longest
        found = pc.is_in(pc.utf8_lower(self.texts.filter(~differs)), pa.array(unwanted))
        differs[~differs] = ~found.to_numpy(zero_copy_only=False)
        return differs

    @cached_property
    def numerals(self) -> Numerals | None:
        """The values as numbers, unless a glance shows that they are something else."""
        if self.kind is None and Numerals(self.values[:_GLANCE]).fit_either.any():
            return Numerals(self.values)
        return Numerals(self.values) if self.kind == "number" else None

    def mostly(self, fit: NDArray[np.bool_]) -> bool:
        """Whether the values that do not fit are strays, rather than signs of a column of text."""
        counts = np.bincount(self.codes, minlength=len(self.texts))[self.is_value]
        share = counts[fit].sum() / counts.sum()
        return bool(share >= 0.9 or ((~fit).sum() <= 3 and (share >= 0.5 or fit.sum() >= 10)))

    def spread(self, values: NDArray[Any], missing: Any) -> NDArray[Any]:
        """One entry a row, from one entry for each of `self.values`."""
        if not self.is_value.all():
            padded = np.full(len(self.texts), missing)
            padded[self.is_value] = values
            values = padded
        return values.take(self.codes)


@dataclass
class Interpreter:
    """Types the columns of one file, so that one column can settle what another leaves open."""

    table: Table
    options: Options
    delimiter: str

    def add(self, columns: list[Cells]) -> None:
        for cells in columns:
            if cells.numerals and cells.numerals.fit_either.all() and cells.numerals.evident_mark:
                self.table.habits.setdefault("decimal", cells.numerals.evident_mark)
        dates = {c.name: found for c in columns if (found := self._find_dates(c)) is not None}
        for cells in columns:
            self.table.columns[cells.name] = self._typed(cells, dates.get(cells.name))

    def _typed(self, cells: Cells, dates: Dates | NDArray[Any] | None) -> NDArray[Any]:
        if cells.kind == "text":
            return self._labels(cells)
        if dates is not None:
            moments = self._moments(cells, dates) if isinstance(dates, Dates) else dates
            return cells.spread(moments, np.datetime64("NaT", "us"))
        if len(cells.values) == 0:
            return np.full(len(cells.codes), np.nan)
        if len(cells.values) < _GLANCE and matches(cells.values, "true|false").all():
            return self._spelled(cells, matches(cells.values, "true"))
        numerals = cells.numerals
        if numerals is None:
            return self._labels(cells)
        if cells.kind is None and not cells.mostly(numerals.fit_either):
            self._note(cells, "mixes numbers with other text, so it is read as text")
            return self._labels(cells)
        if cells.kind is None and numerals.are_codes:
            self._note(cells, "has leading zeros or over 18 digits, so it is read as text")
            return self._labels(cells)
        self._refuse_strays(cells, numerals.fit_either, "a number")
        decimal = self._decimal(cells, numerals)
        self._refuse_strays(
            cells, numerals.fits[decimal], f"a number with the decimal mark {decimal!r}"
        )
        if cells.kind is None and numerals.unit.isalpha():
            self._note(cells, f"is read as amounts of {numerals.unit}; if not, pass --text")
        if numerals.mixes_percentages:
            self._note(cells, "mixes percentages with bare numbers: 5% is 0.05, and 6 is 6")
        numbers = numerals.parse(decimal)
        if numbers.dtype.kind == "i" and not cells.is_value.all() and abs(numbers).max() > EXACT:
            self._note(cells, "has gaps, so its longest numbers are rounded; --text keeps them")
        return self._spelled(cells, numbers)

    def _spelled(self, cells: Cells, numbers: NDArray[Any]) -> NDArray[Any]:
        if cells.name == self.options.target and len(numbers) <= _MOST_SPELLINGS:
            for number, text in zip(numbers.tolist(), cells.values.to_pylist(), strict=True):
                self.table.spellings.setdefault(number, text)
        return cells.spread(numbers, np.nan)

    def _labels(self, cells: Cells) -> NDArray[Any]:
        labels = cells.texts.to_numpy(zero_copy_only=False)
        accented = ~pc.string_is_ascii(cells.texts).to_numpy(zero_copy_only=False)
        labels[accented] = [unicodedata.normalize("NFC", label) for label in labels[accented]]
        labels[~cells.other_than(("",) if cells.name in self.options.text else MISSING)] = None
        return np.asarray(labels.take(cells.codes))

    def _decimal(self, cells: Cells, numerals: Numerals) -> str:
        known = self.options.decimal or numerals.evident_mark or self.table.habits.get("decimal")
        if known or (place := numerals.first_with_mark) is None:
            return known or "."
        value = cells.values[place].as_py()
        if self.delimiter == "," and "," in value:
            self._note(cells, f"has {value!r}, read as thousands; if not, pass --decimal ,")
        if self.delimiter == "," or (self.delimiter != ";" and "." in value):
            return "."
        return self._habit(cells, place, "decimal", "a fraction or thousands", ". or --decimal ,")

    def _find_dates(self, cells: Cells) -> Dates | NDArray[Any] | None:
        if cells.kind not in (None, "date"):
            return None
        if cells.kind is None and not Dates(cells.values[:_GLANCE]).fit.any():
            return None
        if (moments := parse_iso(cells.values)) is not None:
            return moments
        dates = Dates(cells.values)
        if cells.kind is None and not cells.mostly(dates.fit):
            self._note(cells, "mixes dates with other text, so it is read as text")
            return None
        if dates.evident_order:
            self.table.habits.setdefault("date_order", dates.evident_order)
        return dates

    def _moments(self, cells: Cells, dates: Dates) -> NDArray[Any]:
        order = (
            self.options.date_order or dates.evident_order or self.table.habits.get("date_order")
        )
        if order is None and (place := dates.first_open) is not None:
            order = self._habit(cells, place, "date_order", "day or month first", "dmy or mdy")
        moments = dates.parse(order or "dmy")
        self._refuse_strays(cells, ~np.isnat(moments), f"a date ({order})" if order else "a date")
        return moments

    def _habit(self, cells: Cells, place: int, option: str, doubt: str, choices: str) -> str:
        if option not in self.options.habits:
            flag = "--" + option.replace("_", "-")
            raise ValueError(f"{self._cite(cells, place)} could be {doubt}. Pass {flag} {choices}")
        return self.options.habits[option]

    def _refuse_strays(self, cells: Cells, fit: NDArray[np.bool_], wanted: str) -> None:
        if fit.all():
            return
        place = int(np.argmin(fit))
        reason = "as in training" if cells.kind else "as others in the column are"
        otherwise = "" if cells.kind else f", or --text {cells.name!r} if the column holds labels"
        raise ValueError(
            f"{self._cite(cells, place)} is not {wanted}, {reason}. Correct it, or pass "
            f"--missing {cells.values[place].as_py()[:60]!r} if it stands for no value{otherwise}."
        )

    def _cite(self, cells: Cells, place: int) -> str:
        row = int(np.argmax(cells.codes == np.flatnonzero(cells.is_value)[place]))
        value = cells.values[place].as_py()[:60]
        return f"{self.table.locate(row).capitalize()}, column {cells.name!r}: {value!r}"

    def _note(self, cells: Cells, remark: str) -> None:
        self.table.notes.append(f"Column {cells.name!r} {remark}.")


def interpret_objects(table: Table, options: Options) -> None:
    """Read as a file's cells the text and Python objects in columns of known numbers or dates."""
    found = []
    for name, kind in options.select(table.columns).items():
        column = table.columns[name]
        if kind in ("number", "date") and column.ndim == 1 and column.dtype.kind in "OU":
            texts = ["" if value is None else str(value) for value in column.tolist()]
            found.append(Cells(name, pa.chunked_array([texts], pa.string()), kind, options))
    Interpreter(table, options, ",").add(found)
