"""The parts of complex values. `tapes.core.nodes` says what a complex delta is."""

from __future__ import annotations

from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, implements, is_complex, value_of
from tapes.core.primitive import defines
from tapes.devices import Array
from tapes.devices.recording import assume
from tapes.ops.elementwise import unchanged


@defines(arrays_of, takes_complex=True)
def _real(z: Array) -> Array:
    return z.real.copy()


@defines(arrays_of, takes_complex=True)
def _imag(z: Array) -> Array:
    return z.imag.copy()


@defines(arrays_of, takes_complex=True)
def _conjugate(z: Array) -> Array:
    return np.conjugate(z)


_real.backward(unchanged)
_imag.backward(lambda delta: delta * -1j)
_conjugate.backward(lambda delta: np.conjugate(delta))


@implements(np.real)
def real(val: Any) -> Any:
    return _real(val) if is_complex(val) else +val


@implements(np.imag)
def imag(val: Any) -> Any:
    return _imag(val) if is_complex(val) else np.where(False, val, 0)


@implements(np.conjugate)
def conjugate(x: Any) -> Any:
    return _conjugate(x) if is_complex(x) else +x


def squared_size(x: Any) -> Any:
    """`abs(x) ** 2`, with no kink at 0."""
    return (x * np.conjugate(x)).real if is_complex(x) else x * x


@implements(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(imag(z), real(z))
    return np.rad2deg(radians) if deg else radians


@implements(np.real_if_close)
def real_if_close(a: Any, tol: float = 100) -> Any:
    return a if is_complex(a) and not assume(_is_nearly_real, value_of(a), tol) else real(a)


def _is_nearly_real(z: Array, tol: float) -> bool:
    return bool((abs(z.imag) < (tol * np.finfo(z.dtype).eps if tol > 1 else tol)).all())
