"""Frames as bytes: a msgpack header, then the arrays that the channel does not send itself."""

import math
import struct
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import msgpack
import numpy as np

from parameter_server.protocol.messages import RECORDS, Frame, PullRows, Push, Rows, Weights
from tapes.devices import Array

# A channel's reference to an array that it sends itself (not an int), or None to inline it.
Refer: TypeAlias = Callable[[Array], Any]
Resolve: TypeAlias = Callable[[Any, str, list[int]], np.ndarray]  # with the dtype and shape

_LENGTHS = struct.Struct("<QI")  # a packet begins with its own length, and where its header ends
_ALIGNMENT = 16  # misaligned arrays take other code paths, which changes bits
_TAG = b""  # no other key is bytes
_ARRAY = -1
_NBYTES = attrgetter("nbytes")
_CODES = {record: code for code, record in enumerate(RECORDS)}
_FIELDS = {code: len(record._fields) for record, code in _CODES.items()}


class Delivery(NamedTuple):
    frame: Frame
    size: int  # headers and arrays, however those travelled


def encoder(refer: Refer) -> Callable[[Frame], bytes]:
    """`encode` for one thread's frames, which spares setting msgpack up for each."""
    body: list[Any] = []
    offset = 0

    def flatten(value: Any) -> Any:
        nonlocal offset
        if (code := _CODES.get(type(value))) is not None:
            return {_TAG: [*value, code]}
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, np.generic):
            return value.item()
        if (where := refer(value)) is None:
            where, padding = offset, -value.nbytes % _ALIGNMENT
            body.extend((np.ascontiguousarray(value).reshape(-1).view(np.uint8), bytes(padding)))
            offset += value.nbytes + padding
        return {_TAG: [value.dtype.str, list(value.shape), where, _ARRAY]}

    def pack(frame: Frame) -> bytes:
        nonlocal body, offset
        try:
            header = packer.pack(frame)
            end = _LENGTHS.size + len(header)
            padding = -end % _ALIGNMENT
            lengths = _LENGTHS.pack(end + padding + offset, end)
            return b"".join([lengths, header, bytes(padding), *body])
        finally:
            body, offset = [], 0

    packer = msgpack.Packer(default=flatten, strict_types=True)
    return pack


def encode(frame: Frame, refer: Refer) -> bytes:
    return encoder(refer)(frame)


def packet_size(start: bytes | bytearray) -> int:
    """A packet's length, from its first few bytes."""
    return int(_LENGTHS.unpack_from(start)[0])


def decode(packet: bytes | bytearray, resolve: Resolve) -> Delivery:
    """The frame at the start of `packet`. Its arrays are views, not copies."""
    size, end = _LENGTHS.unpack_from(packet)
    body = end + -end % _ALIGNMENT

    def restore(mapping: dict[Any, Any]) -> Any:
        nonlocal size
        if (fields := mapping.get(_TAG)) is None:
            return mapping
        if (code := fields.pop()) != _ARRAY:
            if len(fields) != _FIELDS[code]:
                raise ValueError(f"A {RECORDS[code].__name__} cannot have {len(fields)} fields.")
            return tuple.__new__(RECORDS[code], fields)
        dtype, shape, where = fields
        if isinstance(where, int):
            return np.frombuffer(packet, dtype, math.prod(shape), body + where).reshape(shape)
        array = resolve(where, dtype, shape)
        size += array.nbytes
        return array

    header = packet[_LENGTHS.size : end]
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


class ByReference:
    """`by_reference` at every step, where encoding would cost more than the frame's delivery.

    State: for each sequence of message types, the bytes of its first frame besides the payload.
    """

    def __init__(self) -> None:
        self._overheads: dict[tuple[type[Any], ...], int] = {}

    def __call__(self, frame: Frame) -> Delivery:
        kinds, payload = tuple(map(type, frame.messages)), sum(map(_payload_bytes, frame.messages))
        if kinds not in self._overheads:
            self._overheads[kinds] = by_reference(frame).size - payload
        return Delivery(frame, self._overheads[kinds] + payload)


def _payload_bytes(message: object) -> int:
    """Of the weights, deltas, rows or ids in a message."""
    if isinstance(message, Weights):
        arrays = [message.data]
    elif isinstance(message, Push):
        arrays = [] if message.dense is None else [message.dense]
        for each in *message.sparse.values(), *map(dict.values, message.compressed.values()):
            arrays += each
    elif isinstance(message, PullRows):
        arrays = [message.places]
    elif isinstance(message, Rows) and message.rows is not None:
        arrays = [message.rows]
    else:
        return 0
    return sum(map(_NBYTES, arrays))
