"""Frames as bytes: a msgpack header, then the arrays that the channel does not send itself."""

import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import msgpack
import numpy as np

from parameter_server.protocol.messages import RECORDS, Frame
from tapes.devices import Array

# A channel's reference to an array that it sends itself (not an int), or None to inline it.
Refer: TypeAlias = Callable[[Array], Any]
Resolve: TypeAlias = Callable[[Any], np.ndarray]

_LENGTH = struct.Struct("<I")
_ALIGNMENT = 16  # misaligned arrays take other code paths, which changes bits
_TAG = b""  # no other key is bytes
_ARRAY = -1
_CODES = {record: code for code, record in enumerate(RECORDS)}


class Delivery(NamedTuple):
    frame: Frame
    size: int  # headers and arrays, however those travelled


def encode(frame: Frame, refer: Refer) -> bytes:
    body: list[Any] = []
    offset = 0

    def flatten(value: Any) -> Any:
        nonlocal offset
        if (code := _CODES.get(type(value))) is not None:
            return {_TAG: [code, *value]}
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, np.generic):
            return value.item()
        if (where := refer(value)) is None:
            where, padding = offset, -value.nbytes % _ALIGNMENT
            body.extend((np.ascontiguousarray(value).reshape(-1).view(np.uint8), bytes(padding)))
            offset += value.nbytes + padding
        return {_TAG: [_ARRAY, value.dtype.str, list(value.shape), where]}

    header = msgpack.packb(frame, default=flatten, strict_types=True)
    padding = bytes(-(_LENGTH.size + len(header)) % _ALIGNMENT)
    return b"".join([_LENGTH.pack(len(header)), header, padding, *body])


def decode(packet: bytes | bytearray, resolve: Resolve) -> Delivery:
    """The frame in `packet`, whose arrays are views, not copies."""
    end = _LENGTH.size + _LENGTH.unpack_from(packet)[0]
    body = end + -end % _ALIGNMENT
    size = len(packet)

    def restore(mapping: dict[Any, Any]) -> Any:
        nonlocal size
        if _TAG not in mapping:
            return mapping
        code, *fields = mapping[_TAG]
        if code != _ARRAY:
            return RECORDS[code](*fields)
        dtype, shape, where = fields
        if isinstance(where, int):
            return np.frombuffer(packet, dtype, math.prod(shape), body + where).reshape(shape)
        array = resolve(where)
        size += array.nbytes
        return array.view(dtype).reshape(shape)

    header = memoryview(packet)[_LENGTH.size : end]
    return Delivery(msgpack.unpackb(header, object_hook=restore, strict_map_key=False), size)


def by_reference(frame: Frame) -> Delivery:
    """A frame passed within one process, with the size that it would have had."""
    arrays = 0

    def refer(array: Array) -> bool:
        nonlocal arrays
        arrays += array.nbytes
        return True

    header = len(encode(frame, refer))
    return Delivery(frame, header + arrays)
