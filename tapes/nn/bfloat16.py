"""Lets `safetensors.numpy.load_file` read bfloat16, which it asks NumPy for by name."""

import functools
from typing import Any

import safetensors
import safetensors.numpy

from tapes.devices import dtype_named


@functools.wraps(safetensors.safe_open, updated=())
def _open(*arguments: Any, **options: Any) -> Any:
    file: Any = safetensors.safe_open(*arguments, **options)
    if any(file.get_slice(name).get_dtype() == "BF16" for name in file.keys()):  # noqa: SIM118
        dtype_named("bfloat16")  # which registers it with NumPy
    return file


# `load_file` looks this name up at each call, so it may have been imported before us.
vars(safetensors.numpy)["safe_open"] = _open
