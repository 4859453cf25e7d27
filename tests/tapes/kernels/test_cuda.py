"""The CUDA kernels: they compile, and they match the plain versions, emulated and on a GPU."""

import math
import mmap

import numpy as np
import pytest

from tapes.devices import to_host
from tapes.kernels import columns, cuda, exponentials, masks, moments, products, rows, windows
from tests import cuda_emulator
from tests.tapes.checking import compile_with_nvrtc, cupy_or_skip
from tests.tapes.kernels import test_kernels
from tests.tapes.kernels.test_kernels import ROUTINES, normal, results


def cases():
    yield from test_kernels.cases()
    tall, labels = normal(601, 45), np.arange(601) % 45
    yield masks.rectify, (normal(3, 9, 8, 5).transpose(0, 3, 1, 2),)
    yield masks.where_positive, (normal(3, 5, 9, 8), normal(3, 9, 8, 5).transpose(0, 3, 1, 2))
    yield rows.take_rows, (normal(45, 3, 17), labels[:50].reshape(5, 10))
    yield moments.add_to_rows, (normal(20, 3, 17), normal(3, 17))
    yield moments.sum_of_rows, (tall / 30,)
    yield moments.sum_of_rows, (normal(70, 9).T,)
    yield columns.column_sums, (tall, tall[::-1], normal(45))
    yield exponentials.nll, (20 * tall[:43], labels[:43])
    yield exponentials.nll_delta, (tall, labels, normal(601))
    for stack in (), (1,), (3,):
        yield products.product, (normal(*stack, 30, 20).swapaxes(-1, -2), normal(*stack, 30, 7))
    left, right = normal(2, 70, 3, 37).swapaxes(1, 2), normal(2, 130, 3, 37).swapaxes(1, 2)
    yield products.batched_product, (left, right.mT)
    yield products.batched_product, (left.mT, left)


@pytest.mark.needs("cupy")
def test_every_kernel_compiles_and_has_a_case():
    with_cuda = {routine for routine in ROUTINES if routine.cuda is not routine.plain}
    assert with_cuda and with_cuda <= {routine for routine, _ in cases()}
    for name in cuda.__all__:
        assert compile_with_nvrtc(getattr(cuda, name).KERNELS).count(".entry") >= 1


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.needs("cupy")),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def module(request, monkeypatch):
    if request.param == "gpu":
        return cupy_or_skip()
    cuda_emulator.take_over(monkeypatch)
    return np


@pytest.mark.parametrize("poisoned", [False, True])
@pytest.mark.parametrize(
    ("routine", "arguments"), [pytest.param(*case, id=case[0].__name__) for case in cases()]
)
def test_cuda_matches_plain(module, routine, arguments, poisoned):
    first = arguments[0].copy("K")
    if poisoned:
        first.flat[[0, 190]] = np.nan

    def upload(x):
        """With its axes in the same order in memory."""
        order = np.argsort(x.strides)[::-1]
        return module.asarray(x.transpose(order).copy()).transpose(np.argsort(order).tolist())

    given = first, *arguments[1:]
    found = results(routine.cuda, *(upload(x) if isinstance(x, np.ndarray) else x for x in given))
    for got, want in zip(found, results(routine.plain, *given), strict=True):
        np.testing.assert_allclose(to_host(got), want, rtol=2e-5, atol=2e-5, strict=True)


def untouched(*shape, dtype=np.float32):
    """Zeros that take no memory until they are written."""
    size, no_reserve = math.prod(shape) * np.dtype(dtype).itemsize, 0x4000
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve)
    except OSError:
        pytest.skip("needs 32 GiB of address space")
    return np.ndarray(shape, dtype, memory)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.needs("cupy")
def test_windows_reach_past_32_bits(monkeypatch, channels):
    cuda_emulator.take_over(monkeypatch, last_only=True)
    monkeypatch.setattr("tapes.kernels.cuda.windows.empty", untouched)
    count, side = (1 << 16) // channels + 2, 256
    window = windows.Window((2, 2), (side - 2, side - 2), (0, 0), (1, 1), (2, 2))
    delta, argmax = normal(count, 2, 2, channels), np.full((count, 2, 2, channels), 3, np.uint8)
    images = windows.max_pool_delta.cuda(delta, argmax, window, (side, side))
    assert images.size > 1 << 32
    np.testing.assert_array_equal(images[-1, -1, -1], delta[-1, -1, -1])

    patches = normal(count, 2, 2, 2, 2, channels)
    images = windows.fold.cuda(patches, window, (side, side))
    np.testing.assert_array_equal(images[-1, -1, -2:], patches[-1, -1, -1, -1])

    padded = windows.Window((1, 1), (1, 1), (side - 2, side - 2), (1, 1), (side, side))
    np.testing.assert_array_equal(
        windows.unfold.cuda(delta, padded)[-1, -1, -2:, 0, 0], delta[-1, -1]
    )
    np.testing.assert_array_equal(
        windows.max_pool.cuda(delta, padded)[0][-1, -1, -2:], delta[-1, -1]
    )


@pytest.mark.needs("cupy")
def test_a_product_of_views_reaches_past_32_bits(monkeypatch):
    cuda_emulator.take_over(monkeypatch)
    left, right = untouched(1, 1, 40, 1 << 27)[..., :5], normal(1, 1, 5, 3)
    left[...] = normal(40, 5)
    np.testing.assert_allclose(products.batched_product.cuda(left, right), left @ right, atol=1e-5)
