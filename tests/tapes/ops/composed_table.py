"""Cases of the array functions that are made of other ops."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.tapes.checking import Case
from tests.tapes.ops.pairing import between, flat, shared, twin

CUBE = (2, 3, 2)
GAPS = np.array([[0.5, np.nan, -1.0, 2.0], [np.nan, 0.25, 1.5, np.nan]])
COORDINATES = np.array([-1.0, -0.25, 0.5, 2.0])


def arrays():
    yield shared("fmax", lambda m, a, b: [m.fmax(a, b), m.fmin(b, a)], GAPS, (4,))
    yield shared("fmod", lambda m, a, b: [m.fmod(a, b), m.copysign(a, b)], (2, 3), (3,))
    yield shared("sinc", lambda m, x: m.sinc(x), [0.0, 1e-5, -0.15, 0.17, 2.3])
    yield shared("real", lambda m, x: [m.real(x), m.conj(x), m.sign(x) * x], (3,))
    yield Case("imag", lambda x: [x.imag, np.real_if_close(x)], (3,))
    yield Case("select", lambda a, b: np.select([a > 0.2, b > 0], [a, b * 2], 3), (2, 3), (3,))
    yield shared("rot90", lambda m, x: [m.rot90(x, k, (2, 1)) for k in (-1, 0, 1, 2)], CUBE)
    yield Case("rollaxis", lambda x: [np.rollaxis(x, 2), np.rollaxis(x, 0, -1)], CUBE)
    yield shared("dsplit", lambda m, x: m.dsplit(x, 2)[::-1], CUBE)
    yield shared("diagflat", lambda m, x: m.diagflat(x, -1), (2, 1))
    yield Case("broadcast_arrays", np.broadcast_arrays, (2, 1), (3,))
    yield shared("meshgrid", lambda m, *x: m.meshgrid(*x, indexing="xy"), (2,), (3,), (1,))
    yield Case("block", lambda a, b: np.block([[a, a * 2], [b, 1]]), (2, 2), (3,))
    yield Case("delete", lambda x: [np.delete(x, [0, -1], 1), np.delete(x, np.s_[::2])], CUBE)
    yield Case("sliding_window_view", lambda x: sliding_window_view(x, (2, 2), (1, -1)), (1, 3, 3))
    yield Case("partition", lambda x: np.partition(x, (0, 1), 1), CUBE)
    yield shared("cumprod", lambda m, x: m.cumprod(x, -1), [[2.0, 0, 3, 0, 4], [1, 2, -1, 3, 0.5]])
    yield Case("cumprod-flat", lambda x: x.cumprod(), (2, 2))
    yield Case("diff-ends", lambda a, b: np.diff(a, 2, 0, prepend=0, append=b), (2, 3), (1, 3))
    modes = "maximum", "minimum", "mean", "median", "linear_ramp"
    yield Case("pad-computed", lambda x: [np.pad(x, ((2, 0), (1, 2)), m) for m in modes], (2, 3))


def statistics():
    yield Case("ptp", lambda x: np.ptp(x, (0, 2), keepdims=True), CUBE)
    yield Case("median", lambda x: [np.median(x, 1), np.median(x, (0, 2), keepdims=True)], CUBE)
    yield twin(
        "quantile",
        lambda x: [np.quantile(x, [0, 0.3, 1], 1, keepdims=True), np.percentile(x, 45)],
        lambda _, x: [x.quantile(x.new_tensor([0, 0.3, 1]), 1), x.quantile(0.45)],
        CUBE,
    )
    yield shared("cov", lambda m, x: [m.cov(x), m.corrcoef(x)], (2, 4))
    yield Case("cov-columns", lambda x, y: np.cov(x, y, rowvar=False, bias=True), (3, 2), (3,))
    yield shared("nansum", lambda m, x: [m.nansum(x, 1), m.nanmean(x, 0)], GAPS)
    others = np.nanprod, np.nanmax, np.nanmin, np.nancumsum, np.nanstd
    yield Case("nanvar", lambda x: [np.nanvar(x, ddof=1), *(f(x, 1) for f in others)], GAPS)


def samples():
    yield Case("linspace", lambda a, b: np.linspace(a, b, 3, False, True, axis=-1), (2,), ())
    yield Case("logspace", lambda a: np.logspace(a, 1, 3, base=2), (2,))
    yield Case("gradient", lambda x: flat(np.gradient(x, 0.5), np.gradient(x, axis=0)), (2, 3))
    yield twin(
        "gradient-coordinates",
        lambda y, x: [np.gradient(y, x, axis=1, edge_order=2)],
        lambda torch, y, x: torch.gradient(y, spacing=[x], dim=1, edge_order=2),
        (2, 4),
        COORDINATES,
    )
    yield Case(
        "trapezoid", lambda y, x: [np.trapezoid(y, x, axis=0), np.trapezoid(y, dx=2)], (3, 2), (3,)
    )
    yield Case("interp", np.interp, [[-3.0, -0.5], [0.7, 2.5]], COORDINATES, (4,))
    yield Case("unwrap", np.unwrap, [0.1, 5.0, -4.0, 3.0])
    modes = "full", "same", "valid"
    yield Case("convolve", lambda a, v: [np.convolve(a, v, m) for m in modes], (4,), (2,))
    yield Case("correlate", lambda a, v: [np.correlate(a, v, m) for m in modes], (2,), (4,))
    yield Case("polyval", np.polyval, (3,), between(-1, 1, (2, 2)))


def products():
    yield shared("kron", lambda m, a, b: m.kron(a, b), (2, 3), (2,))
    yield twin("cross", np.cross, lambda t, a, b: t.linalg.cross(a, b[None]), (2, 3), (3,))
    yield Case("cross-axes", lambda a, b: np.cross(a, b, axisa=0, axisc=0), (3, 2), (2, 3))
    yield shared("vecdot", lambda m, a, b: m.linalg.vecdot(a, b), (2, 3), (3,))
    yield shared("multi_dot", lambda m, *x: m.linalg.multi_dot(x), (2,), (2, 3), (3, 1), (1, 2))
    yield shared(
        "matrix_power", lambda m, a: [m.linalg.matrix_power(a, n) for n in (0, 1, 5)], (2, 2, 2)
    )
    yield shared("vector_norm", lambda m, x: m.linalg.vector_norm(x, ord=3, axis=(0, 2)), CUBE)
    yield shared("matrix_norm", lambda m, x: m.linalg.matrix_norm(x, ord=1), CUBE)
