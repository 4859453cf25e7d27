"""The compiled product, and the call to it from Python."""

import ctypes
import functools
import math
import threading
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir

from tapes.devices import Array, emitter
from tapes.devices.emitter import Function
from tapes.devices.native import Library, processor
from tapes.devices.threads import pool
from tapes.kernels.cpu.matmul import blocks, packing, stacks, tiles, vectors
from tapes.kernels.cpu.matmul.blocks import SCRATCH_BYTES
from tapes.kernels.cpu.matmul.layout import HEIGHTS, LINE, NARROW, ROWS, WIDE, Target

_LEAST_SHARE = 1 << 20  # multiplications that are worth a thread: some ten microseconds
_NO_ADDEND = np.zeros(WIDE.columns, np.float32)[:1]  # each tile reads a whole row from here
_WHOLE = ctypes.CFUNCTYPE(None, *[ctypes.py_object] * 4, ctypes.c_float, ctypes.c_void_p)


class _Scratch(threading.local):
    """Space for packing. A Python thread keeps its own, which so stays in the cache."""

    def __init__(self) -> None:
        self.reserve(1)

    def reserve(self, threads: int) -> None:
        self.threads, self._memory = threads, np.empty(threads * SCRATCH_BYTES + LINE, np.uint8)
        self.address = -(-self._memory.ctypes.data // LINE) * LINE


class Multiplier:
    """The product with the tiles of one `Target`, which any processor can run."""

    def __init__(self, target: Target) -> None:
        sources = [Path(emitter.__file__), *Path(__file__).parent.glob("*.py")]
        self.library = Library(f"matmul{target.lanes}", lambda: _emit(target), sources)
        self._whole = _WHOLE(self.library.address("multiply_whole"))
        self._parts = self.library.address("multiply_parts")
        self._target, self._scratch = target, _Scratch()

    def multiply(
        self, left: Array, right: Array, addend: Array | None, floor: float, out: Array
    ) -> None:
        """`out = max(left @ right + addend, floor)`, of float32 arrays that are not empty.

        Nothing is checked. `out` and `addend` have dense rows of the same length, and may be one
        array. Any other axis broadcasts to `out`'s.
        """
        addend, scratch = _NO_ADDEND if addend is None else addend, self._scratch
        threads = pool.wanted
        if threads == 1 or (shares := out.size * left.shape[-1] // _LEAST_SHARE) < 2:
            self._whole(left, right, addend, out, floor, scratch.address)
            return
        if (threads := min(threads, shares)) > scratch.threads:
            scratch.reserve(threads)
        _load_spread()(
            self._parts,
            *map(id, (left, right, addend, out)),
            floor,
            scratch.address,
            SCRATCH_BYTES,
            *_cut(out.shape, threads, self._target.lanes),
            threads,
        )


@functools.cache
def host_multiplier() -> Multiplier:
    return Multiplier(WIDE if "+avx512f" in processor()[1].split(",") else NARROW)


@functools.cache
def _load_spread() -> Any:
    from tapes.kernels.cpu.matmul.spread import spread

    return spread


@functools.lru_cache(1024)
def _cut(shape: tuple[int, ...], threads: int, lanes: int) -> tuple[int, int, int]:
    """The rows and the columns of a part, and the number of parts, that finish soonest."""
    *stack, rows, columns = shape

    def cut(down: int, across: int) -> tuple[int, int, int]:
        height, width = -(-rows // down), -(-columns // (across * lanes)) * lanes
        return height, width, math.prod(stack) * -(-rows // height) * -(-columns // width)

    def cost(option: tuple[int, int, int]) -> int:
        height, width, count = option  # Each part reads, and may pack, its operands anew.
        return -(-count // threads) * (height + 2 * ROWS) * (width + lanes // 2)

    counts = range(1, threads + 1)
    return min(
        (cut(down, across) for down in counts for across in counts[: threads // down]), key=cost
    )


def _emit(target: Target) -> Any:
    module = ir.Module()

    def define(body: Any, suffix: str = "", **constants: Any) -> Function:
        return Function.define(module, body.__name__ + suffix, body, **constants)

    strips = [
        define(tiles.multiply_strip, f"_{m}x{n}", lanes=target.lanes, height=m, vectors=n)
        for m in HEIGHTS
        for n in range(1, target.vectors + 1)
    ]
    gemm = define(
        blocks.gemm,
        target=target,
        pack_panels=define(packing.pack_panels, target=target),
        multiply_block=define(blocks.multiply_block, target=target, strips=strips),
    )
    parts = define(stacks.multiply_parts, gemm=gemm, gemv=define(vectors.gemv))
    define(stacks.multiply_whole, multiply_parts=parts)
    return module
