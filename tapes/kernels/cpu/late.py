"""Modules of kernels that import Numba, and so must not be imported before they are needed."""

import importlib
from typing import Any


class LateModule:
    """Stands for a module of `tapes.kernels.cpu`, which is imported at the first use of a name."""

    def __init__(self, name: str) -> None:
        self._name = f"{__package__}.{name}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect a module's globals ask for such names
            raise AttributeError(name)
        vars(self)[name] = found = getattr(importlib.import_module(self._name), name)
        return found
