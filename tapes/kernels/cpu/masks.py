"""Dropout, and ReLU and its delta, each in one pass."""

import numpy as np

from tapes.devices import Array
from tapes.kernels import masks
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.masks import Key, threshold_and_gain

_loops = LateModule("zeroing")

masks.drop.least_size = masks.rectify.least_size = 1 << 12


@masks.drop.register_cpu
def drop(x: Array, p: float, key: Key) -> Array:
    out = np.empty(x.shape, np.float32)
    _loops.drop(x.ravel(), (int(key[0]), int(key[1])), *threshold_and_gain(p), out.ravel())
    return out


@masks.rectify.register_cpu
def rectify(x: Array) -> Array:
    out, flat_out, flat = in_memory_order(x)
    _loops.gate(flat, flat, False, flat_out)
    return out


@masks.where_positive.register_cpu
def where_positive(delta: Array, y: Array) -> Array:
    out, flat_out, flat, flat_delta = in_memory_order(y, delta)
    _loops.gate(flat, flat_delta, True, flat_out)
    return out


def in_memory_order(*arrays: Array) -> list[Array]:
    """An empty array laid out as the first is; then it and the arrays, flat in that order.

    Feature maps so stay channels-last, and need no copy.
    """
    out = np.empty_like(arrays[0], np.float32, subok=False)
    results = [out, out.ravel("K")]
    for array in arrays:
        if array.strides != out.strides or array.dtype != out.dtype:
            array, source = np.empty_like(out), array
            array[...] = source
        results.append(array.ravel("K"))
    return results
