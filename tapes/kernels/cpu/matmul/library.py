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
        sources = [Path(emitter.__file__), *Path(__file__).parent.glob("*.py")]
        self.library = Library(f"matmul{target.lanes}", lambda: _emit(target), sources)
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
        if pool.wanted > 1 and (cut := _cut(out.shape, left.shape[-1], pool.wanted, self._lanes)):
            shares, sizes = cut
            job = left, right, addend, out, floor, self._scratch.for_threads(shares), sizes
            _load_spread()(self._shares, id(job), shares)
        else:
            self._whole((left, right, addend, out, floor, self._scratch.memory))


@functools.cache
def host_multiplier() -> Multiplier:
    return Multiplier(WIDE if "+avx512f" in processor()[1].split(",") else NARROW)


@functools.cache
def _load_spread() -> Any:
    from tapes.kernels.cpu.matmul.spread import spread

    return spread


@functools.lru_cache(1024)
def _cut(shape: tuple[int, ...], depth: int, threads: int, lanes: int) -> tuple[int, Array] | None:
    """The number of shares, and `stacks.multiply_shares`' cut; or None if one thread will do."""
    *stack, rows, columns = shape
    # A thin product takes as long as if it had some more of whatever it is short of.
    work = math.prod(stack) * (rows + ROWS) * (depth + ROWS) * (columns + ROWS)
    if (threads := min(threads, work // _LEAST_SHARE)) < 2:
        return None

    def cut(down: int, across: int) -> tuple[int, int, int]:
        height, width = -(-rows // down), -(-columns // (across * lanes)) * lanes
        return height, width, math.prod(stack) * -(-rows // height) * -(-columns // width)

    def cost(option: tuple[int, int, int]) -> int:
        height, width, count = option  # Each part reads, and may pack, its operands anew.
        return -(-count // threads) * (height + 2 * ROWS) * (width + lanes // 2)

    counts = range(1, threads + 1)
    options = [cut(down, across) for down in counts for across in counts[: threads // down]]
    return threads, np.array([*min(options, key=cost), threads], np.int64)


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
