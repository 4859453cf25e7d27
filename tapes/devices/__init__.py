"""Where arrays live. Every op takes its array module, NumPy or CuPy, from its data."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array. The two share no type that a checker could see."""

ArrayModule: TypeAlias = Any

_Check: TypeAlias = tuple[Array, Callable[[], Exception]]
_deferred: ContextVar[list[_Check] | None] = ContextVar("deferred_checks", default=None)


@functools.cache
def _module_of(kind: type) -> ArrayModule:
    definer = next((base for base in kind.__mro__ if base.__name__ == "ndarray"), None)
    # PyTorch's tensors have the interface too, wherever they lie.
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
    return np.asarray(value.float() if "bfloat16" in str(value.dtype) else value)


def as_array(values: Any) -> Array:
    """Given values as an array on their own device. bfloat16, which NumPy lacks, is widened."""
    array = array_module(values).asarray(from_tensor(values))
    if array.dtype.kind != "V":
        return array
    if array.dtype.name == "void16":
        raise TypeError(
            "The values are raw pairs of bytes, which is how a .npy file holds bfloat16. Convert "
            "them with (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32)."
        )
    return array.astype(np.float32) if "float" in array.dtype.name else array


def to_host(array: Array) -> np.ndarray[Any, Any]:
    """The array as NumPy's. Coming from a device, this copies and synchronises."""
    module = array_module(array)
    return np.asarray(from_tensor(array) if module is np else module.asnumpy(array))


def to_device(array: Array, module: ArrayModule) -> Array:
    """The array as one of `module`'s; no copy if it is one already."""
    return to_host(array) if module is np else module.asarray(from_tensor(array))


def read_only(array: Array) -> Array:
    """A view that refuses writes, where the device has such a thing."""
    if isinstance(array, np.ndarray) and array.flags.writeable:
        array = array.view()
        array.flags.writeable = False
    return array


def aligned_zeros(like: Array) -> Array:
    """Zeros that begin a cache line, so that a row spans the fewest. No page is touched."""
    if not on_host(like):
        return array_module(like).zeros(like.shape, like.dtype)
    memory = np.zeros(like.nbytes + 64, np.uint8)
    return np.ndarray(like.shape, like.dtype, memory, -memory.ctypes.data % 64)


def load_device(name: str) -> ArrayModule:
    """The array module for "cpu", for "cuda", or at the dotted path of a CuPy look-alike."""
    if name == "cpu":
        return np
    if name == "cuda":
        return _load_cupy()
    if isinstance(name, str) and "." in name:
        return importlib.import_module(name)
    raise ValueError(f"device must be 'cpu' or 'cuda', not {name!r}.")


def _load_cupy() -> ArrayModule:
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(
            "device='cuda' needs CuPy: pip install 'tapefleet[cuda13]' "
            "(or 'tapefleet[cuda12]' for a CUDA 12 driver)."
        ) from error
    fix = "Check that `nvidia-smi` lists one and that CUDA_VISIBLE_DEVICES does not hide it"
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise RuntimeError(
            f"device='cuda' found no GPU with a working NVIDIA driver ({error}). "
            f"{fix}, or use device='cpu'."
        ) from None
    if not count:
        raise RuntimeError(f"device='cuda' found no GPU. {fix}, or use device='cpu'.")
    return cupy


def fail_if(condition: Array, error: Callable[[], Exception]) -> None:
    """Raise `error()` if the 0-d `condition` holds.

    Reading a device's answer would stall its queue, so inside `deferred_checks` that waits.
    """
    checks = _deferred.get()
    if checks is not None and not on_host(condition):
        checks.append((condition, error))
    elif condition:
        raise error()


def check_range(indices: Array, low: int, high: int, what: str) -> None:
    """Raise an IndexError unless `low <= indices < high`; CuPy would wrap them silently."""
    if not indices.size:
        return
    least, most = indices.min(), indices.max()

    def error() -> Exception:
        culprit = int(least) if int(least) < low else int(most)
        return IndexError(f"{what} {culprit} is out of range: it must be from {low} to {high - 1}.")

    fail_if((least < low) | (most >= high), error)


@contextlib.contextmanager
def deferred_checks() -> Iterator[None]:
    """Settle all device checks with one transfer, when the outermost such block ends."""
    if _deferred.get() is not None:
        yield
        return
    checks: list[_Check] = []
    token = _deferred.set(checks)
    try:
        yield
        if checks:
            fetch([])
    finally:
        _deferred.reset(token)


def fetch(values: Sequence[Any]) -> list[Any]:
    """Small results on the host, in one transfer that settles the deferred checks too.

    Those from a device come as float64; the others are passed through.
    """
    return start_fetch(values)()


def start_fetch(values: Sequence[Any]) -> Callable[[], list[Any]]:
    """Queue a `fetch`. The function returned waits for it, and for no work that is queued later."""
    pending = _deferred.get() or []
    module = array_module(*(condition for condition, _ in pending), *values)
    if module is np:
        return lambda: list(values)
    checks, pending[:] = pending.copy(), []
    wanted = [*(condition for condition, _ in checks), *(x for x in values if not on_host(x))]
    joined = module.concatenate([value.ravel() for value in wanted], dtype=np.float64)
    pinned = np.frombuffer(module.cuda.alloc_pinned_memory(joined.nbytes), np.float64, joined.size)
    joined.get(out=pinned, blocking=False)
    arrival = module.cuda.get_current_stream().record()

    def finish() -> list[Any]:
        arrival.synchronize()
        failed, rest, fetched = pinned[: len(checks)], pinned[len(checks) :].copy(), []
        if failed.any():
            raise checks[failed.argmax()][1]()
        for value in values:
            if not on_host(value):
                value, rest = rest[: value.size].reshape(value.shape), rest[value.size :]
            fetched.append(value)
        return fetched

    return finish


@contextlib.contextmanager
def explaining_errors() -> Iterator[None]:
    """Add the fix to those of CuPy's errors that a job which runs on the CPU can meet."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_cupys = type(error).__module__.startswith("cupy")
        if is_cupys and (isinstance(error, MemoryError) or "alloc" in str(error).lower()):
            raise MemoryError(
                f"The GPU ran out of memory: {str(error).rstrip('.')}. Raise micro_batches, which "
                "keeps the batch and cuts it finer; or put fewer workers on each GPU; or, if the "
                "weights are what is large, use workers=1, whose server keeps them on the host."
            ) from None
        raise
    except TypeError as error:
        if "Unsupported type <class 'numpy.ndarray'>" in str(error):
            error.add_note(
                "A NumPy array met a plain array on the GPU, such as a column of the batch. Wrap "
                "the constant as tapes.Literal(constant), which is uploaded when it is used."
            )
        raise
