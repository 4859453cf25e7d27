"""The compressors' arithmetic in single calls, as on thin factors NumPy's time is all overhead."""

import math

import numpy as np

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.kernels import compression as plain
from tapes.kernels.compression import LARGEST_BFLOAT16, NAN_BFLOAT16
from tapes.kernels.cpu.operands import any_c_array

plain.to_bfloat16.least_size = plain.orthonormal.least_size = plain.scale_columns.least_size = 1

_MATRIX = 'Array(float32, 2, "A", readonly=True, aligned=False)'
_INFINITY = 0x7F800000
_LARGEST = int(np.float32(LARGEST_BFLOAT16).view(np.uint32))


@plain.to_bfloat16.register_cpu
def to_bfloat16(values: Array) -> Array:
    return _round(values.ravel().view(np.uint32)).reshape(values.shape)


@kernel(signature=f"uint16[::1]({any_c_array(1, 'uint32')})")
def _round(bits: Array) -> Array:
    upper = np.empty(len(bits), np.uint16)
    for i in range(len(bits)):
        sign, size = bits[i] & 0x80000000, bits[i] & 0x7FFFFFFF
        kept = sign | (size if size == _INFINITY else min(size, _LARGEST))
        upper[i] = NAN_BFLOAT16 if size > _INFINITY else (kept + 0x7FFF + (kept >> 16 & 1)) >> 16
    return upper


@plain.orthonormal.register_cpu  # type: ignore[arg-type]
@kernel(signature=f"float32[:, ::1]({_MATRIX})")
def orthonormal(matrix: Array) -> Array:
    """By Householder's reflections, in float64. LAPACK's last bits follow the processor."""
    height, rank = matrix.shape
    normals, basis = np.empty((rank, height)), np.empty(height)
    found = np.empty((height, rank), np.float32)
    for k in range(rank):
        normal = normals[k]
        for i in range(height):
            normal[i], basis[i] = matrix[i, k], i == k
        for j in range(k):
            _reflect(normal, normals[j], j)
        normal[k] += math.copysign(math.sqrt(_dot(normal, normal, k)), normal[k])
        length = math.sqrt(_dot(normal, normal, k))
        for i in range(k, height if length else k):
            normal[i] /= length
        for j in range(k, -1, -1):
            _reflect(basis, normals[j], j)
        for i in range(height):
            found[i, k] = basis[i]
    return found


@inlined
def _dot(left: Array, right: Array, start: int) -> float:
    total = 0.0
    for i in range(np.uint64(start), np.uint64(len(left))):
        total += left[i] * right[i]
    return total


@inlined
def _reflect(vector: Array, normal: Array, start: int) -> None:
    twice = 2 * _dot(vector, normal, start)
    for i in range(np.uint64(start), np.uint64(len(vector))):
        vector[i] -= twice * normal[i]


@plain.scale_columns.register_cpu  # type: ignore[arg-type]
@kernel(signature=f"float32[:, ::1]({_MATRIX}, {_MATRIX})")
def scale_columns(matrix: Array, spare: Array) -> Array:
    height, width = matrix.shape
    scaled = np.empty((height, width), np.float32)
    for k in range(width):
        peak, has_nan = np.float32(0), False
        for i in range(height):
            peak, has_nan = max(peak, abs(matrix[i, k])), has_nan | math.isnan(matrix[i, k])
        for i in range(height):
            scaled[i, k] = spare[i, k] if has_nan or not peak else matrix[i, k] / peak
    return scaled
