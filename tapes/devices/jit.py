"""Numba kernels that cost nothing until their first call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, overload

from tapes.devices.sources import digest

# No kernel is called through a C pointer, and the wrapper for that takes time to compile.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_INLINED_OPTIONS = "forceinline", "no_cpython_wrapper"


class Kernel:
    """A function that Numba compiles when it is first called, from Python or another kernel.

    State: `compiled`, from the first call on. A kernel is pickled by name, without it.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._options = _OPTIONS | options

    @functools.cached_property
    def compiled(self) -> Any:
        from tapes.devices.dispatchers import dispatcher_for

        source = digest(self.function.__code__.co_filename, self.function.__module__)
        return dispatcher_for(self.function, source, **self._options)

    @property
    def _numba_type_(self) -> Any:
        """What Numba asks a global for, so that one kernel can call another."""
        return self.compiled._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    def __reduce__(self) -> str:
        return self.function.__name__


@overload
def kernel(function: Callable[..., Any], /) -> Kernel: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Mark a function as a cached Numba kernel; `@kernel(fastmath=True)` passes options on.

    With a `signature`, it is compiled for that alone, and arguments are converted to it.
    """
    if function is None:
        return functools.partial(Kernel, options=options)
    return Kernel(function, options)


def inlined(function: Callable[..., Any]) -> Kernel:
    """A function that only other kernels call. It may take and return a `simd.Vector`."""
    return Kernel(function, dict.fromkeys(_INLINED_OPTIONS, True))
