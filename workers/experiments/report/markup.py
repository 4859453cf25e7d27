"""HTML in which only what is marked as such is markup."""

import html
from collections.abc import Iterable, Sequence


class Markup(str):
    """HTML. Any other value is text, and is escaped on its way into the page."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """`class_` stands for the attribute `class`, and `data_label` for `data-label`."""
    opening = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(value)}"'
        for key, value in attributes.items()
    )
    inside = "".join(c if isinstance(c, Markup) else html.escape(str(c)) for c in children)
    return Markup(f"<{name}{opening}>{inside}</{name}>")


def table(head: Sequence[str], rows: Iterable[Iterable[object]]) -> Markup:
    """Each cell has its column's name too, which a narrow screen shows beside it."""
    lines = (
        tag("tr", *(tag("td", cell, data_label=name) for name, cell in zip(head, row, strict=True)))
        for row in rows
    )
    header = tag("tr", *(tag("th", name) for name in head))
    return tag("div", tag("table", tag("thead", header), tag("tbody", *lines)), class_="wide")


def note(*sentences: str) -> Markup:
    return tag("p", " ".join(filter(None, sentences)), class_="note")
