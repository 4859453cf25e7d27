"""Ops that are made of others give NumPy's values, shapes and structure, for odd arguments too."""

import numpy as np
import pytest

import tapes
from tapes.devices import to_device, to_host
from tests import strict_array
from tests.tapes.ops.pairing import flat

X = np.random.default_rng(0).standard_normal((3, 4, 5))
ROW, GRID = X[0, 0], np.array([-1.0, 0.0, 0.5, 0.5, 2.0])
HOLES = np.where(X > 0.8, np.nan, 0)
HOLES[1, :, 2] = np.nan
MODES = "full", "same", "valid"
SIZES = [(m, n) for m in range(1, 6) for n in range(1, 6)]

CALLS = {
    "convolve": lambda x: [np.convolve(x[0, 0, :m], ROW[:n], k) for m, n in SIZES for k in MODES],
    "correlate": lambda x: [np.correlate(ROW[:m], x[1, 0, :n], k) for m, n in SIZES for k in MODES],
    "correlate complex": lambda x: [np.correlate(x[0, 0, :n] * 1j, ROW[:3] + 1j) for n in (2, 5)],
    "interp": lambda x: [np.interp(x, GRID, ROW, -7, 7), np.interp(GRID, GRID, x[0, 0])],
    "interp far out": lambda x: np.interp(x[0, 0, :3] + [np.inf, -np.inf, np.nan], GRID, ROW),
    "interp of a point": lambda x: [np.interp(x, [0.0], [2.0], 1), np.interp(0.2, GRID, x[0, 0])],
    "gradient": lambda x: np.gradient(x, 2, [0, 1, 3, 4], 0.5, edge_order=2),
    "gradient of two": lambda x: np.gradient(x[:2], axis=(0, -1)),
    "trapezoid": lambda x: [np.trapezoid(x, x * x, axis=1), np.trapezoid(X, x[0, :, 0], axis=-2)],
    "trapezoid of lists": lambda x: np.trapezoid(x, [0, 1, 3, 4, 9]),
    "diff": lambda x: [np.diff(x, 0, prepend=1), np.diff(X, append=x[0, 0, 0]), np.diff(x, 9)],
    "linspace": lambda x: [np.linspace(x[0], 2, n, axis=1) for n in (0, 1, 4)],
    "linspace of integers": lambda x: np.linspace(0, 9 * x[0, 0, 0], 4, dtype=int),
    "linspace of whole steps": lambda x: np.linspace(0 * x[0, 0, 0], 49, 50, dtype=int),
    "logspace": lambda x: np.logspace(0, x[0, 0], 3, False, abs(x[1, 1]), axis=-1),
    "polyval": lambda x: [np.polyval([1, 2, 3], x), np.polyval(x[0, 0], 2), np.polyval(x[0], ROW)],
    "median": lambda x: [np.median(x + HOLES, axis) for axis in (None, 1, (0, 2), ())],
    "quantile": lambda x: [np.quantile(x + HOLES, [[0.1], [1]], (0, 2)), np.percentile(x, 0, 1)],
    "quantile kept": lambda x: [np.quantile(x, q, keepdims=True) for q in (0.3, [0.3])],
    "nan": lambda x: [
        f(x + HOLES, axis)
        for f in (np.nansum, np.nanmean, np.nanmax, np.nanmin, np.nanstd, np.nanprod)
        for axis in (None, 1)
    ],
    "nanvar": lambda x: np.nanvar(x + HOLES, 0, ddof=2, keepdims=True),
    "cov": lambda x: [np.cov(x[0, 0]), np.cov(x[0], ROW, ddof=2), np.corrcoef(ROW, x[1, 1])],
    "cov of one row": lambda x: [np.cov(x[0, :1], rowvar=False, bias=True), np.corrcoef(x[0, 0])],
    "cumprod": lambda x: [np.cumprod(x, 1), np.cumprod(x[0, 0, 0]), np.cumprod(x[:0], 0)],
    "cumprod of a scalar": lambda x: np.cumprod(x[0, 0, 0], 0),
    "kron": lambda x: [np.kron(2, x), np.kron(np.eye(2), x), np.kron(x[0, 0], [[1, 2]])],
    "cross": lambda x: [np.cross(x, X[::-1], axis=0), np.cross([1, 0, 2], x[0, :, :3])],
    "multi_dot": lambda x: np.linalg.multi_dot([ROW, x[0].T, X[1], x[2].T, X[0], x[0, 0]]),
    "select": lambda x: np.select([X > 1, X[0] < 0], [1, x], x[0, 0]),
    "fmax": lambda x: [np.fmax(x + HOLES, 0), np.fmin(np.nan, x), np.copysign(2, x)],
    "block": lambda x: [np.block([x, X]), np.block([[[x[0]]], [[X[0]]]]), np.block([1, x[0, 0]])],
    "meshgrid": lambda x: flat(np.meshgrid(x[0], [1, 2], indexing="ij"), np.meshgrid(x[0, 0])),
    "meshgrid sparse": lambda x: np.meshgrid(x[0, 0], ROW[:2], sparse=True),
    "delete": lambda x: [np.delete(x, -1, 2), np.delete(x, ROW > 0, -1), np.delete(x, [], 0)],
    "pad": lambda x: [np.pad(x, (0, 2), mode) for mode in ("median", "linear_ramp", "maximum")],
    "fft": lambda x: [np.fft.irfftn(x, (-1, 4), (2, 0)), np.fft.rfftn(x, axes=(2, 0, 1))],
    "fft twice": lambda x: [np.fft.fftn(x, axes=(1, 1)), np.fft.irfft(x, 1), np.fft.rfft(x, 1)],
    "rfft twice": lambda x: [np.fft.rfft2(x, axes=(2, 2)), np.fft.irfft2(x, axes=(2, 2))],
    "shifts": lambda x: [np.fft.ifftshift(x, (0, -1)), np.fft.fftshift(x, 2)],
    "angle": lambda x: [
        np.angle(x),
        np.angle(x + 1j, deg=True),
        np.unwrap(9 * x, axis=1, period=4),
    ],
    "norms": lambda x: [np.linalg.norm(x, -2, (2, 0), True), np.linalg.vector_norm(x, ord=0)],
    "cond": lambda x: [np.linalg.cond(x[:, :, :4], p) for p in (-2, 1, "fro")],
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("module", [np, strict_array], ids=["host", "strict"])
@pytest.mark.parametrize("name", CALLS)
def test_the_value_is_numpys(name, module):
    """On a device, the constants are the host's."""
    expected = flat(CALLS[name](X))
    found, pullback = tapes.vjp(lambda x: flat(CALLS[name](x)), to_device(X, module))
    for part, wanted in zip(found, expected, strict=True):
        assert (part.shape, part.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(to_host(part), wanted, 1e-9, 1e-12)
    assert pullback([np.ones(part.shape) for part in found])[0].shape == X.shape


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_a_padded_tape_lies_in_memory_as_numpys_does(axes):
    x = np.arange(24, dtype=np.float32).reshape(2, 3, 4).transpose(axes)
    assert np.pad(tapes.ArrayTape(x), 1).value.strides == np.pad(x, 1).strides


def test_pad_takes_widths_by_axis():
    x = np.ones((2, 3))
    padded = np.pad(tapes.ArrayTape(x), {-1: (1, 2), 0: 1}).value
    np.testing.assert_array_equal(padded, np.pad(x, [(1, 1), (1, 2)]))


def test_an_unsigned_pad_wraps_as_numpys_does():
    x = np.ones(2, np.uint8)
    assert np.pad(tapes.ArrayTape(x), 1, constant_values=-1).value.tolist() == [255, 1, 1, 255]
