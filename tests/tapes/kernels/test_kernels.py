"""Each routine's Numba version against its plain version."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

from tapes.kernels import (
    columns,
    compression,
    exponentials,
    layout,
    masks,
    moments,
    products,
    rows,
    windows,
)
from tapes.kernels.routine import Routine
from tapes.kernels.windows import Window

FAMILIES = columns, compression, exponentials, layout, masks, moments, products, rows, windows
ROUTINES = [
    value for family in FAMILIES for value in vars(family).values() if isinstance(value, Routine)
]
WINDOWS = [
    Window((3, 2), (3, 2), (0, 0), (1, 1), (3, 4)),
    Window((3, 3), (1, 1), (1, 1), (1, 1), (9, 8)),
    Window((2, 2), (2, 2), (0, 0), (1, 1), (5, 4)),
    Window((3, 2), (2, 3), (2, 1), (2, 3), (5, 3)),
    Window((1, 11), (1, 1), (0, 2), (1, 1), (9, 2)),
]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def cases():
    matrix, row, column = normal(37, 75), normal(75), normal(37)
    other = normal(75, 37).T
    hidden = np.where(other > 0, -np.inf, 30 * matrix)
    hidden[3] = -np.inf
    yield exponentials.softmax, (hidden,)
    yield exponentials.softmax, (normal(3, 20, 41), 0.3, True)
    yield exponentials.softmax_delta, (abs(matrix) / 60, other, 0.5)
    yield exponentials.gelu, (4 * matrix,)
    yield masks.drop, (other, 0.3, (2**32 - 5, 77))
    for channels in 1, 5, 16, 37:
        yield masks.drop_channels, (normal(7, 29, channels), 0.3, (2**32 - 5, 77))
    yield masks.where_positive, (matrix, other)
    for center in True, False:
        yield moments.normalize_rows, (matrix + 3, row, row[::-1], 1e-5, center)
        yield moments.normalize_rows_deltas, (matrix, row, column, abs(column), other, center)
    yield columns.column_sums, (matrix, other, row)
    yield columns.column_moments, (matrix,)
    yield columns.normalize_columns, (matrix, row, -row, columns.column_moments.plain(other), 1e-3)
    yield columns.column_deltas, (matrix, row, row[::-1], -row, other)
    yield columns.map_columns, (matrix, row, row[::-1], -row)
    yield columns.mix_columns, (matrix, row, row[::-1], -row, other, 2 * row)
    yield compression.to_bfloat16, (matrix,)
    yield (
        compression.to_bfloat16,
        (np.resize(np.float32([3.4e38, -np.inf, 1e-40, 1 + 2**-8]), 200),),
    )
    yield compression.orthonormal, (other[:, :6],)
    yield compression.scale_columns, (matrix * (row > 0), other)
    yield layout.join_columns, (normal(37, 16), normal(37, 2), normal(37, 0), normal(37, 35))
    yield layout.split_columns, (matrix, [16, 2, 0, 57])
    yield layout.transposed, (normal(3, 70, 21),)
    yield rows.sum_by_id, (matrix, np.arange(37) ** 2 % 11, 12)
    yield rows.take_rows, (matrix, np.arange(60).reshape(3, 20) ** 2 % 37)
    yield moments.sum_of_rows, (matrix,)
    yield exponentials.nll, (20 * matrix, np.arange(37) * 2)
    yield exponentials.nll, (normal(2100, 2), np.arange(2100) % 2)
    yield exponentials.nll_delta, (matrix, np.arange(37) * 2, column)
    left, right = normal(150, 101) / 9, normal(101, 77)
    yield products.product, (left, right)
    yield products.affine, (left, right, normal(77), None, True)
    yield products.batched_product, (normal(3, 4, 61, 45) / 9, normal(3, 4, 45, 40))
    for bins in windows.Bins((4, 3)), windows.Bins((11, 1)):
        yield windows.average_pool, (normal(2, 9, 8, 19), bins, (0, 0))
        yield windows.average_pool_delta, (normal(2, *bins.output, 19), bins, (0, 0), (9, 8))
    for window in WINDOWS:
        images = normal(2, 9, 8, 19).round()  # rounded, to make ties
        delta = normal(2, *window.output, 19)
        argmax = windows.max_pool.plain(images, window)[1]
        yield windows.unfold, (images, window, 7.0)
        yield windows.unfold, (normal(9, 9, 8, 1), window)
        yield windows.fold, (normal(2, *window.output, *window.size, 19), window, (9, 8))
        yield windows.max_pool, (images, window)
        yield windows.max_pool_delta, (delta, argmax, window, (9, 8))
        if window.dilation == (1, 1):
            for margin in (0, 0), window.padding:
                yield windows.average_pool, (images, window, margin)
                yield windows.average_pool_delta, (delta, window, margin, (9, 8))


each_case = pytest.mark.parametrize(
    ("routine", "arguments"), [pytest.param(*case, id=case[0].__name__) for case in cases()]
)


def results(function, *arguments):
    result = function(*arguments)
    return result if isinstance(result, tuple) else (result,)


def moved(argument, offset):
    """A read-only copy that starts `offset` bytes into an allocation."""
    if not isinstance(argument, np.ndarray):
        return argument
    return np.frombuffer(bytes(offset) + argument.tobytes(), argument.dtype, offset=offset).reshape(
        argument.shape
    )


@each_case
@pytest.mark.parametrize("poisoned", [False, True])
def test_cpu_matches_plain(routine, arguments, poisoned):
    first = arguments[0].copy()
    if poisoned:
        first.reshape(-1)[[0, 190]] = np.nan, -np.nan
    expected = results(routine.plain, first, *arguments[1:])
    for got, want in zip(results(routine.cpu, first, *arguments[1:]), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5, strict=True)


@each_case
def test_alignment_changes_no_bit(routine, arguments):
    outcomes = set()
    for offset in 0, 1, 4, 8, 24:
        parts = results(routine.cpu, *(moved(argument, offset) for argument in arguments))
        outcomes.add(b"".join(part.tobytes() for part in parts))
    assert len(outcomes) == 1


def every_result():
    parts = [part for routine, given in cases() for part in results(routine.cpu, *given)]
    return b"".join(part.tobytes() for part in parts)


def test_another_process_gets_the_same_bits():
    here = every_result()  # first, so that the child loads from the cache what was compiled here
    code = (
        "import sys; from tests.tapes.kernels.test_kernels import every_result;"
        "sys.stdout.buffer.write(every_result())"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == here


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("version", ["plain", "cpu"])
def test_fold_is_the_transpose_of_unfold(window, version):
    images, patches = normal(2, 9, 8, 5), normal(2, *window.output, *window.size, 5)
    folded = getattr(windows.fold, version)(patches, window, (9, 8))
    expected = np.vdot(windows.unfold.plain(images, window), patches)
    assert np.vdot(images, folded) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("version", "dtype", "error"),
    [("plain", np.float64, 1e-13), ("plain", np.float32, 1e-6), ("cpu", np.float32, 1e-6)],
)
def test_gelu_matches_the_error_function(version, dtype, error):
    x = np.concatenate([np.linspace(-40, 40, 8001), [-1e15, 1e15]]).astype(dtype)
    expected = [z * math.erfc(-z / math.sqrt(2)) / 2 for z in x.tolist()]
    value, _ = getattr(exponentials.gelu, version)(x)
    np.testing.assert_allclose(value, expected, rtol=error, atol=error)


@pytest.mark.parametrize("bound", [1, 50, 10**6, 2**62])
def test_distinct_ids_are_numpys(bound):
    ids = np.random.default_rng(bound).integers(bound, size=3000)
    expected = np.unique(ids, return_inverse=True)
    for got, want in zip(rows.distinct(ids, bound), expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_sum_of_rows_ignores_a_buffer_of_another_dtype():
    total = moments.sum_of_rows(np.ones((128, 256), np.float32), np.empty(256))
    np.testing.assert_array_equal(total, np.full(256, 128))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_both_versions_merge_rows_to_the_same_bits(dtype):
    left, right = np.array([[1], [-0.0], [2]], dtype), np.array([[-0.0], [4]], dtype)
    for merge in rows.merge_rows, rows.merge_rows.plain:
        ids, merged = merge(np.array([0, 3, 7]), left, np.array([1, 7]), right)
        assert ids.tolist() == [0, 1, 3, 7]
        assert merged.tobytes() == np.array([1, -0.0, -0.0, 6], dtype).tobytes()
        with pytest.raises(ValueError, match="cannot be merged"):
            merge(np.array([0]), np.ones((1, 3), dtype), np.array([1, 7]), right)
