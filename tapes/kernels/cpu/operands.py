"""Arrays in the forms that the Numba kernels are compiled for."""

from typing import Any

import numpy as np

from tapes.devices import Array


def operand(array: Array, *shape: int, dtype: Any = np.float32) -> Array:
    """An aligned, C-ordered, read-only view: Numba compiles anew for each other kind of array."""
    array = np.ascontiguousarray(array, dtype)
    view = (array if array.flags.aligned else array.copy()).reshape(shape or array.shape)
    view.flags.writeable = False
    return view


def any_c_array(rank: int, dtype: str = "float32") -> str:
    """A type for a kernel's signature. With it, a call needs no `operand`."""
    return f'Array({dtype}, {rank}, "C", readonly=True, aligned=False)'
