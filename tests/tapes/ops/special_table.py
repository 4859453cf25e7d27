"""Cases of `scipy.special`, a few functions to each."""

import numpy as np
from scipy import special as scipy_special

from tests.tapes.checking import Case
from tests.tapes.ops.pairing import between

ANY, POSITIVE, SHARES = [-1.3, 0.2, 0.9], [0.7, 1.6, 3.0], [0.2, 0.55, 0.8]
PAIRS = [between(0.5, 2, (2, 1)), POSITIVE]
IN_ONNX = {"erf erfc ndtr expit log_expit": [ANY], "logit entr": [SHARES], "xlogy xlog1py": PAIRS}
OTHERS = {
    "erfcx log_ndtr i0e i1e": [ANY],
    "erfinv erfcinv ndtri": [SHARES],
    "gamma rgamma gammaln psi gammasgn": [[-1.4, 0.7, 2.5]],
    "rel_entr kl_div beta betaln": PAIRS,
    "j0 j1 i0 i1": [[-1.3, 0.0, 0.3]],
    "y0 y1 k0 k1 k0e k1e loggamma": [POSITIVE],
}


def case(names, inputs, *constants, label="special"):
    functions = [getattr(scipy_special, name) for name in names.split()]
    return Case(
        f"{label}-{names.replace(' ', '-')}",
        lambda *x: [function(*constants, *x) for function in functions],
        *inputs,
    )


def special():
    yield from (case(names, inputs, label="formula") for names, inputs in IN_ONNX.items())
    yield from (case(names, inputs) for names, inputs in OTHERS.items())
    yield case("gammainc gammaincc zeta", [POSITIVE], 2.5)
    yield case("betainc", [SHARES], 2.0, np.float64(0.7))
    yield case("yn", [np.add(POSITIVE, 1)], 2)
    yield case("jv yv iv ive kv kve", [np.add(POSITIVE, 1)], 1.5, label="special-host")
