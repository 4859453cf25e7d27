"""Numbers as people write them: 1,234.5, 1.234,5, 1 234,5, (12), 12-, $5, 5%."""

import re
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from workers.data.gaps import whole_numbers

_UNITS = *"$€£¥₹%", "CHF", "EUR", "GBP", "USD", "kr", "zł"
_NUMBER = r"[-+]?(((\d+|{grouped})({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?|inf(inity)?)"
NUMBER = {
    ".": _NUMBER.format(mark=r"\.", grouped=r"[1-9]\d?(\d?([,' ]\d{3})+|(,\d\d)+,\d{3})"),
    ",": _NUMBER.format(mark=",", grouped=r"[1-9]\d?\d?([.' ]\d{3})+"),
}


def matches(values: Any, pattern: str) -> NDArray[np.bool_]:
    found = pc.match_substring_regex(values, f"^(?:{pattern})$", ignore_case=True)
    return np.asarray(found, dtype=bool)


def normalize(values: Any) -> tuple[Any, str]:
    """The texts with plain digits and signs, and the unit that was taken off them."""
    if matches(values, "|".join(NUMBER.values())).all():
        return values, ""
    values = pc.utf8_normalize(values, "NFKC")  # full-width digits, no-break spaces
    units = [unit for unit in _UNITS if pc.any(pc.match_substring(values, unit)).as_py()]
    rewrites = [("[\u2212\u2013]", "-"), ("\u2019", "'")]
    # Amounts in several currencies are not one column of numbers.
    if unit := units[0] if len(units) == 1 else "":
        gap = " " if unit.isalpha() else " ?"  # EUR-1 and EUR2 are codes
        rewrites.append((rf"^([-+(]?) ?{re.escape(unit)}{gap}| ?{re.escape(unit)}(\)?)$", r"\1\2"))
    for pattern, replacement in [*rewrites, (r"^\((.+)\)$", r"-\1"), (r"^(.+)-$", r"-\1")]:
        values = pc.replace_substring_regex(values, pattern, replacement)
    return values, unit


def parse_numbers(digits: Any, mark: str) -> tuple[np.ndarray, NDArray[np.bool_]]:
    """The numbers, and which of them are whole numbers that a float cannot hold."""
    digits = pc.replace_substring_regex(digits, r"^\+|[,' ]" if mark == "." else r"^\+|[.' ]", "")
    digits = pc.replace_substring(digits, ",", ".")
    is_rounded = np.zeros(len(digits), bool)
    if matches(digits, r"-?\d{1,18}").all():
        return np.asarray(digits.cast(pa.int64())), is_rounded
    numbers = np.asarray(digits.cast(pa.float64()))
    is_long = matches(digits, r"-?\d{16,}(\.0*)?")
    exact = np.array([Decimal(text) for text in digits.filter(is_long).to_pylist()], object)
    is_rounded[is_long] = exact != numbers[is_long]
    if is_rounded.any() and matches(digits, r"-?\d+(\.0*)?").all():
        numbers = whole_numbers(np.array([int(Decimal(x)) for x in digits.to_pylist()], object))
    return numbers, is_rounded
