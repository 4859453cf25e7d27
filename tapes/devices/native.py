"""Compiling and caching LLVM's code without Numba, which takes ten times as long to load."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def processor() -> tuple[str, str]:
    """The name and the features to compile for. Numba's variables override the host's."""
    name = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if name == "generic" else None)
    if features is None:
        with contextlib.suppress(RuntimeError):  # LLVM cannot tell on every system
            features = binding.get_host_cpu_features().flatten()
    return name, features or ""


class Library:
    """Machine code in this process's memory, for as long as the object lives.

    `emit` returns an `llvmlite.ir.Module`. It runs only if no cache has the code for this name,
    processor and text of `sources`.
    """

    def __init__(self, name: str, emit: Callable[[], Any], sources: Iterable[Path]) -> None:
        texts = [path.read_bytes() for path in (Path(__file__), *sorted(sources))]
        key = hashlib.sha256(repr((llvmlite.__version__, processor(), texts)).encode()).hexdigest()
        places = [folder / f"{name}-{key[:16]}.o" for folder in _cache_folders()]
        machine = _target_machine()
        if (code := _read(places)) is None:
            code = _compile(emit(), machine)
            _write(places, code)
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


def _cache_folders() -> list[Path]:
    """Where Numba would look, in the same order."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen)]
    users = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return [Path(__file__).with_name("__pycache__"), Path(users, "numba")]


def _read(places: list[Path]) -> bytes | None:
    for place in places:
        with contextlib.suppress(OSError):
            stored = place.read_bytes()
            # The checksum exposes a file that is damaged, or that another process is writing.
            if hashlib.sha256(code := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return code
    return None


def _write(places: list[Path], code: bytes) -> None:
    for place in places:
        with contextlib.suppress(OSError):
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(hashlib.sha256(code).digest() + code)
            return
