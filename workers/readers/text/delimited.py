"""Reads a delimited file with pyarrow, which also types the columns that need no care."""

import csv
import io
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from workers.readers.limits import MEBIBYTE, Content
from workers.readers.table import Kind, Options, Table, find_column
from workers.readers.text.cells import EXACT, MISSING_NUMBER, Cells, Interpreter
from workers.readers.text.encodings import to_utf8
from workers.readers.text.layout import Layout, find_layout
from workers.readers.text.numbers import Numerals, plain_pattern
from workers.readers.text.totals import check_for_totals

_PLAIN_DATE = re.compile(r"\d{4}-\d\d-\d\d([ t]\d\d:\d\d:\d\d(\.\d+)?z?)?", re.ASCII)
_EMPTY_LINE = re.compile(rb"(^[\r\n]|\n[\r\n]|\r\r)\n?[^\r\n]")


def read_delimited(content: Content, options: Options) -> Table:
    content, assumed_encoding = to_utf8(content, options)
    layout = find_layout(content, options)
    table = Table({}, 0, locate=layout.locate)
    if not layout.sample:
        return table
    names = dict.fromkeys(layout.names)
    kinds = options.select(names)
    options = replace(
        options,
        target=options.target and find_column(options.target, names),
        text=[found for name in options.text if (found := find_column(name, names))],
    )
    if decimal := options.decimal or _sampled_decimal(layout):
        table.habits["decimal"] = decimal
    parsed = _parse(layout, kinds, decimal, options, table.notes)
    table.rows = parsed.num_rows

    def convert(name: str) -> Cells | NDArray[Any]:
        column = parsed[name]
        if _would_be_rounded(column):  # as text, so that it is reported
            column = column.cast(pa.string()).fill_null("")
        if pa.types.is_string(column.type):
            return Cells(name, column, kinds[name], options)
        dtype = "datetime64[us]" if pa.types.is_temporal(column.type) else None
        return np.require(column.to_numpy(), dtype, requirements="W")

    with ThreadPoolExecutor(pa.cpu_count()) as pool:  # pyarrow releases the GIL.
        converted = dict(zip(kinds, pool.map(convert, kinds), strict=True))
    table.columns = {name: c for name, c in converted.items() if not isinstance(c, Cells)}
    cells = [column for column in converted.values() if isinstance(column, Cells)]
    Interpreter(table, options, layout.delimiter).add(cells)
    unnamed = {name for name, given in zip(layout.names, layout.header, strict=True) if not given}
    table.columns = {
        name: _without_sentinels(column, options.missing)
        for name in kinds
        if not (_is_empty(column := table.columns[name]) and name in unnamed and not kinds[name])
    }
    check_for_totals(table, [str(column[-1]) for column in parsed.columns])
    _add_notes(table, layout, assumed_encoding)
    return table


def _would_be_rounded(column: Any) -> bool:
    has_gaps = pa.types.is_integer(column.type) and column.null_count
    return bool(has_gaps and pc.max(pc.abs(column)).as_py() > EXACT)


def _sampled_decimal(layout: Layout) -> str | None:
    """The decimal mark, if the first rows leave no doubt of it."""
    texts = {field.strip() for record in layout.sample[:20] for field in record.fields}
    numerals = Numerals(pa.array(list(texts), pa.string()))
    point, comma = numerals.fits["."], numerals.fits[","]
    marks = [mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()]
    return marks[0] if len(marks) == 1 else None


def _parse(
    layout: Layout,
    kinds: dict[str, Kind | None],
    decimal: str | None,
    options: Options,
    notes: list[str],
) -> Any:
    """An Arrow table, with one row for each of `layout.rows()`."""
    if decimal is None and layout.delimiter == ",":
        decimal = "."
    plain = _plain_columns(layout, kinds, decimal) - {options.target}
    spellings = {form(text) for text in MISSING_NUMBER for form in (str, str.upper, str.title)}
    conversion = pyarrow.csv.ConvertOptions(
        column_types={name: pa.string() for name in layout.names if name not in plain},
        null_values=[*spellings, "NaN", *options.missing],
        decimal_point=decimal or ".",
        true_values=[],
        false_values=[],
        check_utf8=False,
    )

    def parse(body: memoryview | bytes, block_size: int) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=layout.names, block_size=block_size),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=has_quotes),
            conversion,
        )

    has_quotes = layout.content.find(b'"', 0) >= 0
    # pyarrow takes a quote after a space for part of the value.
    has_padded_quotes = f'{layout.delimiter} "'.encode() in layout.content[:MEBIBYTE]
    # It also skips empty lines without a word, and in a single column those may have been gaps.
    may_have_gaps = len(layout.header) == 1 and _EMPTY_LINE.search(layout.body())
    if not (has_padded_quotes or may_have_gaps):
        try:
            parsed = parse(layout.body(), max(MEBIBYTE, 4096 * len(layout.header)))
            if not _has_blank_rows(parsed) and not (has_quotes and _has_line_breaks(parsed)):
                return parsed
        except pa.ArrowInvalid:
            pass  # The slower way mends the file, or names the line at fault.
    return parse(_tidy(layout, notes), 64 * MEBIBYTE)


def _plain_columns(layout: Layout, kinds: dict[str, Kind | None], decimal: str | None) -> set[str]:
    """Columns that start with plain numbers or dates. If text follows, pyarrow gives back text."""
    patterns = {"date": _PLAIN_DATE}
    if decimal:
        patterns["number"] = re.compile(plain_pattern(decimal), re.ASCII)
    plain = set()
    for name, *fields in zip(layout.names, *(row.fields for row in layout.sample), strict=False):
        values = [text for field in fields if (text := field.strip().lower()) not in MISSING_NUMBER]
        for kind, pattern in patterns.items():
            if (
                kinds.get(name, "text") in (None, kind)
                and values
                and all(map(pattern.fullmatch, values))
            ):
                plain.add(name)
    return plain


def _has_blank_rows(parsed: Any) -> bool:
    is_blank = pa.scalar(True)
    for column in sorted(parsed.columns, key=lambda column: pa.types.is_string(column.type)):
        is_text = pa.types.is_string(column.type)
        is_empty = pc.equal(pc.utf8_trim_whitespace(column), "") if is_text else column.is_null()
        is_blank = pc.and_(is_blank, is_empty)
        if not pc.any(is_blank).as_py():
            return False
    return True


def _has_line_breaks(parsed: Any) -> bool:
    """A break within a value may come of a stray quote that has swallowed the rows after it."""
    texts = (column for column in parsed.columns if pa.types.is_string(column.type))
    buffers = (chunk.buffers()[2].to_pybytes() for column in texts for chunk in column.chunks)
    return any(b"\n" in buffer or b"\r" in buffer for buffer in buffers)


def _tidy(layout: Layout, notes: list[str]) -> bytes:
    """The rows written out again, with no blank ones and all of one width."""
    width = len(layout.header)
    named = max((place for place, name in enumerate(layout.header, 1) if name), default=width)
    output = io.StringIO()
    writer = csv.writer(output, delimiter=layout.delimiter)
    skipped: list[int] = []
    expected = layout.header_ends + 1
    for line, last_line, fields in layout.rows(strict=True):
        skipped += range(expected, line)
        expected = last_line + 1
        if len(fields) < named or any(map(str.strip, fields[width:])):
            raise ValueError(
                f"Line {line:,} has {len(fields)} fields, but the table has {width} columns: "
                f"{layout.delimiter.join(fields)[:60]!r}. Correct or delete it; a value with "
                f"{layout.delimiter!r} in it needs double quotes."
            )
        writer.writerow(fields[:width] + [""] * (width - len(fields)))
    if skipped:
        notes.append(f"{len(skipped):,} empty row(s) are skipped, from line {skipped[0]:,} on.")
    return output.getvalue().encode()


def _without_sentinels(column: NDArray[Any], missing: Iterable[str]) -> NDArray[Any]:
    """A number that stands for no value, such as -999, is matched however it is written."""
    sentinels = [float(text) for text in missing if re.fullmatch(plain_pattern("."), text)]
    if sentinels and column.dtype.kind in "if" and (found := np.isin(column, sentinels)).any():
        return np.where(found, np.nan, column)
    return column


def _is_empty(column: NDArray[Any]) -> bool:
    return column.dtype.kind == "f" and bool(np.isnan(column[0]) and np.isnan(column).all())


def _add_notes(table: Table, layout: Layout, assumed_encoding: str | None) -> None:
    if assumed_encoding:
        table.habits["encoding"] = assumed_encoding
        table.notes.append(f"Not UTF-8, so read as {assumed_encoding}; if wrong, pass --encoding.")
    if layout.titles:
        title = " ".join(layout.titles[0].fields).strip()
        table.notes.append(
            f"The header is taken to be line {layout.header_ends}, and what is above it "
            f"({title[:40]!r}) is skipped; if wrong, pass --header-line."
        )
