"""Numba kernels that cost nothing until their first call."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, overload

_INLINED_OPTIONS = "forceinline", "no_cpython_wrapper", "no_cfunc_wrapper"


class Kernel:
    """A function that Numba compiles when it is first called, from Python or another kernel.

    State: `compiled`, from the first call on. A kernel is pickled by name, without it.
    """

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._options = {"nogil": True, "error_model": "numpy", **options}

    @functools.cached_property
    def compiled(self) -> Any:
        import numba

        options = dict(self._options)
        compile_with = functools.partial(numba.njit, options.pop("signature", None), **options)
        # Numba's cache notices changes only to the function's own file. Its key has the function's
        # name, so a hash of the callees' files goes there. A file that supplies only a constant
        # is not seen, so pass such a constant as an argument.
        others = _source_files(self.function) - {self.function.__code__.co_filename}
        if texts := sorted(Path(file).read_bytes() for file in others if Path(file).is_file()):
            self.function.__qualname__ += "_" + hashlib.sha256(b"".join(texts)).hexdigest()[:12]
        try:
            return compile_with(cache=True)(self.function)
        except RuntimeError:  # Numba found nowhere to write its cache.
            return compile_with(cache=False)(self.function)

    @property
    def _numba_type_(self) -> Any:
        """What Numba asks a global for, so that one kernel can call another."""
        return self.compiled._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    def __reduce__(self) -> str:
        return self.function.__name__


def _source_files(function: Any) -> set[str]:
    """The files of a kernel, and of the kernels and instructions that it calls."""
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    callees = (vars(each).get("__wrapped__") for each in named if hasattr(each, "__dict__"))
    files = (_source_files(each) for each in callees if isinstance(each, FunctionType))
    return {function.__code__.co_filename}.union(*files)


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
