"""Numbers as people write them: 1,234.5, 1.234,5, 1 234,5, (12), 12-, $5, 5%."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_UNITS = *"$€£¥₹%", "CHF", "EUR", "GBP", "USD", "kr", "zł"


def matches(values: Any, pattern: str) -> NDArray[np.bool_]:
    found = pc.match_substring_regex(values, f"^(?:{pattern})$", ignore_case=True)
    return np.asarray(found.to_numpy(zero_copy_only=False), dtype=bool)


def plain_pattern(decimal: str) -> str:
    """What pyarrow reads rightly by itself. A leading zero or 19 digits may be a code."""
    whole = r"(0|[1-9]\d{0,17})"
    return rf"-?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"


def _pattern(decimal: str) -> str:
    group = "[,' ]" if decimal == "." else "[.' ]"
    indian = r"|[1-9]\d?(,\d\d)+,\d{3}" if decimal == "." else ""
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+{indian})"
    return rf"[-+]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf(inity)?)"


class Numerals:
    """Distinct texts, and which of them are numbers under each decimal mark."""

    def __init__(self, values: Any) -> None:
        self.values, self.unit = values, ""
        self._is_percentage = np.zeros(len(values), dtype=bool)
        self.fits = {mark: matches(values, _pattern(mark)) for mark in ".,"}
        if not self.fit_either.all():
            self._undress()
            self.fits = {mark: matches(self.values, _pattern(mark)) for mark in ".,"}

    @property
    def fit_either(self) -> NDArray[np.bool_]:
        return self.fits["."] | self.fits[","]

    @property
    def evident_mark(self) -> str | None:
        """The decimal mark under which more of the values are numbers."""
        lead = int(self.fits["."].sum()) - int(self.fits[","].sum())
        return None if lead == 0 else "." if lead > 0 else ","

    @property
    def first_with_mark(self) -> int | None:
        """The place of a value, such as 1,234, that the decimal mark would change."""
        places = np.flatnonzero(matches(self.values, ".*[.,].*") & self.fit_either)
        return int(places[0]) if places.size else None

    @property
    def are_codes(self) -> bool:
        """Whether reading them as numbers would lose digits, as with 007."""
        return bool(
            matches(self.values, r"\d+").all() and matches(self.values, r"0\d+|\d{19,}").any()
        )

    @property
    def mixes_percentages(self) -> bool:
        """Whether 5% stands beside a bare 6, which may have been meant as 6%."""
        if not self._is_percentage.any():
            return False
        return bool(matches(self.values.filter(~self._is_percentage), r"[-+]?[1-9].*").any())

    def parse(self, decimal: str) -> NDArray[Any]:
        digits = pc.replace_substring_regex(
            self.values, r"^\+|[,' ]" if decimal == "." else r"^\+|[.' ]", ""
        )
        digits = pc.replace_substring(digits, ",", ".")
        are_whole = matches(digits, r"-?\d{1,18}").all()
        numbers: NDArray[Any] = digits.cast(pa.int64() if are_whole else pa.float64()).to_numpy()
        if self._is_percentage.any():
            return np.where(self._is_percentage, numbers / 100, numbers)
        return numbers

    def _undress(self) -> None:
        values = pc.utf8_normalize(self.values, "NFKC")  # full-width digits, no-break spaces
        units = [unit for unit in _UNITS if pc.any(pc.match_substring(values, unit)).as_py()]
        rewrites = [("[\u2212\u2013]", "-"), ("\u2019", "'")]
        if len(units) == 1:  # Amounts in several currencies are not one column of numbers.
            self.unit, unit = units[0], re.escape(units[0])
            gap = " " if self.unit.isalpha() else " ?"  # EUR-1 and EUR2 are codes
            rewrites.append((rf"^([-+(]?) ?{unit}{gap}| ?{unit}(\)?)$", r"\1\2"))
            self._is_percentage = matches(values, ".*%.*")
        rewrites += [(r"^\((.+)\)$", r"-\1"), (r"^(.+)-$", r"-\1")]
        for pattern, replacement in rewrites:
            values = pc.replace_substring_regex(values, pattern, replacement)
        self.values = values
