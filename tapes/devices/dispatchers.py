"""Numba's dispatchers, on our cache. This module imports Numba, so import it late.

Numba's own cache notices no change outside a function's file, belongs to one copy of a package,
and lets every process that misses it compile.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize, sigutils
from numba.core.compiler_lock import global_compiler_lock

from tapes.devices import code_cache

_SETTINGS = "BOUNDSCHECK", "DEBUGINFO", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE"  # change the code
_TOOLS = (
    *(sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__),
    *(os.environ.get(f"NUMBA_{name}") for name in _SETTINGS),
)


def dispatcher_for(
    function: Callable[..., Any], source: str | None, signature: Any = None, **options: Any
) -> Any:
    """Like `numba.njit`. Without the digest of its `source`, a function cannot be cached."""
    dispatcher = numba.njit(**options)(function)
    if numba.config.DISABLE_JIT:
        return dispatcher
    if source:
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        place = function.__module__, function.__qualname__, function.__code__.co_firstlineno
        key = _hash(_TOOLS, source, place, options, serialize.dumps(closure))
        function.__qualname__ += f"_{key[:8]}"  # keeps apart the symbols of one function's closures
        cache = _Cache(function.__name__, key, dispatcher.compile)
        dispatcher._cache, dispatcher.compile = cache, cache.compile
    if signature:
        dispatcher.compile(signature)
        dispatcher.disable_compile()
    return dispatcher


class _Cache(caching.NullCache):  # type: ignore[misc]
    """One function's entries. A dispatcher's `compile` loads one, or else compiles and saves it.

    State: the claims that each call of `compile` holds. They end even if Numba raises.
    """

    def __init__(self, name: str, key: str, compile: Callable[[Any], Any]) -> None:
        self._name, self._key, self._compile = name, key, compile
        self._claims: list[ExitStack] = []

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock, ExitStack() as claims:
            self._claims.append(claims)
            claims.callback(self._claims.pop)
            return self._compile(signature)

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        entry = self._entry(signature, context.codegen())
        code = self._claims[-1].enter_context(code_cache.claim(entry))
        return code and compiler.CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Any, result: Any) -> None:
        # Loading imports the function's module, and addresses hold in this process alone.
        is_importable = result.environment.globals.get("__name__") in sys.modules
        if is_importable and not result.library.has_dynamic_globals:
            entry = self._entry(signature, result.codegen)
            code_cache.write(entry, serialize.dumps(result._reduce()))

    def _entry(self, signature: Any, codegen: Any) -> str:
        arguments, returned = sigutils.normalize_signature(signature)
        kinds = [str(kind) for kind in (*arguments, returned)]
        return f"{self._name}-{_hash(self._key, kinds, codegen.magic_tuple())}"


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
