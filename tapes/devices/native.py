"""Compiling and caching LLVM's code without Numba, which takes ten times as long to load."""

import contextlib
import functools
import hashlib
import os
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
from llvmlite import binding

from tapes.devices import code_cache
from tapes.devices.sources import digest

# Emitted code reads the fields of Python's objects, whose places vary with the interpreter.
_LAYOUTS = tuple(kind.__basicsize__ for kind in (object, tuple, bytes))
_PLATFORM = (
    llvmlite.__version__,
    binding.get_process_triple(),
    sys.implementation.cache_tag,
    _LAYOUTS,
)


@functools.cache
def processor() -> tuple[str, str]:
    """The name and the features to compile for. Numba's variables override the host's."""
    chosen = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if chosen == "generic" else None)
    if features is None:
        with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every system
            features = binding.get_host_cpu_features().flatten()
    return chosen or binding.get_host_cpu_name(), features or ""


class Library:
    """The functions of `emit(*arguments)`, an `llvmlite.ir.Module`, for as long as this lives.

    `emit` runs only if the cache lacks the code for its source, its arguments and the processor.
    """

    def __init__(self, name: str, emit: Callable[..., Any], *arguments: Any) -> None:
        machine, source = _target_machine(), digest(emit.__code__.co_filename, emit.__module__)
        key = repr((*_PLATFORM, processor(), source, emit.__qualname__, arguments))
        entry = f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        with code_cache.claim(entry) as code:
            if code is None:
                code = _compile(emit(*arguments), machine)
                if source:
                    code_cache.write(entry, code)
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


def _target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*processor(), opt=2, jit=True)


def _compile(module: Any, machine: Any) -> bytes:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    return bytes(machine.emit_object(binding.parse_assembly(str(module))))
