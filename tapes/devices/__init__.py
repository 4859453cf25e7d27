"""Where arrays live. Every op takes its array module, NumPy or CuPy, from its data.

`jit` and `simd` support kernels written for Numba, `emitter` and `native` those written for LLVM
alone, and `cuda` those written for a GPU.
"""

from tapes.devices.arrays import (
    Array,
    ArrayModule,
    aligned_zeros,
    array_module,
    as_array,
    dtype_named,
    from_tensor,
    on_host,
    read_only,
    to_device,
    to_host,
)
from tapes.devices.deferred import check_range, deferred_checks, fail_if, fetch, start_fetch
from tapes.devices.loading import explaining_errors, load_device

__all__ = [
    "Array",
    "ArrayModule",
    "aligned_zeros",
    "array_module",
    "as_array",
    "check_range",
    "deferred_checks",
    "dtype_named",
    "explaining_errors",
    "fail_if",
    "fetch",
    "from_tensor",
    "load_device",
    "on_host",
    "read_only",
    "start_fetch",
    "to_device",
    "to_host",
]
