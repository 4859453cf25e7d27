"""Process settings that keep arithmetic fast and reproducible: BLAS threads and malloc."""

import contextlib
import ctypes
import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from tapes.devices import threads
from tapes.devices.threads import thread_limit
from tapes.kernels import HAS_OWN_PRODUCT
from workers.system.process_state import SharedContext, environment

# Large temporaries come from the heap and stay there, instead of being paged in at every step.
_MALLOPT = {-1: 1 << 30, -2: 1 << 26, -3: 1 << 25}  # M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD

# A library reads these as it loads. The last is Apple's Accelerate, which threadpoolctl lacks.
_ONE_THREAD = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "OPENBLAS", "MKL", "BLIS")} | {
    "VECLIB_MAXIMUM_THREADS": "1"
}
ACTOR_VARIABLES = _ONE_THREAD | {
    "MALLOC_ARENA_MAX": "1",  # or each of an actor's threads would keep its largest message
    "ARROW_DEFAULT_MEMORY_POOL": "system",  # and each that reads a stream would keep its blocks
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for PyTorch's large tensors, as NumPy's have
}

_pinned = SharedContext()
_users_variables: dict[str, str] = {}  # while ours are in their place


def users_thread_limit() -> float:
    """`OMP_NUM_THREADS` as the user set it; infinite if it is unset."""
    return thread_limit(_users_variables or os.environ)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """BLAS splits sums by its thread count, so that count changes bits."""
    with (
        _pytorch_on_one_thread(),
        _pinned.use(_keeping_thread_counts),
        ThreadpoolController().select(user_api="openmp").limit(limits=1),
        _accelerate_on_one_thread(),
    ):
        # Every run sets it, as some libraries keep a count for each thread.
        for library in ThreadpoolController().select(user_api="blas").lib_controllers:
            _set_threads(library, 1)
        yield


@contextlib.contextmanager
def _keeping_thread_counts() -> Iterator[None]:
    """A library that is loaded meanwhile starts on one thread, and ends with as many as others."""
    counts = {each.filepath: each.num_threads for each in ThreadpoolController().lib_controllers}
    _users_variables.update({name: os.environ.get(name, "") for name in _ONE_THREAD})
    try:
        # Runs that overlap may end in any order, so the last one restores the kernels' count.
        with environment(_ONE_THREAD), threads.using_threads(threads.pool.wanted):
            yield
    finally:
        _users_variables.clear()
        for library in ThreadpoolController().lib_controllers:
            _set_threads(library, counts.get(library.filepath, max(counts.values(), default=1)))


def _set_threads(library: Any, count: int) -> None:
    """Newer threadpoolctl silently ignores all Python threads but the one that last set a count."""
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(count)
    release(force=True)


@contextlib.contextmanager
def _pytorch_on_one_thread() -> Iterator[None]:
    """Its own sums follow its thread count too, and threadpoolctl does not see its BLAS."""
    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield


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
        for code, value in _MALLOPT.items():
            libc.mallopt(code, value)


def return_free_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> Any:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return libc if hasattr(libc, "malloc_trim") else None


def signature(dtypes: Iterable[np.dtype[Any]]) -> str:
    """A hash of arithmetic whose last bits follow the processor and the libraries.

    It covers what a model with weights of `dtypes` relies on. With AVX2, float32 needs no BLAS.
    """
    is_float32 = all(dtype == np.float32 for dtype in dtypes if dtype.kind == "f")
    uses_blas = not is_float32 or not HAS_OWN_PRODUCT
    digest = hashlib.sha256()
    for kind in "f" if is_float32 else "fd":
        x = np.random.default_rng(0).standard_normal((67, 531)).astype(kind)
        products = [x @ x.T.copy(), x @ x[0]] if uses_blas else []
        for result in *products, np.exp(x), np.log(x * x), np.tanh(x), x.sum(1):
            digest.update(result.tobytes())
    return digest.hexdigest()[:16]
