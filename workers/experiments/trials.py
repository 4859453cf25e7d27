"""The points of a sweep's grid: their labels and directory names."""

import dataclasses
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from parameter_server.optim.description import describe, is_default
from workers.system.urls import refuse_credentials

Grid: TypeAlias = dict[str, dict[str, Any]]  # setting -> a value's label -> the value

_LONGEST_NAME = 100
_QUOTED_OR_SINGLE = re.compile(r"""(?<!\w)(["'])(?:\\.|(?!\1).)*\1|.""", re.DOTALL)


class Trial(NamedTuple):
    name: str  # of its directory
    title: str
    labels: dict[str, str]
    values: dict[str, Any]


def trials_of(grid: Grid, context: Mapping[str, Any]) -> list[Trial]:
    """Every combination. A trial keeps its name as the grid grows, until `context` changes."""
    trials = []
    for choice in itertools.product(*grid.values()):
        labels = dict(zip(grid, choice, strict=True))
        words = "_".join(f"{name}={text}" for name, text in sorted(labels.items()))
        stem = re.sub(r"[^\w.=-]+", "_", words, flags=re.ASCII).replace("__", "_")
        # The stem is not unique: it drops punctuation, and some file systems ignore case.
        whole = json.dumps([labels, {k: label(v) for k, v in context.items()}], sort_keys=True)
        digest = hashlib.sha256(whole.encode()).hexdigest()[:8]
        name = f"{stem[:_LONGEST_NAME].strip('._-') or 'trial'}-{digest}"
        title = " ".join(f"{key}={text}" for key, text in labels.items())
        trials.append(Trial(name, title, labels, {k: grid[k][text] for k, text in labels.items()}))
    return trials


def labelled(name: str, values: Iterable[Any]) -> dict[str, Any]:
    subject = f"A URL in the grid's {name!r}"
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        refuse_credentials(repr(values), subject)
        raise TypeError(f"A grid has a list of values for each name: write {name!r}: [{values!r}].")
    found: dict[str, Any] = {}
    for value in values:
        refuse_credentials(text := label(value), subject)
        candidates = itertools.chain([text], (f"{text} #{n}" for n in itertools.count(2)))
        found[next(each for each in candidates if each not in found)] = value
    if not found:
        raise ValueError(f"The grid has no values for {name!r}.")
    return found


def label(value: Any) -> str:
    """A value much as one would type it, and the same in every process."""
    if isinstance(value, str):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = (
            f"{field.name}={label(getattr(value, field.name))}"
            for field in dataclasses.fields(value)
            if field.repr and not is_default(value, field)
        )
        return f"{type(value).__name__}({', '.join(given)})"
    if callable(value) and not hasattr(value, "init"):
        return str(getattr(value, "__name__", type(value).__name__))
    return describe(value)


def split_values(text: str) -> list[str]:
    """Cut at the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in (match[0] for match in _QUOTED_OR_SINGLE.finditer(text)):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    values = [value.strip() for value in values]
    if depth or not all(values):
        raise ValueError(f"Cannot read the values {text!r}: check their brackets and commas.")
    return values
