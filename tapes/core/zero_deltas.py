"""A zero delta stays zero, whatever the slope.

`np.where` and indexing give a zero delta to what they leave out, and that is often where a slope
is infinite or NaN. Floats would make NaN of the product.
"""

from __future__ import annotations

import cmath

import numpy as np

from tapes.core.dispatch import value_of
from tapes.devices import Array, on_host
from tapes.devices.recording import assume

_SCALARS = {np.float32, np.float64}


def keep_zeros(input_delta: Array, delta: Array, axis: int | None = None) -> Array:
    """A rule's result, with 0 for each NaN that a zero in `delta` gave. Any other NaN stays.

    `delta` broadcasts to that result. With an `axis`, the op mixes the elements along it, as
    softmax does. Only NaNs are replaced: under a second derivative, a zero delta still has a slope.
    """
    kind = type(input_delta)
    if kind in _SCALARS and input_delta == input_delta:
        return input_delta
    value = input_delta if kind is np.ndarray else value_of(input_delta)
    if kind is np.ndarray and not _has_nan(value):
        return input_delta
    # A device would have to be waited for.
    if kind is not np.ndarray and on_host(value) and not assume(_has_nan, value):
        return input_delta
    kept = value_of(delta) != 0
    if axis is not None:
        kept = kept.any(axis, keepdims=True)
    return np.where(kept if value is input_delta else kept | (value == value), input_delta, 0)


def _has_nan(array: Array) -> bool:
    flat = array.ravel("K")
    return bool(flat.size) and cmath.isnan(flat.item(flat.argmax()))  # a NaN is the maximum
