"""Dropout, and ReLU and its delta, each in one pass."""

import numpy as np

from tapes.devices import Array
from tapes.kernels import masks
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.layout import dense
from tapes.kernels.masks import Key, threshold_and_gain
from tapes.kernels.routine import FLOAT32

Dropout = tuple[int, int, int, float]
"""For a kernel: the two words of the key, the threshold and the gain."""

_loops, _gates = LateModule("dropout"), LateModule("maps.gates")

masks.drop.least_size = masks.drop_channels.least_size = 1 << 12
masks.rectify.least_size = masks.where_positive.least_size = 1 << 10  # these need no Numba


def dropout_settings(p: float, key: Key) -> Dropout:
    threshold, gain = threshold_and_gain(p)
    return int(key[0]), int(key[1]), int(threshold), gain


@masks.drop.register_cpu
def drop(x: Array, p: float, key: Key) -> Array:
    maps = x.transpose(0, *range(2, x.ndim), 1) if x.ndim > 2 else x
    if maps.flags.c_contiguous and not x.flags.c_contiguous:  # channels-last, and to stay so
        out, stack = np.empty_like(x, subok=False), maps.reshape(len(x), -1, x.shape[1])
    else:
        out, stack = np.empty(x.shape, np.float32), x.ravel().reshape(1, 1, -1)
    _loops.drop(stack, dropout_settings(p, key), out.ravel("K"))
    return out


@masks.drop_channels.register_cpu
def drop_channels(pixels: Array, p: float, key: Key) -> Array:
    out = aligned_empty(*pixels.shape)
    _loops.drop_channels(np.ascontiguousarray(pixels), dropout_settings(p, key), out)
    return out


@masks.rectify.register_cpu
def rectify(x: Array) -> Array:
    out, flat_out, flat = in_memory_order(x)
    _gates.gate(flat_out, flat)
    return out


@masks.where_positive.register_cpu
def where_positive(delta: Array, y: Array) -> Array:
    out, flat_out, flat, flat_delta = in_memory_order(y, delta)
    _gates.gate(flat_out, flat, flat_delta)
    return out


def in_memory_order(*arrays: Array) -> list[Array]:
    """An empty array laid out as the first is; then it and the arrays, flat in that order.

    Feature maps so stay channels-last, and need no copy.
    """
    first = arrays[0]
    if all(array.flags.c_contiguous and _is_like(array, first) for array in arrays):
        out = aligned_empty(*first.shape)
        return [out, out.ravel(), *(array.ravel() for array in arrays)]
    order = sorted(range(first.ndim), key=lambda axis: -abs(first.strides[axis]))
    order = sorted(order) if first.flags.c_contiguous else order
    out = aligned_empty(*(first.shape[axis] for axis in order))
    results = [out.transpose([order.index(axis) for axis in range(first.ndim)]), out.ravel()]
    for array in arrays:
        if not _is_like(array, first):
            array = np.broadcast_to(array, first.shape).astype(np.float32)
        results.append(dense(array.transpose(order)).ravel())
    return results


def _is_like(array: Array, first: Array) -> bool:
    return bool(array.shape == first.shape and array.dtype == FLOAT32)
