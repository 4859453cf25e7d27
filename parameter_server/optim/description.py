"""A text that tells whether two optimizers, or two compressors, have the same settings."""

import dataclasses
import hashlib
from collections.abc import Mapping
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np

from parameter_server.optim.combining import Chain, Groups
from parameter_server.optim.schedules import Schedule


def describe(value: Any, _within: tuple[int, ...] = ()) -> str:
    """Class names and public settings, the same in every process: no address, no module path."""
    if id(value) in _within:
        return "..."

    def inner(part: Any) -> str:
        return describe(part, (*_within, id(value)))

    match value:
        case None | bool() | str() | bytes():
            return repr(value)
        case np.generic():
            return inner(value.item())
        case Real():
            return repr(float(value)).removesuffix(".0")
        case np.ndarray():
            return f"array({value.shape}, {hashlib.sha256(value.tobytes()).hexdigest()[:12]})"
        case Chain():
            return f"chain({', '.join(map(inner, value.children))})"
        case Groups():
            return f"groups({inner(dict(zip(value.patterns, value.children, strict=True)))})"
        case Mapping():
            return "{" + ", ".join(f"{inner(key)}: {inner(value[key])}" for key in value) + "}"
        case list() | tuple():
            return f"({', '.join(map(inner, value))})"
        case set() | frozenset():
            return "{" + ", ".join(sorted(map(inner, value))) + "}"
        case type() | ModuleType():
            return value.__name__
    has_settings = isinstance(value, Schedule) or hasattr(value, "init")
    if callable(value) and not has_settings:
        return "schedule"
    settings = ", ".join(f"{name}={inner(getattr(value, name))}" for name in _settings(value))
    return f"{type(value).__name__}({settings})"


def _settings(value: Any) -> list[str]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    hidden = {field.name for field in fields if not field.metadata.get("described", True)}
    # A setting that a later release adds must not change stored descriptions. A user's subclass
    # lists its defaults too, so for its sake such a setting is marked.
    is_ours = type(value).__module__.startswith("parameter_server.")
    optional = (field for field in fields if is_ours or field.metadata.get("omit_default"))
    hidden |= {field.name for field in optional if is_default(value, field)}
    names = {*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())} - hidden
    return sorted(name for name in names if not name.startswith("_") and hasattr(value, name))


def is_default(owner: Any, field: "dataclasses.Field[Any]") -> bool:
    """Whether a dataclass's field has its default value."""
    make = field.default_factory
    default = field.default if make is dataclasses.MISSING else make()
    given = getattr(owner, field.name)
    return default is not dataclasses.MISSING and describe(given) == describe(default)
