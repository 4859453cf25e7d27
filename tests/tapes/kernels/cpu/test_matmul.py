"""Our float32 product: right, and the same bits for any tile, layout and number of threads."""

import ctypes
import functools
import hashlib
import math
import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tapes.devices.jit import kernel
from tapes.devices.threads import using_threads
from tapes.kernels import masks, products
from tapes.kernels.cpu import gemm
from tapes.kernels.cpu.matmul.layout import NARROW, WIDE
from tapes.kernels.cpu.matmul.library import Multiplier
from tests.tapes.kernels.test_kernels import normal

multiplier = functools.cache(Multiplier)
each_target = pytest.mark.parametrize("target", [NARROW, WIDE], ids=["narrow", "wide"])
pytestmark = pytest.mark.skipif(
    products.product.cpu is products.product.plain, reason="this processor uses BLAS"
)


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


def shapes():
    rng = np.random.default_rng(0)
    for _ in range(150):
        yield tuple(int(rng.integers(1, rng.choice([4, 20, 120, 800]))) for _ in range(3))
    yield from [(1, 16, 1), (1, 9000, 1), (1, 77, 50), (35, 130, 1)]  # with a vector
    yield from [(2100, 1030, 1), (1, 4200, 1100), (3, 4000, 300), (300, 4000, 17)]  # in threads
    yield from [(601, 270, 70), (770, 30, 130), (20, 300, 1100)]  # with packed bands, and blocks


@pytest.mark.parametrize("shape", list(shapes()), ids=str)
def test_any_shape_gives_the_same_bits_for_any_tile_layout_and_threads(shape):
    (rows, depth, columns), rng = shape, np.random.default_rng(shape)
    left, right = normal(rows, depth) / math.sqrt(depth), normal(depth, columns)
    addend, floor = normal(rng.choice([rows, 1]), columns), rng.choice([0, -np.inf])
    expected, outcomes = np.maximum(left.astype(float) @ right + addend, floor), set()
    for target in NARROW, WIDE:
        for threads in 1, 1, 2, 3:
            framed = np.full((rows + 2, columns + 2), 7, np.float32)
            out, a, b = framed[1:-1, 1:-1], laid_out(left, rng), laid_out(right, rng)
            with using_threads(threads):
                multiplier(target).multiply(a, b, addend, bool(floor == 0), out)
            outcomes.add(out.tobytes())
            framed[1:-1, 1:-1] = 7
            assert (framed == 7).all()
    assert len(outcomes) == 1
    np.testing.assert_allclose(np.frombuffer(*outcomes, np.float32), expected.ravel(), atol=1e-5)


def before_a_forbidden_page(matrix, order):
    size = -(-matrix.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    end = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(end, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = memory[size - matrix.nbytes : size].view(np.float32).reshape(matrix.shape, order=order)
    copy[...] = matrix
    return copy


@each_target
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_nothing_beyond_an_array_is_touched(target, orders):
    shapes = (1, 3, 1), (5, 7, 3), (1, 37, 21), (21, 37, 1), (109, 99, 17), (97, 301, 83)
    for rows, depth, columns in shapes:
        left, right, row = normal(rows, depth), normal(depth, columns), normal(1, columns)
        given = left, right, row, np.empty((rows, columns), np.float32)
        a, b, addend, out = map(before_a_forbidden_page, given, orders + "CC")
        multiplier(target).multiply(a, b, addend, False, out)
        np.testing.assert_allclose(out, left.astype(float) @ right + row, atol=1e-4)


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 3, 4), (5, 4, 2)),
        ((3, 70, 90), (90, 200)),
        ((70, 90), (3, 90, 200)),
        ((2, 1, 3, 33, 64), (7, 1, 64, 50)),
        ((1, 200, 150), (1, 150, 130)),
        ((0, 3, 4), (4, 2)),
        ((3, 0), (0, 2)),
    ],
)
def test_stacks_broadcast(left, right, threads):
    left, right = normal(*left), normal(*right)
    with using_threads(threads):
        result = products.product(left, right)
    np.testing.assert_allclose(result, left.astype(float) @ right, atol=1e-4)
    assert result.dtype == np.float32


@pytest.mark.parametrize("size", [2, 40, 300])
def test_the_fused_relu_has_the_bits_of_rectify(size):
    left, right, row = normal(size + 3, size), normal(size, size + 1), normal(size + 1)
    left[0, 0], left[1, 0], left[2] = np.nan, np.inf, 1e-30
    right[:, 0], row[0] = -1e-30, -0.0  # which underflows to -0.0
    unfused = products.affine(left, right, row)
    assert np.signbit(unfused[2, 0]) and np.isnan(unfused[0]).all()
    fused = products.affine(left, right, row, None, True)
    assert fused.tobytes() == masks.rectify(unfused).tobytes()


@pytest.mark.parametrize("order", "CF")
def test_a_buffer_of_any_layout_gets_the_same_bits(order):
    left, right, total = normal(9, 300), normal(300, 7), normal(9, 7)
    out = np.empty((9, 7), np.float32, order)
    assert products.product(left, right, out) is out
    assert out.tobytes() == products.product(left, right).tobytes()
    out[...] = total
    assert products.add_product(left, right, out) is out
    assert out.tobytes() == products.add_product(left, right, total.copy()).tobytes()
    np.testing.assert_allclose(out, total + left.astype(float) @ right, atol=1e-4)


def test_mistakes_raise_as_in_numpy():
    left, right = normal(3, 4), normal(4, 5)
    with pytest.raises(ValueError, match="mismatch"):
        products.product(left, left)
    with pytest.raises(ValueError, match="broadcast"):
        products.product(left, right, np.empty((2, 5), np.float32))
    with pytest.raises(ValueError, match="broadcast"):
        products.affine(left, right, normal(4))
    with pytest.raises(ValueError, match="read-only"):
        products.product(left, right, np.frombuffer(bytes(60), np.float32).reshape(3, 5))


def test_python_threads_do_not_share_their_scratch_space():
    pairs = [(normal(100 + n, 200), normal(150 + n, 200).T) for n in range(4)] * 20
    expected = [products.product(*pair).tobytes() for pair in pairs]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda pair: products.product(*pair).tobytes(), pairs)) == expected


@kernel
def multiply_in_a_kernel(left, right, out):
    memory, scratch, zeros = gemm.workspace()
    a, b = gemm.matrix_of(left, 0, 0), gemm.transposed(gemm.matrix_of(right, 0, 0))
    shape = out.shape[2], left.shape[3], out.shape[3]
    gemm.gemm(a, b, zeros, gemm.NO_FLOOR, gemm.matrix_of(out, 0, 0), shape, scratch)
    memory[0] = 0


def test_other_kernels_get_the_same_product():
    left, right = normal(1, 1, 50, 600), normal(1, 1, 700, 600)
    out = np.empty((1, 1, 50, 700), np.float32)
    multiply_in_a_kernel(left, right, out)
    assert out.tobytes() == products.product(left, right.mT).tobytes()


@pytest.mark.parametrize(
    ("shape", "fingerprint"),
    [((37, 700, 70), "6893fdd1f572"), ((37, 5000, 2), "259cf0e3a137")],
)
def test_every_processor_gives_these_bits(shape, fingerprint):
    rows, depth, columns = shape
    numbers = (np.arange((rows + columns) * depth) ** 2 % 1009 - 504).astype(np.float32) / 7
    left, right = np.split(numbers.reshape(-1, depth), [rows])
    assert hashlib.sha256(products.product(left, right.T)).hexdigest()[:12] == fingerprint
