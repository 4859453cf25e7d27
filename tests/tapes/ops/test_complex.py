"""Complex values inside a real loss: every op is right on them, or raises."""

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.autodiff.passes import evaluate
from tests.tapes.checking import Case, checks_of, is_float
from tests.tapes.ops import op_table
from tests.tapes.ops.pairing import flat, shared

NEEDED = """
    add subtract multiply divide power exp log sqrt absolute sum mean var std prod cumsum matmul
    einsum dot vdot tensordot solve inv det norm-None norm-1 reshape transpose concatenate stack
    index take where-scalar pad-constant flip roll shifts cumprod kron convolve
""".split()  # noqa: SIM905


def slope_error(case, positions):
    """How far the gradient is from a central difference, with these inputs made complex."""
    arrays, rng = case.arrays(np.float64), np.random.default_rng(0)
    point = {
        i: [x, 0.3 * rng.standard_normal(x.shape)] for i, x in enumerate(arrays) if is_float(x)
    }
    direction = {i: rng.standard_normal((2, *x.shape)) for i, (x, _) in point.items()}

    def loss(point):
        inputs = dict(enumerate(arrays))
        inputs |= {i: a + 1j * b if i in positions else a for i, (a, b) in point.items()}
        rng = np.random.default_rng(1)
        results = flat(case.function(*inputs.values()))
        return sum(np.sum(x * rng.uniform(0.5, 1.5, x.shape)) for x in results)

    def moved(step):
        return loss({i: np.add(point[i], step * direction[i]) for i in point})

    value, gradient = tapes.value_and_grad(loss)(point)
    slope = sum(np.sum(gradient[i] * direction[i]) for i in point)
    expected = (moved(1e-6) - moved(-1e-6)) / 2e-6
    return max(abs(value - moved(0)), abs(slope - expected) / (1 + abs(expected)))


def is_refused(case):
    floats = [i for i, x in enumerate(case.inputs) if is_float(x)]
    refused = False
    for positions in {(*floats,), *((i,) for i in floats)}:
        try:
            assert slope_error(case, positions) < 1e-6, (case.name, positions)
        except TypeError:
            refused = True
    return refused


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_every_op_is_right_on_complex_values_or_raises():
    # NumPy's gradient and interp take only real coordinates.
    cases = [
        c for c in op_table.CASES if c.smooth and not c.name.startswith(("gradient-", "interp"))
    ]
    refused = [f"{case.name}-" for case in cases if is_refused(case)]
    assert [name for name in refused if name.startswith(tuple(f"{x}-" for x in NEEDED))] == []
    assert {"max-all-", "arccosh-matrix-", "clip-", "linalg-eigh-"} <= set(refused)


X = np.random.default_rng(0).standard_normal((4, 6), np.float32)


def fourier_layer(m, x, real, imaginary):
    modes = m.einsum("bim,iom->bom", m.fft.rfft(x)[..., :2], real + 1j * imaginary)
    return m.tanh(m.fft.irfft(modes, 5))


def spectral_loss(m, x, y):
    return (m.log(abs(m.fft.rfft(x)) + 1) - m.log(abs(m.fft.rfft(y)) + 1)) ** 2


USES = [
    shared("operator", fourier_layer, (2, 2, 5), (2, 1, 2), (2, 1, 2)),
    shared("spectral loss", spectral_loss, (4,), (4,)),
    shared("mixed product", lambda m, x, w: flat(m.fft.fft(x) @ (w + 0j)), (2, 3), (3, 2)),
    Case(
        "real weight", lambda x, w: flat(np.fft.fft(x) @ w, w.T @ np.fft.fft(x).T), (2, 3), (3, 2)
    ),
    Case("scalars", lambda x: flat(1j * x * x, (-2.0) ** (1j * x), np.sign(1 + 1j * x)), ()),
]


@pytest.mark.parametrize(("case", "check"), checks_of(USES))
def test_use(case, check):
    check(case)


def test_float32_gives_complex64_and_back():
    def loss(x):
        z = np.fft.rfft(x) * np.arange(4) * np.complex128(2j) + 1j * x[:, :4].astype(np.complex64)
        assert z.dtype == np.complex64
        assert {part.dtype for part in (z.real, abs(z), np.angle(z), np.fft.irfft(z))} == {X.dtype}
        return abs(z).sum()

    value, gradient = tapes.value_and_grad(loss)(X)
    assert value.dtype == gradient.dtype == np.float32


def test_a_large_float32_operand_keeps_its_partners_imaginary_part():
    x = np.random.default_rng(0).standard_normal((4096, 4), np.float32)

    def loss(x):
        return (np.concatenate([x, 2j * x], 1).T @ x + x.T[:1] @ (1j * x)).imag.sum()

    np.testing.assert_allclose(tapes.grad(loss)(x), tapes.grad(loss)(x.astype(float)), atol=1e-4)


def test_what_comes_from_a_spectrum_has_a_tapes_methods_in_evaluation():
    layer = nn.Linear(6, 6)
    found = evaluate(lambda: abs(np.fft.rfft(layer(X))).permute(1, 0), rng=np.random.default_rng)
    np.testing.assert_allclose(found, abs(np.fft.rfft(layer(X))).T)


doubled = tapes.primitive(lambda x: 2 * abs(x))
doubled.backward(lambda delta, x: 2 * delta * np.sign(x))

MISTAKES = [
    (lambda: tapes.Weight(X * 1j), "A weight is complex64, but must be real"),
    (lambda: tapes.grad(abs)(1j), "differentiate by is complex128, but must be real"),
    (lambda: tapes.grad(lambda x: np.fft.fft(x).sum())(X), "The loss is complex"),
    (lambda: tapes.jacobian(np.fft.fft)(X), "function's value is complex"),
    (lambda: tapes.vjp(np.sin, X)[1](X * 1j), "cotangent's value is complex"),
    (lambda: tapes.grad(lambda x: doubled(x * 1j))(1.0), "no gradient rule for complex values"),
    (lambda: tapes.grad(lambda x: tapes.UnaryTape(1.0, x * 1j, abs))(1.0), "opaque op.*complex"),
    (lambda: tapes.grad(lambda x: nn.Linear(6, 2)(x * 1j).real.sum())(X), "linear.*complex"),
]


@pytest.mark.parametrize(("mistake", "words"), MISTAKES)
def test_what_must_be_real_says_so(mistake, words):
    with pytest.raises(TypeError, match=words):
        mistake()
