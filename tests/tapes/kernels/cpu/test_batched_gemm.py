"""Our GEMM, dense and sparse, against float64."""

import numpy as np
import pytest

from tapes.kernels.cpu.batched_gemm import batched_gemm
from tests.tapes.kernels.test_kernels import normal


def laid_out(matrix, rng):
    """The same values: dense, transposed, reversed, or cut from a larger array full of NaN."""
    kind = rng.integers(5)
    if kind < 2:
        return matrix.copy("CF"[kind])
    if kind == 2:
        return matrix[::-1, ::-1].copy()[::-1, ::-1]
    larger = np.full(np.add(matrix.shape, 70), np.nan, np.float32, "CF"[kind - 3])
    larger[3:-67, 5:-65] = matrix
    return larger[3:-67, 5:-65]


@pytest.mark.parametrize("seed", range(120))
@pytest.mark.parametrize("has_zeros", [False, True])
def test_gemm_multiplies_any_shape_in_any_layout_to_the_same_bits(seed, has_zeros):
    rng = np.random.default_rng(seed)
    rows, depth, columns = (int(rng.integers(1, rng.choice([20, 120, 700]))) for _ in range(3))
    if has_zeros:  # and large enough for them to be skipped
        rows, columns = rows // 2 + 64, columns // 2 + 128
    left, right = normal(rows, depth), normal(depth, columns)
    if has_zeros:
        left *= left > rng.choice([0, 1, 9])
    addend, floor = normal(rows if seed % 2 else 1, columns), rng.choice([0, -np.inf])
    outcomes = set()
    for _ in range(4):
        framed = np.full((rows + 2, columns + 2), 7, np.float32)
        out = framed[1:-1, 1:-1]
        a, b = laid_out(left, rng), laid_out(right, rng)
        batched_gemm(a[None, None], b[None, None], addend[None, None], floor, out[None, None])
        expected = np.maximum(left.astype(float) @ right + addend, floor)
        np.testing.assert_allclose(out, expected, atol=2e-4)
        assert (framed == 7).sum() == framed.size - out.size
        outcomes.add(out.tobytes())
    assert len(outcomes) == 1


@pytest.mark.parametrize("met", [np.inf, np.nan])
def test_a_zero_is_skipped_whatever_it_meets_and_nothing_else_is(met):
    left, right = np.zeros((1, 1, 64, 9), np.float32), np.ones((1, 1, 9, 128), np.float32)
    left[..., :3, 0], right[..., 1:, :] = (2, np.nan, 1e-45), met
    out = np.empty((1, 1, 64, 128), np.float32)
    batched_gemm(left, right, None, -np.inf, out)
    np.testing.assert_array_equal(out, left[..., :1].repeat(128, -1))
