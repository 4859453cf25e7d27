"""The row-wise and elementwise kernels: against float64, and their bits on any threads or CPU."""

import hashlib
import inspect

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

from tapes import grad, nn
from tapes.devices.threads import using_threads
from tapes.kernels import distances, exponentials, groups, masks, moments, rectifiers
from tapes.kernels.exponentials import ACTIVATIONS, SLOPES
from tests.tapes.kernels.test_kernels import results

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

HAS_FMA = __cpu_features__.get("FMA3", False)

SHAPES = (
    (3001, 1),
    (2100, 2),
    (1500, 10),
    (1100, 16),
    (1100, 17),
    (700, 128),
    (601, 215),
    (3, 50257),
)
SPECIAL = np.array([0.0, -0.0, 1e-30, -1e-30, 90, -90, 1e15, -1e15, np.nan], np.float32)


def uniform(*shape, seed=0):
    """From -2 to 2, with bits that no version of NumPy changes."""
    counters = np.arange(np.prod(shape), dtype=np.uint32)
    bits = masks.hashed(counters, np.uint32(seed), np.uint32(len(counters)))
    return ((bits >> 8).astype(np.float32) / (1 << 22) - 2).reshape(shape)


def with_setting(routine, *arrays):
    return (*arrays, 0.7)[: routine.plain.__code__.co_argcount]


def cases():
    for count, width in SHAPES:
        x, delta = 3 * uniform(count, width), uniform(count, width, seed=1)
        (weight, bias), by_row = uniform(2, width), uniform(count)
        labels = np.arange(count) * 7 % width
        yield exponentials.softmax, (x, 0.5)
        yield exponentials.softmax, (x, 1.0, True)
        yield exponentials.softmax_delta, (abs(x) / width, delta, 0.5)
        yield exponentials.log_softmax, (x,)
        yield exponentials.log_softmax_delta, (x - 6 - width, delta)
        yield exponentials.nll, (x, labels)
        yield exponentials.nll_delta, (x, labels, by_row)
        yield moments.sum_of_rows, (x / 64,)
        for center in True, False:
            yield moments.normalize_rows, (x + 1, weight, bias, 0.1, center)
            yield moments.normalize_rows_deltas, (x, weight, by_row, by_row / 8, delta / 8, center)
    x, delta = 4 * uniform(301, 333), uniform(333, 301).T
    yield from ((routine, with_setting(routine, x)) for routine in ACTIVATIONS)
    yield from ((routine, with_setting(routine, delta, x)) for routine in SLOPES)
    yield masks.drop, (x, 0.3, (2**32 - 5, 77))
    yield masks.rectify, (x,)
    yield masks.where_positive, (delta, x)


def further_cases():
    """Group norm, and the formulas with operands that broadcast or have gaps."""
    for shape, count in ((1, 3001, 24), 3), ((5, 700, 3), 3), ((9, 5, 130), 2), ((70, 1, 64), 4):
        x, delta, (weight, bias) = uniform(*shape), uniform(*shape, seed=1), uniform(2, shape[2])
        mean, variance = uniform(2, shape[0], count)
        yield groups.normalize_groups, (x + 1, weight, bias, count, 0.1)
        yield groups.normalize_groups, (x + 9, weight, bias, count, 0.1)
        yield groups.normalize_groups_deltas, (x, weight, mean, abs(variance), delta / 64, 0.1)
    x = (uniform(3, 40, 2, 301) / 5 + 0.5)[:, :, 0]
    operands = {"x": x, "target": abs(uniform(40, 1)) / 2, "delta": uniform(301, 40, 3).T}
    operands |= {"gate": 9 * uniform(301), "slope": uniform(3, 1, 301), "low": 0.3}
    for routine in *distances.FORMULAS, *rectifiers.FORMULAS, *exponentials.FORMULAS[-4:]:
        names = inspect.signature(routine.plain).parameters
        given = operands | ({} if "target" in names or "low" in names else {"x": 20 * x - 10})
        yield routine, tuple(given.get(name, 0.7) for name in names)


CASES, FURTHER_CASES = list(cases()), list(further_cases())


def widened(x):
    return x.astype(np.float64) if getattr(x, "dtype", None) == np.float32 else x


@pytest.mark.parametrize(
    ("routine", "arguments"),
    [
        pytest.param(*case, id=f"{case[0].__name__}{case[1][0].shape}")
        for case in CASES + FURTHER_CASES
    ],
)
def test_a_kernel_matches_float64(routine, arguments):
    expected = results(routine.plain, *map(widened, arguments))
    for got, want in zip(results(routine.cpu, *arguments), expected, strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(widened(got), want, rtol=1e-5, atol=1e-5, strict=True)


def fingerprint(version, cases=CASES):
    digest = hashlib.sha256()
    for routine, arguments in cases:
        for part in results(getattr(routine, version), *arguments):
            digest.update(part.tobytes())
    return digest.hexdigest()[:16]


@pytest.mark.skipif(not HAS_FMA, reason="other processors may round otherwise")
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_the_bits_are_the_same_everywhere(threads):
    with using_threads(threads):
        assert fingerprint("cpu") == "b0a64cef71545de8"
        assert fingerprint("cpu", FURTHER_CASES) == "1409e8a7dc0dc837"


@pytest.mark.parametrize("version", ["plain", "cpu"])
@pytest.mark.parametrize(
    ("name", "exact"),
    [
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("tanh", np.tanh),
        ("silu", lambda x: x / (1 + np.exp(-x))),
        ("softplus", lambda x: np.logaddexp(0, x)),
        ("elu", lambda x: np.where(x > 0, x, np.expm1(x))),
    ],
)
def test_an_activation_is_precise_even_where_it_is_tiny(name, exact, version):
    sizes = np.geomspace(1e-12, 80, 4000, dtype=np.float32)
    x, routine = np.concatenate([sizes, -sizes, SPECIAL]), getattr(exponentials, name)
    found = getattr(routine, version)(*(x, 1.0)[: routine.plain.__code__.co_argcount])
    np.testing.assert_allclose(found, exact(widened(x)), rtol=5e-7, atol=1e-36)


def test_the_logistic_loss_is_precise_for_confident_logits():
    x, target = 30 * uniform(2000), (uniform(2000, seed=1) > 0).astype(np.float32)
    sign = 1 - 2 * widened(target)
    loss, slope = exponentials.logistic_loss(x, target)
    np.testing.assert_allclose(loss, np.logaddexp(0, sign * x), rtol=1e-6)
    np.testing.assert_allclose(slope, sign / (1 + np.exp(-sign * x)), rtol=1e-6)


@pytest.mark.parametrize("routine", SLOPES, ids=lambda routine: routine.__name__)
def test_a_compiled_slope_keeps_only_zero_deltas_from_nan(routine):
    x, delta = np.full(40, np.nan, np.float32), np.arange(40, dtype=np.float32) % 2
    expected = np.where(delta, routine.plain(*with_setting(routine, delta, x)), 0)
    np.testing.assert_array_equal(routine.cpu(*with_setting(routine, delta, x)), expected)


@pytest.mark.parametrize("version", ["plain", "cpu"])
def test_relu_keeps_nan_and_negative_zero(version):
    x = np.resize(SPECIAL, 100)
    expected = np.array([0 if each < 0 else each for each in x], np.float32)
    assert getattr(masks.rectify, version)(x).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "layer",
    [
        nn.ReLU(),
        nn.SiLU(),
        nn.GELU(),
        nn.LogSoftmax(1),
        nn.PReLU(70),
        nn.Dropout2d(1e-9),
        nn.GroupNorm(7, 70),
        nn.InstanceNorm2d(70),
        nn.normalize,
    ],
)
def test_maps_stay_channels_last(layer):
    maps, pull = uniform(4, 9, 8, 70).transpose(0, 3, 1, 2), uniform(4, 70, 9, 8)
    assert layer(maps).strides == maps.strides
    found, expected = (grad(lambda x: (layer(x) * pull).sum())(x) for x in (maps, widened(maps)))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_formula_broadcasts_operands_in_any_layout(seed):
    rng = np.random.default_rng(seed)

    def operand(shape):
        own, order = np.where(rng.random(len(shape)) < 0.3, 1, shape), rng.permutation(len(shape))
        order = order if rng.random() < 0.5 else np.sort(order)
        steps = tuple(slice(None, None, step) for step in rng.choice([1, 1, 1, -1], len(shape)))
        return uniform(*own[order], seed=seed).transpose(order.argsort())[steps]

    for _ in range(100):
        shape = rng.choice([0, 1, 2, 3, 5, 17], 5, p=[0.02, 0.18, 0.2, 0.2, 0.2, 0.2])
        x, target = operand(shape), operand(shape)
        np.testing.assert_array_equal(
            distances.absolute_error.cpu(x, target), abs(x - target), strict=True
        )


@pytest.mark.parametrize("shape", [(3, 70, 90, 8), (5, 700, 21), (1, 3, 3, 9000)])
def test_dropout_keeps_the_layout_of_maps_but_does_not_depend_on_it(shape):
    maps = np.moveaxis(uniform(*shape), -1, 1)
    with using_threads(3):
        dropped = masks.drop(maps, 0.4, (1, 2))
    assert np.moveaxis(dropped, 1, -1).flags.c_contiguous
    np.testing.assert_array_equal(dropped, masks.drop.plain(maps.copy(), 0.4, (1, 2)))


@pytest.mark.parametrize("function", [nn.silu, nn.softplus, nn.softmax, nn.log_softmax])
def test_a_large_array_has_a_second_derivative(function):
    slopes = grad(lambda x: np.sin(function(x)).sum())
    curvature = grad(lambda x: np.square(slopes(x)).sum())
    x = uniform(400, 5).round()  # with zeros, where a formula's branches meet
    np.testing.assert_allclose(curvature(x), curvature(widened(x)), atol=2e-5)
