"""Pairs a routine written with whole-array operations with compiled versions of it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np

from tapes.devices import Array
from tapes.devices.cuda import is_cupy

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

FLOAT32 = np.dtype(np.float32)  # far quicker to compare with than the type is
_MOST_FUSED = 1 << 31  # elements in the first argument, which CUDA kernels index in 32 bits

may_compile: ContextVar[bool] = ContextVar("may_compile", default=True)


@contextlib.contextmanager
def plain_only() -> Iterator[None]:
    """For a single pass whose last bits do not matter, which would not repay loading Numba."""
    token = may_compile.set(False)
    try:
        yield
    finally:
        may_compile.reset(token)


class Routine(Generic[Parameters, Result]):
    """A routine whose `plain` version is the reference, and runs on any device and dtype.

    The `compiled` version takes over when the first argument is a large float32 host array. The
    choice never depends on values or addresses, so all workers make the same one. For a float32
    CuPy array, the function of the same name in `kernels.cuda` takes over, if there is one.
    """

    least_size = 1 << 14  # below it, a compiled loop saves too little to import Numba for

    def __init__(self, plain: Callable[Parameters, Result]) -> None:
        self.plain = self.compiled = plain
        functools.update_wrapper(self, plain)

    def register(self, compiled: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Decorate the compiled version."""
        self.compiled = compiled
        return compiled

    @functools.cached_property
    def fused(self) -> Callable[Parameters, Result]:
        from tapes.kernels.cuda import ROUTINES

        found: Callable[Parameters, Result] = ROUTINES.get(self.plain.__name__, self.plain)
        return found

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        data: Any = args[0]
        if isinstance(data, np.ndarray):
            pays = data.size >= self.least_size and data.dtype == FLOAT32 and may_compile.get()
            return (self.compiled if pays else self.plain)(*args, **kwargs)
        fits = is_cupy(data) and data.dtype == FLOAT32 and 0 < data.size < _MOST_FUSED
        return (self.fused if fits else self.plain)(*args, **kwargs)


def operand(array: Array, *shape: int, dtype: Any = np.float32) -> Array:
    """An aligned, C-ordered, read-only view: Numba compiles anew for each other kind of array."""
    array = np.ascontiguousarray(array, dtype)
    view = (array if array.flags.aligned else array.copy()).reshape(shape or array.shape)
    view.flags.writeable = False
    return view


def any_c_array(rank: int, dtype: str = "float32") -> str:
    """A type for a kernel's signature. With it, a call needs no `operand`."""
    return f'Array({dtype}, {rank}, "C", readonly=True, aligned=False)'
