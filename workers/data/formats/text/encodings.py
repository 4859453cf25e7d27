"""Bytes in any encoding to bytes in UTF-8."""

import re

from charset_normalizer import from_bytes
from charset_normalizer.utils import iana_name

from workers.data.formats.limits import Content
from workers.data.formats.table import FileTable, Options

_UNICODE = ("ascii", "utf_8", "utf_16", "utf_32")
_UNMARKED = ("utf_16_le", "utf_16_be")
_MOST_MESS = 3.5  # a table is not prose, so only what is as messy as UTF-16 in bytes (4) is refused
_BLOCK = 2**16
_FIELD_END = rb"[,;|\t\r\n]"


def to_utf8(content: Content, options: Options, table: FileTable) -> Content:
    """The content in UTF-8. The table notes an encoding that had to be assumed."""
    if options.encoding:
        return _recode(content, options.encoding)
    legacy = options.dialect.get("encoding", "windows-1252")
    documented = [*_UNICODE, iana_name(legacy, strict=False), *_UNMARKED]
    matches = from_bytes(
        _excerpt(content),
        cp_isolation=documented,
        steps=1,
        chunk_size=128,
        threshold=_MOST_MESS,
        preemptive_behaviour=False,
        enable_fallback=False,
    )
    # Nearly any bytes pass for Chinese in UTF-16, but then they have no lines.
    tables = (m for m in matches if m.encoding not in _UNMARKED or "\n" in str(m))
    match = min(tables, key=lambda m: documented.index(m.encoding), default=None)
    if match is None:
        raise ValueError(
            f"It is not text in UTF-8, UTF-16 or {legacy}. If text, correct line "
            f"{_first_bad_line(content):,}, or pass --encoding."
        )
    if match.encoding in ("ascii", "utf_8") and not match.bom:
        return content
    recoded = _recode(content, match.encoding)
    if match.encoding not in (*_UNICODE, *_UNMARKED):
        table.dialect["encoding"] = legacy
        start = found.start() if (found := re.search(rb"[\x80-\xff]", recoded)) else 0
        before = re.split(_FIELD_END, recoded[max(0, start - 20) : start])[-1]
        value = before + re.split(_FIELD_END, recoded[start : start + 40])[0]
        table.notes.append(
            f"Line {_first_bad_line(content):,} is not UTF-8, so the whole file is read as "
            f"{legacy}, which gives {value.decode(errors='ignore')!r}. If that is garbled, "
            "correct the line or pass --encoding."
        )
    return recoded


def _first_bad_line(content: Content) -> int:
    """The first line that is not UTF-8, for a message."""
    try:
        str(content, "utf-8")
    except UnicodeDecodeError as error:
        return len(error.object[: error.start + 1].splitlines())
    return 1


def _excerpt(content: Content) -> bytes:
    """The content less its later blocks of ASCII, which would only cost the library time."""
    blocks = (content[start : start + _BLOCK] for start in range(_BLOCK, len(content), _BLOCK))
    return content[:_BLOCK] + b"".join(block for block in blocks if not block.isascii())


def _recode(content: Content, encoding: str) -> bytes:
    try:
        return str(content, encoding).removeprefix("\ufeff").encode()
    except LookupError as error:
        raise ValueError(f"There is no text encoding {encoding!r}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"Line {line:,} is not {encoding}. Pass the right --encoding.") from error
