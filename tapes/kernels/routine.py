"""`Routine`: a function on arrays that picks its plain, Numba or CUDA version at each call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from tapes.devices.cuda import is_cupy

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

FLOAT32 = np.dtype(np.float32)  # far quicker to compare with than the type is
_CUDA_SIZE_LIMIT = 1 << 31  # elements in the first argument, which CUDA kernels index in 32 bits

may_compile: ContextVar[bool] = ContextVar("may_compile", default=True)


@contextlib.contextmanager
def plain_only() -> Iterator[None]:
    """Avoid Numba, for a single pass that is not worth loading it for. The last bits may differ."""
    token = may_compile.set(False)
    try:
        yield
    finally:
        may_compile.reset(token)


class Routine(Generic[Parameters, Result]):
    """A function whose `plain` version is the reference, and runs on any device and dtype.

    If the first argument has the routine's `dtype`, the `cpu` version takes over for a host array
    of at least `least_size` elements, and the `cuda` version for a CuPy array. The choice never
    depends on values or addresses, so all workers make the same one.

    State, set while `tapes.kernels` is imported: `cpu` and `cuda`, which are `plain` until another
    version is registered; `dtype`; and `least_size`.
    """

    __slots__ = "__dict__", "cpu", "cuda", "dtype", "plain"  # quicker to read, at every call
    least_size = 1 << 14  # below it, a compiled loop saves too little to import Numba for

    def __init__(self, plain: Callable[Parameters, Result]) -> None:
        self.plain = self.cpu = self.cuda = plain
        self.dtype: np.dtype[Any] = FLOAT32
        functools.update_wrapper(self, plain)

    def register_cpu(self, version: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Decorate the Numba version."""
        self.cpu = version
        return version

    def register_cuda(self, version: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Decorate the CUDA version."""
        self.cuda = version
        return version

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        data: Any = args[0]
        if isinstance(data, np.ndarray):
            pays = data.size >= self.least_size and data.dtype == self.dtype and may_compile.get()
            return (self.cpu if pays else self.plain)(*args, **kwargs)
        fits = is_cupy(data) and data.dtype == self.dtype and 0 < data.size < _CUDA_SIZE_LIMIT
        return (self.cuda if fits else self.plain)(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.plain.__name__
