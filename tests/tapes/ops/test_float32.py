"""float32 tapes agree with float64 where large numbers would cancel, overflow or be rounded."""

import numpy as np
import pytest
from scipy import special

import tapes
from tapes.devices import to_device, to_host
from tests import strict_array

TIMES = 1_700_000_000 + np.array([0, 60, 150, 300])
VALUES = np.float32([1, 2, 4, 3])

CALLS = {
    "gradient": lambda x: np.gradient(x, TIMES),
    "gradient by float64": lambda x: np.gradient(x, TIMES + 0.5, edge_order=2),
    "interp": lambda x: np.interp(TIMES + 30, TIMES, x),
    "interp of a number": lambda x: np.interp(1_700_000_100.0, TIMES, x),
    "corrcoef": lambda x: np.corrcoef(x, TIMES)[0, 1],
    "det": lambda x: np.linalg.det(np.diag(np.concatenate([x * 512] * 5 + [x / 512] * 5))),
    "cumprod": lambda x: np.cumprod(np.concatenate([x[:1] / 1e30, x[:3] * 1e15]))[:3],
    "cumprod after a zero": lambda x: np.cumprod(
        np.concatenate([x, [0], np.tile(x * 99, 9)]), 0, x.dtype
    ),
    "erfcx": lambda x: special.erfcx(x * 1e4),
    "betaln": lambda x: special.betaln(x * 1e6, 2.0),
    "i0e": lambda x: special.i0e(x * 1e6),
    "i1e": lambda x: special.i1e(x * 1e6),
    "k0e": lambda x: special.k0e(x * 1e6),
    "k1e": lambda x: special.k1e(x * 1e6),
    "gammainc": lambda x: special.gammainc(1e6, 1e6 + 64 * x),
    "rgamma at its zeros": lambda x: special.rgamma(x - 3),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("module", [np, strict_array], ids=["host", "strict"])
@pytest.mark.parametrize("name", CALLS)
def test_the_value_and_the_gradient_are_those_of_float64(name, module):
    function, wide = CALLS[name], VALUES.astype(np.float64)
    value, pullback = tapes.vjp(function, to_device(VALUES, module))
    assert value.dtype == np.float32
    np.testing.assert_allclose(to_host(value), function(wide), 1e-4)

    slopes = [np.sum(function(wide + d) - function(wide - d)) / 2e-4 for d in 1e-4 * np.eye(4)]
    np.testing.assert_allclose(to_host(pullback(np.ones(value.shape))[0]), slopes, 1e-3)
