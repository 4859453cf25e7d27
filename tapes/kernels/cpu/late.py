"""Kernels whose modules are slow to import: which arrays need them, and loading them only then."""

import importlib
from typing import Any

import numpy as np

from tapes.kernels.routine import FLOAT32, may_compile


class LateModule:
    """Stands for a module of `tapes.kernels.cpu`, which is imported at the first use of a name."""

    def __init__(self, name: str) -> None:
        self._name = f"{__package__}.{name}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect a module's globals ask for such names
            raise AttributeError(name)
        vars(self)[name] = found = getattr(importlib.import_module(self._name), name)
        return found


def suits_kernels(least_size: int, *arrays: Any) -> bool:
    """Whether Numba kernels take these arrays, of which the first has the size that counts."""
    for array in arrays:
        if array is not None and not (isinstance(array, np.ndarray) and array.dtype == FLOAT32):
            return False
    return arrays[0].size >= least_size and may_compile.get()
