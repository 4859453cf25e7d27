"""Reads a delimited file with pyarrow, which also converts the unambiguous numbers."""

import csv
import io
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from workers.data.formats.limits import MEBIBYTE, Content
from workers.data.formats.table import FileTable, Options, find_column
from workers.data.formats.text.cells import MISSING_NUMBER, Cells
from workers.data.formats.text.encodings import to_utf8
from workers.data.formats.text.layout import TextLayout, find_layout
from workers.data.gaps import FLOATS_EXACT_TO, mark_gaps

_GAPS = ["NaN", *(form(text) for text in MISSING_NUMBER for form in (str, str.upper, str.title))]
_EMPTY_LINE = re.compile(rb"(^[\r\n]|\n[\r\n]|\r\r)\n?[^\r\n]")
_FRACTION = r"-?\d*[.]\d+([eE][-+]?\d+)?"
_NOT_THOUSANDS = r"(?!-?[1-9]\d?\d?[.]\d\d\d$)"
_PLAIN_NUMBER = re.compile(r"-?\d*\.?\d+([eE][-+]?\d+)?")
_TOTAL = re.compile(r"\W*((grand )?totals?|sum|summe|gesamt)\W*", re.IGNORECASE)


def read_delimited(content: Content, options: Options) -> FileTable:
    table = FileTable({}, 0)
    layout = find_layout(to_utf8(content, options, table), options, table.notes)
    if not layout.sample:
        return table
    names = dict.fromkeys(layout.names)
    kinds = options.select(names)
    options = replace(
        options,
        target=options.target and find_column(options.target, names),
        text=[found for name in options.text if (found := find_column(name, names))],
    )
    numeric = {name for name in kinds if kinds[name] in (None, "number") and name != options.target}
    mark, floats = _float_columns(layout, options)
    parsed = _parse(layout, floats & numeric, mark, options, table.notes)
    if large := {name for name in floats & numeric if _may_be_rounded(parsed[name])}:
        parsed = _parse(layout, (floats & numeric) - large, mark, options, [])
    table.rows, table.locate = parsed.num_rows, layout.locate

    def convert(name: str) -> Cells | np.ndarray:
        if pa.types.is_floating(parsed[name].type):
            table.dialect["decimal"] = mark
            return np.require(np.asarray(parsed[name]), requirements="W")
        if name in numeric and (integers := _integers(parsed[name])) is not None:
            return integers
        return Cells(name, parsed[name], kinds[name], table, options)

    with ThreadPoolExecutor(pa.cpu_count()) as pool:  # pyarrow releases the GIL.
        converted = dict(zip(kinds, pool.map(convert, kinds), strict=True))
    for name, part in converted.items():
        column = part.read(layout.delimiter) if isinstance(part, Cells) else part
        is_empty = column.dtype == float and np.isnan(column[0]) and np.isnan(column).all()
        if name in layout.header or kinds[name] or not is_empty:
            table.columns[name] = _without_sentinels(column, options)
    _check_for_totals(table, [str(column[-1]) for column in parsed.columns])
    return table


def _float_columns(layout: TextLayout, options: Options) -> tuple[str, set[str]]:
    """A decimal mark, and the columns whose own first values prove it, for pyarrow to convert."""
    marks = options.decimal or ("." if layout.delimiter == "," else ".,")
    pattern = _FRACTION if len(marks) == 1 else _NOT_THOUSANDS + _FRACTION
    found: dict[str, set[str]] = {mark: set() for mark in marks}
    for name, *fields in zip(layout.names, *(row.fields for row in layout.sample), strict=False):
        values = set(map(str.strip, fields)).difference(options.missing)
        for mark in marks:
            if any(map(re.compile(pattern.replace(".", mark)).fullmatch, values)):
                found[mark].add(name)
    return max(found.items(), key=lambda item: len(item[1]))


def _may_be_rounded(column: Any) -> bool:
    """Whether it has floats so large that only their text tells if they were ids."""
    is_float = pa.types.is_floating(column.type)
    return is_float and any((np.abs(part) >= FLOATS_EXACT_TO).any() for part in column.chunks)


def _integers(column: Any) -> np.ndarray | None:
    """Plain whole numbers, quickly. pyarrow's own inference would also take 007 and 0x1F."""
    with suppress(pa.ArrowInvalid):
        for part in column[:100], column:  # A column of text fails early, on the sample.
            is_gap = pc.is_in(part, pa.array(_GAPS))
            filled = pc.if_else(is_gap, "0", part) if pc.any(is_gap).as_py() else part
            numbers = np.require(filled.cast(pa.int64()).to_numpy(), requirements="W")
        is_padded = pc.any(pc.not_equal(column.filter(pc.starts_with(column, "0")), "0")).as_py()
        if not is_padded and max(-int(numbers.min()), numbers.max()) < 10**18:
            return mark_gaps(numbers, is_gap.to_numpy())
    return None


def _parse(
    layout: TextLayout, floats: set[str], mark: str, options: Options, notes: list[str]
) -> Any:
    """One row for each of `layout.rows()`: text, but for `floats` that are plain throughout."""
    has_quotes = layout.content.find(b'"', 0) >= 0

    def parse(body: memoryview | bytes, block_size: int) -> Any:
        return pyarrow.csv.read_csv(
            pa.BufferReader(body),
            pyarrow.csv.ReadOptions(column_names=layout.names, block_size=block_size),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(
                column_types={name: pa.string() for name in layout.names if name not in floats},
                null_values=[*_GAPS, *options.missing],
                decimal_point=mark,
                check_utf8=False,
            ),
        )

    # pyarrow takes a quote after a space for part of the value.
    has_padded_quotes = f'{layout.delimiter} "'.encode() in layout.content[:MEBIBYTE]
    # It also skips empty lines silently, and in a single column those may have been gaps.
    may_have_gaps = len(layout.header) == 1 and _EMPTY_LINE.search(layout.body())
    if not (has_padded_quotes or may_have_gaps):
        with suppress(pa.ArrowInvalid):  # The slower path repairs it, or names the line at fault.
            parsed = parse(layout.body(), max(MEBIBYTE, 4096 * len(layout.header)))
            if not _has_blank_rows(parsed) and not (has_quotes and _has_line_breaks(parsed)):
                return parsed
    return parse(_rewrite_rows(layout, notes), 64 * MEBIBYTE)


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
    """A break within a value may come from a stray quote that has swallowed the rows after it."""
    texts = (column for column in parsed.columns if pa.types.is_string(column.type))
    buffers = (chunk.buffers()[2].to_pybytes() for column in texts for chunk in column.chunks)
    return any(b"\n" in buffer or b"\r" in buffer for buffer in buffers)


def _rewrite_rows(layout: TextLayout, notes: list[str]) -> bytes:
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


def _without_sentinels(column: np.ndarray, options: Options) -> np.ndarray:
    """A number that stands for no value, such as -999, is matched however it is written."""
    sentinels = [float(text) for text in options.missing if _PLAIN_NUMBER.fullmatch(text)]
    is_numeric = sentinels and column.dtype.kind in "iuf"
    return mark_gaps(column, np.isin(column, sentinels)) if is_numeric else column


def _check_for_totals(table: FileTable, last_fields: list[str]) -> None:
    """A spreadsheet's last row of totals would be trained on as one huge row.

    Refuse one that is labelled so. Note one that only adds up, as that can be chance.
    """
    numbers = {
        name: column
        for name, column in table.columns.items()
        if column.dtype.kind in "if" and abs(column[-1]) > 0
    }
    if table.rows < 3 or not numbers:
        return
    if any(map(_TOTAL.fullmatch, last_fields)):
        if name := next((name for name in numbers if _ends_in_its_sum(numbers[name])), None):
            raise ValueError(
                f"{table.locate(table.rows - 1).capitalize()} holds the total of column {name!r}, "
                "not a row of data. Delete it."
            )
    elif all(_ends_in_its_sum(each) and np.count_nonzero(each) > 3 for each in numbers.values()):
        table.notes.append(
            f"The numbers in {table.locate(table.rows - 1)} are the sums of those above. If it is "
            "a row of totals, delete it."
        )


@np.errstate(over="ignore", invalid="ignore")
def _ends_in_its_sum(column: np.ndarray) -> bool:
    return bool(np.isclose(np.nansum(column[:-1]), column[-1], rtol=1e-3))
