"""Joining and splitting narrow matrices, such as embeddings, in one pass over the wide one.

NumPy would take a pass for each, and so would whatever read a narrow view.
"""

from collections.abc import Sequence

import numpy as np

from tapes.devices import Array
from tapes.kernels import layout
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.routine import FLOAT32

_NARROW = 64  # columns
_gather = LateModule("gather")


@layout.join_columns.register_cpu
def join_columns(*matrices: Array) -> Array:
    height = len(matrices[0])
    if not all(_is_dense(x) and len(x) == height and x.shape[1] <= _NARROW for x in matrices):
        return layout.join_columns.plain(*matrices)
    wide = np.empty((height, sum(each.shape[1] for each in matrices)), FLOAT32)
    _copy(wide, matrices, is_joining=True)
    return wide


@layout.split_columns.register_cpu
def split_columns(matrix: Array, widths: Sequence[int]) -> tuple[Array, ...]:
    if max(widths) > _NARROW or sum(widths) != matrix.shape[1] or not _is_dense(matrix):
        return layout.split_columns.plain(matrix, widths)
    parts = tuple(np.empty((len(matrix), width), FLOAT32) for width in widths)
    _copy(matrix, parts, is_joining=False)
    return parts


def _is_dense(array: Array) -> bool:
    is_matrix = type(array) is np.ndarray and array.ndim == 2
    return is_matrix and array.dtype == FLOAT32 and array.flags.c_contiguous


def _copy(wide: Array, parts: Sequence[Array], *, is_joining: bool) -> None:
    table = np.array([(each.ctypes.data, each.shape[1]) for each in parts], np.int64)
    _gather.copy_columns(wide, table, is_joining)
