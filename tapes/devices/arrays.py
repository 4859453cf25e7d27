"""An array's module, NumPy or CuPy, and conversions between the two."""

import functools
import importlib
import sys
from typing import Any, TypeAlias

import numpy as np

from tapes.devices.recording import conversion, recorded

Array: TypeAlias = Any
"""A NumPy or CuPy array. The two share no type that a checker could see."""

ArrayModule: TypeAlias = Any


@functools.cache
def _module_of(kind: type) -> ArrayModule:
    definer = next((base for base in kind.__mro__ if base.__name__ == "ndarray"), None)
    # The interface alone is not enough: PyTorch's tensors have it too, even on the CPU.
    if definer is None or not hasattr(kind, "__cuda_array_interface__"):
        return np
    return sys.modules[definer.__module__]


def array_module(*arrays: object) -> ArrayModule:
    """The module of the first array that is on a device, or else NumPy."""
    for array in arrays:
        kind: type = type(array)
        if kind is not np.ndarray and (module := _module_of(kind)) is not np:
            return module
    return np


def on_host(array: object) -> bool:
    return array_module(array) is np


@functools.cache
def _is_tensor_type(kind: type) -> bool:
    return hasattr(kind, "detach") and hasattr(kind, "__array__")


def from_tensor(value: Any) -> Any:
    """A PyTorch tensor as a host array, and anything else as it is. bfloat16 becomes float32."""
    kind: type = type(value)
    if kind is np.ndarray or not _is_tensor_type(kind):
        return value
    return np.asarray((value.float() if "bfloat16" in str(value.dtype) else value).cpu())


def dtype_named(name: str) -> np.dtype[Any]:
    """NumPy knows bfloat16 through `ml_dtypes`, which takes longer to import than all of tapes."""
    if name == "bfloat16":
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


@conversion
def as_array(values: Any) -> Array:
    """`values` as an array on their own device. bfloat16, which NumPy lacks, is widened."""
    array = array_module(values).asarray(from_tensor(values))
    if array.dtype.kind != "V":
        return array
    if array.dtype.name == "void16":
        raise TypeError(
            "The values are raw pairs of bytes, which is how a .npy file holds bfloat16. Convert "
            "them with (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)."
        )
    return array.astype(np.float32) if "float" in array.dtype.name else array


@conversion
def to_host(array: Array) -> np.ndarray[Any, Any]:
    """The array as a NumPy array. From a device, this copies and synchronises."""
    module = array_module(array)
    return np.asarray(from_tensor(array) if module is np else module.asnumpy(array))


@conversion
def to_device(array: Array, module: ArrayModule, dtype: Any = None) -> Array:
    """The array on `module`'s device; no copy if it is there already."""
    if module is not np:
        return module.asarray(from_tensor(array), dtype)
    return np.asarray(from_tensor(array) if on_host(array) else to_host(array), dtype)


@recorded
def read_only(array: Array) -> Array:
    """A view that refuses writes, if the device supports that."""
    if isinstance(array, np.ndarray) and array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array


def aligned_zeros(like: Array, dtype: Any = None) -> Array:
    """Zeros aligned to a cache line, so that a row spans the fewest lines. No page is touched."""
    dtype = np.dtype(like.dtype if dtype is None else dtype)
    if not on_host(like):
        return array_module(like).zeros(like.shape, dtype)
    memory = np.zeros(like.size * dtype.itemsize + 64, np.uint8)
    return np.ndarray(like.shape, dtype, memory, -memory.ctypes.data % 64)
