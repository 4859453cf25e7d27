"""SciPy's functions on tapes: their hard points, and those that cannot take a tape."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import linalg, signal, special, stats

import tapes
from tapes import grad
from tapes.core.dispatch import OPS
from tapes.core.scipy_names import key_of

MISTAKES = [
    (special.logsumexp, "drop its gradient.*tapes.nn.logsumexp"),
    (special.softmax, "tapes.nn.softmax"),
    (lambda x: special.polygamma(1, x), r"zeta\(n \+ 1, x\)"),
    (lambda x: special.multigammaln(x, 1), "gammaln"),
    (stats.norm.logpdf, "the formula"),
    (lambda x: stats.gamma.logpdf(1.0, x), "the formula"),
    (linalg.inv, "Use np.linalg"),
    (lambda x: signal.convolve(x, x), "np.convolve"),
    (special.dawsn, "scipy.special.dawsn has no gradient rule"),
    (lambda x: special.jv(x, 1.0), "scipy.special.jv of a trainable argument 1"),
    (lambda x: special.betainc(1.0, x, 0.5), "betainc of a trainable argument 2"),
    (lambda x: special.erf(x, dtype=float), "scipy.special.erf with dtype="),
    (lambda x: special.erf(x * 1j), "scipy.special.erf has no gradient rule for complex"),
]


@pytest.mark.parametrize(("function", "words"), MISTAKES)
def test_a_gradient_is_never_dropped(function, words):
    with pytest.raises(TypeError, match=words):
        grad(lambda x: function(x).sum())(np.eye(2) + 1)


def test_tails_and_zeros():
    assert grad(special.log_ndtr)(np.float32(-1e4)) == pytest.approx(1e4)
    assert grad(special.log_ndtr)(np.float32(50)) == 0
    assert grad(special.expit)(40.0) == pytest.approx(np.exp(-40), rel=1e-9, abs=0)
    assert grad(special.xlogy, (0, 1))(0.0, 0.0) == (0, 0)
    assert grad(lambda x: special.gammainc(1, x))(0.0) == 1
    assert grad(special.i1e)(0.0) == 0.5


@pytest.mark.needs("cupy")
def test_cupy_has_all_but_the_bessel_functions_of_any_order():
    import cupyx.scipy.special

    theirs = dir(cupyx.scipy.special)
    ours = {key.split(".")[-1].lstrip("_") for key in OPS if isinstance(key, str)}
    assert ours - set(theirs) <= {"jv", "yv", "iv", "ive", "kv", "kve"}


def test_a_namesake_of_scipys_function_is_not_taken_for_it():
    assert key_of(special.erf) == "scipy.special.erf"
    assert key_of(np.expm1) is np.expm1


def test_a_result_of_weights_has_a_tapes_methods_without_gradients():
    weight = tapes.Weight(np.ones((1, 2)))

    def loss(x):
        with tapes.no_grad():
            return special.erf(weight * 1).permute(1, 0).sum()

    assert tapes.value_and_grad(loss)(1.0)[0] == 2 * special.erf(1)


def test_scipy_is_not_imported():
    code = "import sys, numpy, tapes; tapes.grad(numpy.sinc)(1.0); exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
