"""A kernel that is emitted at its first call, and whose items are shared among threads."""

import ctypes
import functools
import struct
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from tapes.devices import Array
from tapes.devices.emitter import Function, Int, round_up
from tapes.devices.native import Library
from tapes.devices.sources import digest
from tapes.devices.threads import pool
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.cpu.maps.vectors import LINE, WORD, entry

_ENTRY = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.c_int64)
# The fields of NumPy's PyArrayObject, which are part of its binary interface.
_DATA, _, _SHAPE, _STRIDES = (object.__basicsize__ + n * WORD for n in range(4))
_ITEMS, _BYTES = tuple.__basicsize__, bytes.__basicsize__ - 1  # where those objects' contents start

_threads = LateModule("spread")


class Tensor(NamedTuple):
    """An `np.ndarray`, as a kernel sees it. The stride of an axis of length 1 may be anything."""

    data: Int
    shape: tuple[Int, ...]
    strides: tuple[Int, ...]


class Share(NamedTuple):
    """One thread's range of the items, and its scratch space, which starts at a cache line."""

    first: Int
    last: Int
    scratch: Int


class EmittedKernel:
    """Decorates `body(share, *arrays, *numbers, **constants)`, which is written for the emitter.

    Arrays reach it as `Tensor`s, and must have the same ranks at every call. Integers, alone or in
    tuples, reach it as `Int`s. It is compiled anew for each value of the constants. Where the items
    are cut depends on the threads, so it must compute each item's outputs from that item alone.

    State: the compiled code, by constants.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        self._compiled: dict[tuple[Any, ...], tuple[Library, int, Any]] = {}

    def __call__(
        self,
        arrays: tuple[Array, ...],
        numbers: tuple[Any, ...] = (),
        *,
        items: int,
        worth: int,
        scratch: int = 0,
        **constants: Any,
    ) -> None:
        """Run `items` on at most the threads that they are `worth`, each with `scratch` bytes."""
        key = tuple(constants.values())
        if key not in self._compiled:
            self._compiled.setdefault(key, self._compile(arrays, numbers, constants))
        _, address, function = self._compiled[key]
        shares = min(pool.wanted, items, worth) or 1
        memory = np.empty(shares * (scratch + LINE), np.uint8) if scratch else arrays[0]
        job = _packed(items, shares, scratch + LINE, numbers), memory, *arrays
        if shares == 1:
            function(job, 0, 1)
        else:
            _threads.spread(address, id(job), shares)

    def _compile(
        self, arrays: tuple[Array, ...], numbers: tuple[Any, ...], constants: dict[str, Any]
    ) -> tuple[Library, int, Any]:
        def run(job: Int, first: Int, last: Int) -> None:
            packed = entry(job + _ITEMS, 0) + _BYTES
            words = (entry(packed, n) for n in range(3 + len(_flat(numbers))))
            items, shares, pitch = next(words), next(words), next(words)
            memory, *tensors = (
                _tensor(entry(job + _ITEMS, n), rank)
                for n, rank in enumerate([0, *(array.ndim for array in arrays)], 1)
            )
            scratch = round_up(memory.data + first * pitch, LINE)
            share = Share(items * first // shares, items * last // shares, scratch)
            self._body(share, *tensors, *_nested(words, numbers), **constants)

        def emit(*_: Any) -> Any:
            Function.define(module := ir.Module(), "run", run)
            return module

        # The cache must tell bodies apart, and never find one whose source is unknown.
        source = digest(self._body.__code__.co_filename, self._body.__module__) or uuid.uuid4()
        library = Library(self._body.__name__.lstrip("_"), emit, source, constants)
        return library, library.address("run"), _ENTRY(library.address("run"))


def _tensor(array: Int, rank: int) -> Tensor:
    shape, strides = Int.load(array + _SHAPE), Int.load(array + _STRIDES)
    by_axis = (tuple(entry(table, n) for n in range(rank)) for table in (shape, strides))
    return Tensor(Int.load(array + _DATA), *by_axis)


@functools.lru_cache(4096)
def _packed(*numbers: Any) -> bytes:
    flat = _flat(numbers)
    return struct.pack(f"{len(flat)}q", *flat)


def _flat(numbers: Any) -> list[int]:
    return [n for each in numbers for n in _flat(each)] if isinstance(numbers, tuple) else [numbers]


def _nested(words: Iterator[Int], like: Any) -> Any:
    if not isinstance(like, tuple):
        return next(words)
    return getattr(like, "_make", tuple)([_nested(words, each) for each in like])
