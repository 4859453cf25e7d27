"""The options that every reader takes, the table that it returns, and column names."""

import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from workers.data.columns import Arrays, as_arrays, count_rows

Kind = Literal["number", "date", "text"]


def fold_name(name: str) -> str:
    """A name without what people vary as they type it: case, spaces and underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_column(name: str, names: Iterable[str]) -> str | None:
    """The column that `name` means: the one spelled so, else the only one spelled nearly so."""
    names = names if isinstance(names, Mapping) else list(names)
    if name in names:
        return name
    wanted = fold_name(name)
    near = [other for other in names if fold_name(other) == wanted]
    if len(near) > 1:
        raise ValueError(f"{name!r} could be any of the columns {near}. Spell it exactly.")
    return near[0] if near else None


def require_column(name: str, names: Iterable[str]) -> str:
    if (found := find_column(name, names)) is None:
        raise ValueError(f"There is no column {name!r}. The columns are {some_of(names)}.")
    return found


def some_of(names: Iterable[str], most: int = 30) -> str:
    listed = [repr(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def as_list(values: str | Iterable[Any]) -> list[str]:
    """A list, given as one or as the command line has it: `a,b,c`."""
    parts = values.split(",") if isinstance(values, str) else values
    return [text for part in parts if (text := str(part).strip())]


@dataclass(frozen=True)
class Options:
    """How to read a file. What is left at None is worked out from its content."""

    delimiter: str | None = None
    encoding: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    header_line: int | None = None
    missing: Sequence[str] = ()
    text: Sequence[str] = ()
    ignore: Sequence[str] = ()
    # The rest is for a model's use, so that later files are read as its training file was.
    kinds: Mapping[str, Kind] | None = None  # only these columns, and as these kinds
    dialect: Mapping[str, str] = field(default_factory=dict)  # defaults where a file is ambiguous
    target: str | None = None  # the column whose spellings are kept

    def __post_init__(self) -> None:
        for name in ("missing", "text", "ignore"):
            object.__setattr__(self, name, as_list(getattr(self, name)))
        if self.delimiter in ("tab", r"\t"):
            object.__setattr__(self, "delimiter", "\t")
        mark = self.delimiter
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n'):
            raise ValueError(f"delimiter must be one ASCII character or 'tab', not {mark!r}.")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', not {self.decimal!r}.")
        if self.date_order not in (None, "dmy", "mdy"):
            raise ValueError(f"date_order must be 'dmy' or 'mdy', not {self.date_order!r}.")
        if self.header_line is not None and self.header_line < 0:
            raise ValueError("header_line counts lines from 1; 0 means that there is no header.")

    def select(self, names: Iterable[str]) -> dict[str, Kind | None]:
        """The columns to read, each with its kind where that is already settled."""
        kinds: dict[str, Kind | None] = dict.fromkeys(names)
        ignored = {require_column(name, kinds) for name in self.ignore}
        if self.kinds is None:
            kinds.update({require_column(name, kinds): "text" for name in self.text})
        else:
            found = {find_column(name, kinds): kind for name, kind in self.kinds.items()}
            kinds = {name: found[name] for name in kinds if name in found}
        return {name: kind for name, kind in kinds.items() if name not in ignored}


@dataclass
class FileTable:
    """A file's columns, and what was found out while reading them. Readers fill it in."""

    columns: Arrays
    rows: int
    notes: list[str] = field(default_factory=list)  # for the user: what was skipped or assumed
    dialect: dict[str, str] = field(default_factory=dict)  # by option; "" where columns differ
    spellings: dict[float, str] = field(default_factory=dict)  # of the target's numbers
    locate: Callable[[int], str] = lambda row: f"row {row + 1:,}"


def table_of(arrays: Arrays, options: Options) -> FileTable:
    """Those of the arrays that the options select."""
    columns = {name: arrays[name] for name in options.select(arrays)}
    return FileTable(columns, count_rows(as_arrays(columns or arrays)))
