"""Hand-written CUDA kernels, which NVRTC compiles at their first launch."""

from __future__ import annotations

from typing import Any

from tapes.devices.arrays import array_module

THREADS = 256
WARP = 32
_ELEMENTS_PER_THREAD = 4  # several loads in flight for each thread keep the memory bus full

_PRELUDE = f"""
#define KERNEL extern "C" __global__ void __launch_bounds__({THREADS})
#define THREADS {THREADS}
#define WARP {WARP}
#define LANE (threadIdx.x % WARP)
#define LOWEST __int_as_float(0xff800000)
typedef long long Int;  // how CuPy passes a Python int; a Python float comes as a double
typedef const float* __restrict__ In;
typedef float* __restrict__ Out;

#define ITEMS {_ELEMENTS_PER_THREAD}
#define EACH(i, count) _Pragma("unroll") for (int item = 0; item < ITEMS; item++) \\
    if (const Int i = ((Int)blockIdx.x * ITEMS + item) * THREADS + threadIdx.x; i < count)

template <typename T> __device__ T warp_sum(T term) {{
    for (int gap = WARP / 2; gap; gap /= 2) term += __shfl_xor_sync(~0u, term, gap);
    return term;
}}
"""
OPTIONS = ("-std=c++17",)


def is_cupy(array: object) -> bool:
    """Whether CUDA kernels can run on this array. They cannot on a CuPy look-alike's."""
    return bool(array_module(array).__name__ == "cupy")


class Kernels:
    """The kernels of one source text. An array is passed as its pointer, and 0 as a null pointer.

    State: the kernels that have been compiled so far, by name.
    """

    def __init__(self, source: str) -> None:
        self.source = _PRELUDE + source
        self._compiled: dict[str, Any] = {}

    def launch(self, name: str, blocks: tuple[int, ...], *arguments: Any) -> None:
        """Run a grid of blocks, each of `THREADS` threads."""
        if (kernel := self._compiled.get(name)) is None:
            import cupy

            kernel = self._compiled[name] = cupy.RawKernel(self.source, name, OPTIONS)
        if all(blocks):
            kernel(blocks, (THREADS,), arguments)

    def for_each(self, name: str, count: int, *arguments: Any) -> None:
        """Run a kernel that takes `count` first, and loops with `EACH(i, count)`."""
        self.launch(name, (-(-count // (THREADS * _ELEMENTS_PER_THREAD)),), count, *arguments)

    def for_rows(self, name: str, count: int, width: int, *arguments: Any) -> None:
        """Run a kernel that takes a matrix's shape first, with one warp for each row."""
        self.launch(name, (-(-count // (THREADS // WARP)),), count, width, *arguments)
