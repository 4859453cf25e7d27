"""Checks of the numbers that users give to jobs, modes, runs, optimizers and compressors."""

import math
from numbers import Integral, Real
from typing import Any


def require_whole_number(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def as_float(name: str, value: Any, *, positive: bool = False, most: float = math.inf) -> float:
    """`value` as a finite float from 0 to `most`; if `positive`, above 0."""
    if isinstance(value, bool) or not isinstance(value, float | Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    result = float(value)
    if not 0 <= result < math.inf or (positive and result == 0):
        bound = "above 0" if positive else "at least 0"
        raise ValueError(f"{name} must be finite and {bound}, not {value!r}")
    if result > most:
        raise ValueError(f"{name} must be at most {most}, not {result!r}")
    return result


def check_floats(owner: object, *names: str, **bounds: Any) -> None:
    """Pass these attributes through `as_float`: a NumPy float64 would promote float32 results."""
    for name in names:
        value = as_float(f"{type(owner).__name__}'s {name}", getattr(owner, name), **bounds)
        object.__setattr__(owner, name, value)


def check_count(owner: object, name: str, *, least: int = 1) -> None:
    """Check that an attribute is a whole number of at least `least`, and make it a Python int."""
    require_whole_number(f"{type(owner).__name__}'s {name}", getattr(owner, name), least=least)
    object.__setattr__(owner, name, int(getattr(owner, name)))
