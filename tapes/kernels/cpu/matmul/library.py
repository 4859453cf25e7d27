"""The compiled product, and the call to it from Python."""

import ctypes
import functools
import threading
from typing import Any

import numpy as np
from llvmlite import ir

from tapes.devices import Array
from tapes.devices.emitter import Function
from tapes.devices.native import Library, processor
from tapes.devices.threads import pool
from tapes.kernels.cpu.matmul import blocks, packing, stacks, tiles, vectors
from tapes.kernels.cpu.matmul.blocks import SCRATCH_BYTES
from tapes.kernels.cpu.matmul.cutting import plan
from tapes.kernels.cpu.matmul.layout import HEIGHTS, LINE, NARROW, WIDE, Target

_NO_ADDEND = np.zeros(WIDE.columns, np.float32)[:1]  # each tile reads a whole row from here
_FLOORS = np.array(-np.inf, np.float32), np.array(0, np.float32)


class _Scratch(threading.local):
    """Space for packing. A Python thread keeps its own, which so stays in the cache."""

    def __init__(self) -> None:
        self.memory = np.empty(SCRATCH_BYTES + LINE, np.uint8)

    def for_threads(self, count: int) -> Array:
        if len(self.memory) < count * SCRATCH_BYTES:
            self.memory = np.empty(count * SCRATCH_BYTES + LINE, np.uint8)
        return self.memory


class Multiplier:
    """The product with the tiles of one `Target`, which any processor can run."""

    def __init__(self, target: Target) -> None:
        self.library = Library("matmul", _emit, target)
        self._whole = ctypes.CFUNCTYPE(None, ctypes.py_object)(
            self.library.address("multiply_whole")
        )
        self._shares = self.library.address("multiply_shares")
        self._lanes, self._scratch = target.lanes, _Scratch()

    def multiply(
        self, left: Array, right: Array, addend: Array | None, rectified: bool, out: Array
    ) -> None:
        """`out = left @ right + addend`, or its ReLU, of float32 arrays that are not empty.

        Nothing is checked. `out` and `addend` have dense rows of the same length, and may be one
        array. Any other axis broadcasts to `out`'s.
        """
        addend, floor = _NO_ADDEND if addend is None else addend, _FLOORS[rectified]
        if pool.wanted > 1 and (best := plan(out.shape, left.shape[-1], pool.wanted, self._lanes)):
            threads, cut = best
            job = left, right, addend, out, floor, self._scratch.for_threads(threads), cut
            _load_spread()(self._shares, id(job), threads)
        else:
            self._whole((left, right, addend, out, floor, self._scratch.memory))


@functools.cache
def host_multiplier() -> Multiplier:
    return Multiplier(WIDE if "+avx512f" in processor()[1].split(",") else NARROW)


@functools.cache
def _load_spread() -> Any:
    from tapes.kernels.cpu.spread import spread

    return spread


def _emit(target: Target) -> Any:
    module = ir.Module()

    def define(body: Any, suffix: str = "", **constants: Any) -> Function:
        return Function.define(module, body.__name__ + suffix, body, **constants)

    by_size = [
        define(tiles.multiply_strips, f"_{m}x{n}", lanes=target.lanes, height=m, vectors=n)
        for m in HEIGHTS
        for n in range(1, target.vectors + 1)
    ]
    gemm = define(
        blocks.gemm,
        target=target,
        pack_panels=define(packing.pack_panels, target=target),
        multiply_block=define(blocks.multiply_block, target=target, tiles=by_size),
    )
    parts = define(stacks.multiply_parts, gemm=gemm, gemv=define(vectors.gemv))
    define(stacks.multiply_whole, multiply_parts=parts)
    define(stacks.multiply_shares, multiply_parts=parts)
    return module
