"""Dates as people write them: 2024-01-31, 31.01.2024, 1/31/24, 31 Jan 2024, Jan 31, 2024."""

import re
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d{4}|\d\d)"
_DAYS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    rf"\d\d?[-/]\d\d?[-/]{_YEAR}",
    r"\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d",  # 1.2.10 is a version
    rf"{_DAY}[- /]?{_MONTH}[- /,]*{_YEAR}",
    rf"{_MONTH}(?: {_DAY}[ ,]+|[-/]{_DAY}[-/]){_YEAR}",  # June 10-12 is a range
)
DATE = (
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>{'|'.join(_DAYS)})"
    r"(?:(?:t|,? +)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>(?:[0-5]\d|60)(?:\.\d+)?))? ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)
_WORDS = {"am": 1, "pm": 2, "+": 1, "-": -1}


def parse_dates(values: Any) -> dict[str, NDArray[np.datetime64]]:
    """The moments with the day first and with the month first: in UTC, and NaT for no date."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):  # all in ISO 8601
            return dict.fromkeys(("dmy", "mdy"), values.cast(pa.timestamp("us", zone)).to_numpy())
    found = pc.extract_regex(pc.utf8_lower(values), f"^{DATE}$")
    days, *clock = (part.fill_null("").dictionary_encode() for part in found.flatten())
    hour, minute, second, half, sign, hours, minutes = (
        np.take([_WORDS.get(x) or float(x or 0) for x in part.dictionary.to_pylist()], part.indices)
        for part in clock
    )
    hour = np.where(half, hour % 12 + 12 * (half - 1), hour)
    seconds = 60 * (60 * hour + minute - sign * (60 * hours + minutes)) + second
    time = np.rint(seconds * 1e6).astype("timedelta64[us]")
    texts = days.dictionary.to_pylist()
    return {
        order: np.array([_day(text, form) for text in texts], "datetime64[us]")[days.indices] + time
        for order, form in (("dmy", "%d %m"), ("mdy", "%m %d"))
    }


def _day(text: str, form: str) -> datetime | None:
    """`form` is the order of a day and a month that are both in figures."""
    parts = re.findall(r"\d+", text)
    if month := re.search("|".join(_MONTHS), text):  # strptime's names follow the locale
        parts, form = [str(_MONTHS.index(month[0]) + 1), *parts], "%m %d"
    with suppress(ValueError, IndexError):
        year = "%Y" if len(parts[2]) == 4 else "%y"
        form = "%Y %m %d" if len(parts[0]) == 4 else f"{form} {year}"
        return datetime.strptime(" ".join(parts), form)
    return None
