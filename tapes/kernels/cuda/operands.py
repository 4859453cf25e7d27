"""Arrays for the CUDA kernels, which see a pointer, and neither strides nor dtype."""

import functools
from typing import Any

import numpy as np

from tapes.devices import Array


@functools.cache
def _cupy() -> Any:
    import cupy

    return cupy


def packed(array: Array, dtype: Any = np.float32) -> Array:
    return _cupy().ascontiguousarray(array, dtype)


def empty(*shape: int, dtype: Any = np.float32) -> Array:
    return _cupy().ndarray(shape, dtype)
