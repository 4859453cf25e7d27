"""Setting a process up so that its arithmetic is quick, and the same as every other's."""

import contextlib
import ctypes
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tapes.nn.kernels.products import has_avx2_alone
from workers.process_state import SharedContext, environment

# Large temporaries come from the heap and stay there, instead of being paged in at every step.
ALLOCATOR = {
    "MALLOC_TRIM_THRESHOLD_": 1 << 30,
    "MALLOC_TOP_PAD_": 1 << 26,
    "MALLOC_MMAP_THRESHOLD_": 1 << 25,
}
_MALLOPT_CODES = (-1, -2, -3)

# A library reads these as it loads. The last is Apple's Accelerate, which threadpoolctl lacks.
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "BLIS")} | {
    "VECLIB_MAXIMUM_THREADS": "1"
}
ACTOR_VARIABLES = _ONE_THREAD | {
    "MALLOC_ARENA_MAX": "1"  # or each of an actor's threads would keep its largest message
}

_pinned = SharedContext()


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """BLAS splits sums by its thread count, so that count changes bits."""
    # OpenMP and Accelerate keep a count for each calling thread; the others, one for the process.
    with (
        _pinned.use(_process_on_one_thread),
        ThreadpoolController().select(user_api="openmp").limit(limits=1),
        _accelerate_on_one_thread(),
    ):
        yield


@contextlib.contextmanager
def _process_on_one_thread() -> Iterator[None]:
    """A BLAS that is loaded meanwhile starts on one thread, and ends with as many as NumPy's."""
    blas = ThreadpoolController().select(user_api="blas")
    counts = {each.filepath: each.num_threads for each in blas.lib_controllers}
    try:
        with environment(_ONE_THREAD), blas.limit(limits=1):
            yield
    finally:
        for each in ThreadpoolController().select(user_api="blas").lib_controllers:
            if each.filepath not in counts:
                each.set_num_threads(max(counts.values(), default=1))


@contextlib.contextmanager
def _accelerate_on_one_thread() -> Iterator[None]:
    accelerate = _accelerate()
    with contextlib.ExitStack() as stack:
        if hasattr(accelerate, "BLASSetThreading"):  # from macOS 15 on
            stack.callback(accelerate.BLASSetThreading, accelerate.BLASGetThreading())
            accelerate.BLASSetThreading(1)  # BLAS_THREADING_SINGLE_THREADED
        yield


@cache
def _accelerate() -> Any:
    framework = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
    return ctypes.CDLL(framework) if sys.platform == "darwin" else None


def tune_allocator() -> None:
    if libc := _glibc():
        for code, value in zip(_MALLOPT_CODES, ALLOCATOR.values(), strict=True):
            libc.mallopt(code, value)


def return_free_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> Any:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None


def signature() -> str:
    """A hash of some arithmetic whose last bits follow the processor and the libraries."""
    digest = hashlib.sha256(bytes([has_avx2_alone()]))
    for dtype in np.float32, np.float64:
        x = np.random.default_rng(0).standard_normal((67, 531), dtype)
        for result in x @ x.T.copy(), x @ x[0], np.exp(x), np.log(x * x), np.tanh(x), x.sum(1):
            digest.update(result.tobytes())
    return digest.hexdigest()[:16]
