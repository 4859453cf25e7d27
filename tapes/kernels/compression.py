"""The arithmetic of the compressors: 16-bit floats, and the factors of a low-rank matrix."""

import numpy as np

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine

LARGEST_BFLOAT16 = (2 - 2**-7) * 2.0**127
NAN_BFLOAT16 = 0x7FC0


def saturate(values: Array, largest: float) -> Array:
    """In float32 or wider, with each finite value brought within `largest` of zero."""
    module = array_module(values)
    values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
    return module.where(module.isinf(values), values, values.clip(-largest, largest))


@Routine
def to_bfloat16(values: Array) -> Array:
    """The upper half of each saturated float32, rounded with ties to even, as a uint16."""
    module = array_module(values)
    bits = saturate(values, LARGEST_BFLOAT16).astype(np.float32, copy=False).view(np.uint32)
    upper = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return module.where(module.isnan(values), NAN_BFLOAT16, upper).astype(np.uint16)


def from_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


@Routine
def orthonormal(matrix: Array) -> Array:
    """The Q of a tall matrix's QR decomposition."""
    module = array_module(matrix)
    found = module.linalg.qr(matrix.astype(np.float64))[0]
    return module.ascontiguousarray(found, dtype=matrix.dtype)


@Routine
def scale_columns(matrix: Array, spare: Array) -> Array:
    """Each column over its largest magnitude; or `spare`'s column, for one of zeros or with NaN."""
    peaks = abs(matrix).max(axis=0)
    with np.errstate(invalid="ignore"):
        return array_module(matrix).where(peaks > 0, matrix / peaks, spare)
