"""Where the table lies in a text file: its delimiter, its header and its lines."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from workers.data.formats.limits import LONGEST_FIELD, MEBIBYTE, Content, check_width
from workers.data.formats.table import Options

_DELIMITERS = "\t;|,"  # On a tie the comma loses, as it also occurs within names and numbers.
_SAMPLE_RECORDS = 100
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_DASH = re.compile(r"\s*[(\[]?[-\u2013\u2014]+[)\]]?\s*")


class Record(NamedTuple):
    line: int
    last_line: int
    fields: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for field in self.fields if field.strip())


def _lines(content: Content) -> io.TextIOWrapper:
    return io.TextIOWrapper(pa.BufferReader(content), encoding="utf-8", newline="")


def _records(
    content: Content, delimiter: str, *, strict: bool = False, one_column: bool = False
) -> Iterator[Record]:
    """The records that are not blank, with their line numbers, which pyarrow does not give.

    In a table of `one_column`, a line of just `""` is no blank: it is how a gap is written.
    """
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))
    lines: Iterator[str] = _lines(content)
    if one_column:
        lines = ("\n" if text.isspace() else text for text in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for fields in reader:
            if any(map(str.strip, fields)) or (one_column and len(fields) == 1):
                yield Record(line, reader.line_num, fields)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"Line {line:,} has a quote that is not closed where its field ends, or a field over "
            f"{LONGEST_FIELD // MEBIBYTE} MiB ({error})."
        ) from error


@dataclass(frozen=True)
class TextLayout:
    content: Content
    delimiter: str
    header: list[str]  # as written, so empty for a column without a name
    header_ends: int  # the last line before the rows
    sample: list[Record]

    @property
    def names(self) -> list[str]:
        return [name or f"column_{place}" for place, name in enumerate(self.header, 1)]

    def body(self) -> memoryview:
        start = sum(len(line.encode()) for line in islice(_lines(self.content), self.header_ends))
        return memoryview(self.content)[start:]

    def rows(self, *, strict: bool = False) -> Iterator[Record]:
        one_column = len(self.header) == 1
        found = _records(self.content, self.delimiter, strict=strict, one_column=one_column)
        return (record for record in found if record.line > self.header_ends)

    def locate(self, row: int) -> str:
        return f"line {next(islice(self.rows(), row, None)).line:,}"


def find_layout(content: Content, options: Options, notes: list[str]) -> TextLayout:
    if b"\0" in content[:256].partition(b"\n")[0]:
        raise ValueError(
            "It is not text, nor Parquet, .npz, .npy or IDX. If it is UTF-16 without a byte-order "
            "mark, pass --encoding utf-16-le or utf-16-be."
        )
    declared = re.match(rb'"?sep=([\t -~])"?[\r\n]', content)  # as Excel understands it
    start = options.header_line or (2 if declared else 1)
    delimiter = options.delimiter or (declared[1].decode() if declared else _sniff(content, start))
    sample = _sample(content, delimiter, start)
    if not sample:
        raise ValueError(f"It has nothing from line {start} on." if start > 1 else "It is empty.")
    check_width(max(len(record.fields) for record in sample))
    if options.header_line == 0:
        return TextLayout(content, delimiter, [""] * len(sample[0].fields), start - 1, sample)
    place = 0 if options.header_line else _header_place(sample)
    header, *rows = sample[place:]
    if place:
        title = " ".join(sample[0].fields).strip()[:40]
        notes.append(
            f"The header is taken to be line {header.line}, and what is above it "
            f"({title!r}) is skipped; if wrong, pass --header-line."
        )
    names = [" ".join(unicodedata.normalize("NFC", field).split()) for field in header.fields]
    last = header
    if len(names) > 1 and _is_dashes_above_numbers(rows):
        last, *rows = rows
        notes.append(f"Line {last.line} holds only dashes, and is skipped.")
    layout = TextLayout(content, delimiter, names, last.last_line, rows)
    if options.header_line is None and _looks_like_data(header, rows):
        raise ValueError(
            f"Line {header.line} should name the columns, but looks like data. Pass --header-line "
            "0 if there is no header, or else the number of the header's line."
        )
    name, count = Counter(layout.names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"Line {header.line} names {count} columns {name!r}. Rename them.")
    return layout


def _sample(content: Content, delimiter: str, start: int) -> list[Record]:
    found = (record for record in _records(content, delimiter) if record.line >= start)
    return list(islice(found, _SAMPLE_RECORDS))


def _sniff(content: Content, start: int) -> str:
    """The delimiter that cuts the most lines into one number of fields."""
    agreement = {}
    for delimiter in (mark for mark in _DELIMITERS if mark.encode() in content[:MEBIBYTE]):
        with suppress(ValueError):  # Quotes need not pair up under the wrong delimiter.
            widths = Counter(len(record.fields) for record in _sample(content, delimiter, start))
            uncut = widths.pop(1, 0)
            if widths and (widths.total() >= uncut or max(widths) > 2):
                agreement[delimiter] = max(widths.values())
    return max(agreement, key=agreement.__getitem__, default=",")


def _header_place(sample: list[Record]) -> int:
    """The first record that is neither a comment nor as sparse as a title."""
    width = Counter(len(record.fields) for record in reversed(sample)).most_common(1)[0][0]
    used = max(record.filled for record in sample if len(record.fields) == width)
    for place, record in enumerate(sample[:-1]):
        first, *rest = record.fields
        is_comment = first.startswith("#") and len(record.fields) != width
        lacks_only_index = not first and record.filled == len(rest) == width - 1
        is_sparse = record.filled < used and record.filled <= max(2, used // 2)
        if lacks_only_index or not (is_comment or is_sparse):
            return place
    return 0


def _is_dashes_above_numbers(rows: list[Record]) -> bool:
    """Whether the first row is a rule under the header. Above text alone, a dash may be a label."""
    pairs = (pair for row in rows[1:] for pair in zip(rows[0].fields, row.fields, strict=False))
    has_number = any(field.strip() and _NUMBER.search(value) for field, value in pairs)
    return has_number and all(_DASH.fullmatch(field) for field in rows[0].fields if field.strip())


def _looks_like_data(header: Record, rows: list[Record]) -> bool:
    """Whether there are numbers in the header, and no word in it stands above a number."""
    is_number = [bool(_NUMBER.fullmatch(field.strip())) for field in header.fields]
    numbers = [f.strip() for f, numeric in zip(header.fields, is_number, strict=True) if numeric]
    if len(numbers) > 2 and all(map(str.isdecimal, numbers)):
        first = int(numbers[0])
        if [int(number) for number in numbers] == list(range(first, first + len(numbers))):
            return False  # numbered columns, or years
    below = rows[0].fields if rows else []
    return bool(numbers) and not any(
        len(name.strip()) > 0 and not numeric and _NUMBER.fullmatch(value.strip())
        for name, numeric, value in zip(header.fields, is_number, below, strict=False)
    )
