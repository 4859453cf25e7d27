"""Arrays in the forms that the Numba kernels are compiled for."""

import ctypes
import math
from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.kernels.routine import FLOAT32

_first_byte: Any = ctypes.c_char.from_buffer


def operand(array: Array, *shape: int, dtype: Any = np.float32) -> Array:
    """An aligned, C-ordered, read-only view: Numba compiles anew for each other kind of array."""
    array = np.ascontiguousarray(array, dtype)
    view = (array if array.flags.aligned else array.copy()).reshape(shape or array.shape)
    view.flags.writeable = False
    return view


def any_c_array(rank: int, dtype: str = "float32") -> str:
    """A type for a kernel's signature. With it, a call needs no `operand`."""
    return f'Array({dtype}, {rank}, "C", readonly=True, aligned=False)'


def aligned_empty(*shape: int) -> Array:
    """float32s that start at a cache line, as a vector that spans two takes twice as long."""
    memory = np.empty(math.prod(shape) + 16, FLOAT32)
    address = ctypes.addressof(_first_byte(memory))  # the quickest way to it
    return np.ndarray(shape, FLOAT32, memory, -address % 64)


def per_column(values: Array, matrix: Array) -> Array:
    """One float32 for each column. Kernels check no bounds, and a user can assign any shape."""
    if values.shape != matrix.shape[1:]:
        values = np.broadcast_to(values, matrix.shape[1:])
    return np.ascontiguousarray(values, FLOAT32)
