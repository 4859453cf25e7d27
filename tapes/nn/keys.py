"""The 64-bit key of an id, a text or a missing value. Stored tables depend on every bit of it."""

from numbers import Integral
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from tapes.devices import Array, to_host
from tapes.kernels.keys import distinct_keys

__all__ = ["keys_of"]

MISSING = -2973241909731272914
"""The hash of the byte 0xFF, which is no text's UTF-8."""

_BITS = (1 << 64) - 1


def keys_of(values: Array) -> np.ndarray:
    """The int64 key of each value, in a new array unless they are int64 already.

    An integer is its own key, whatever its type, and so is a whole float. One from 2**63 on keeps
    its bits. Text and bytes are keyed by 64-bit XXH3. None, NaN and a masked value are `MISSING`.
    """
    if isinstance(values, np.ma.MaskedArray):
        keys, present = np.full(values.shape, MISSING), ~np.ma.getmaskarray(values)
        keys[present] = keys_of(values.data[present])
        return keys
    array = to_host(values)
    if array.dtype.kind in "biu":
        return array.astype(np.int64, copy=False)
    if array.dtype.kind == "f":
        return _keys_of_floats(array)
    if array.dtype.kind not in "OSTU":
        raise TypeError(f"ids must be integers or text, not {array.dtype}.")
    items = np.ascontiguousarray(array, object).ravel()
    # A reader makes one object of each distinct text, so only the distinct objects are converted.
    addresses, which = distinct_keys(np.frombuffer(items.tobytes(), np.intp))
    places = np.empty(len(addresses), np.intp)
    places[which] = np.arange(len(items))
    bits = np.fromiter(map(_bits_of, items[places].tolist()), np.uint64, len(places))
    return bits.view(np.int64)[which].reshape(array.shape)


def _keys_of_floats(array: np.ndarray) -> np.ndarray:
    """Readers give integers as floats if some are missing."""
    gaps = np.isnan(array)
    numbers = np.where(gaps, 0, array)
    exact_to = 2.0 ** (np.finfo(array.dtype).nmant + 1)
    if (is_wrong := (numbers != np.floor(numbers)) | (abs(numbers) > exact_to)).any():
        raise _float_error(numbers[is_wrong][0], array.dtype)
    return np.where(gaps, MISSING, numbers.astype(np.int64))


def _bits_of(item: Any) -> int:
    if isinstance(item, str):
        return xxh3_64_intdigest(item.encode("utf-8", "surrogatepass"))
    if type(item) is int or isinstance(item, Integral | np.bool_):
        if not -(1 << 63) <= int(item) <= _BITS:
            raise ValueError(f"the id {item} does not fit in 64 bits. Keep such ids as text.")
        return int(item) & _BITS
    if item is None or type(item).__name__ == "NAType":  # the latter is pandas'
        return MISSING & _BITS
    if isinstance(item, bytes):
        return xxh3_64_intdigest(item)
    if isinstance(item, float | np.floating):
        return (MISSING if item != item else int(_keys_of_floats(np.array(item)))) & _BITS
    hint = " Give lists to a DynamicEmbeddingBag, as (values, offsets)." * hasattr(item, "__len__")
    raise TypeError(f"ids must be integers or text, not {type(item).__name__}.{hint}")


def _float_error(culprit: Any, dtype: np.dtype[Any]) -> ValueError:
    if culprit != np.floor(culprit) or np.isinf(culprit):
        return ValueError(f"the id {culprit} is not a whole number. Put quantities into buckets.")
    return ValueError(
        f"the id {culprit:.0f} is {dtype}, which cannot tell it from its neighbours. Keep ids in "
        "an integer or text column from the start: converting them back restores no digit."
    )
