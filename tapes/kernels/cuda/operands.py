"""Arrays as the kernels want them: they see a pointer, and neither strides nor dtype."""

from typing import Any

import cupy
import numpy as np

from tapes.devices import Array


def packed(array: Array, dtype: Any = np.float32) -> Array:
    return cupy.ascontiguousarray(array, dtype)


def empty(*shape: int, dtype: Any = np.float32) -> Array:
    return cupy.ndarray(shape, dtype)
