"""Lets `safetensors.numpy.load_file` read bfloat16, which NumPy knows only through `ml_dtypes`.

That takes longer to import than all of tapes, so it is imported when such a file is opened.
"""

import functools
import importlib
from typing import Any

import safetensors
import safetensors.numpy


@functools.wraps(safetensors.safe_open, updated=())
def _open(*arguments: Any, **options: Any) -> Any:
    file: Any = safetensors.safe_open(*arguments, **options)
    if any(file.get_slice(name).get_dtype() == "BF16" for name in file.keys()):  # noqa: SIM118
        importlib.import_module("ml_dtypes")
    return file


# `load_file` looks this name up at each call, so it may have been imported before us.
vars(safetensors.numpy)["safe_open"] = _open
