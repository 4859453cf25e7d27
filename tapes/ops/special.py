"""The ufuncs of `scipy.special`. Their inputs are named `x`, `a, x` or `a, b, x`."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tapes.core.dispatch import implements, needs_delta, no_rule
from tapes.core.primitive import Primitive
from tapes.core.scipy_names import UFUNCS
from tapes.devices import Array
from tapes.devices.cuda import is_cupy
from tapes.ops.elementwise import cast, keeping_zeros, over_x, promote

_SIGNATURES = lambda x: None, lambda a, x: None, lambda a, b, x: None
_ERF_SLOPE, _ROOT_TAU = 2 / math.sqrt(math.pi), math.sqrt(math.tau)


def _evaluate(name: str, *values: Array) -> Array:
    module, alias = UFUNCS, name
    if any(map(is_cupy, values)):
        module, alias = "cupyx.scipy.special", name.lstrip("_")
    if (function := getattr(importlib.import_module(module), alias, None)) is None:
        raise NotImplementedError(f"CuPy has no scipy.special.{name}, so it cannot run on a GPU.")
    dtype = np.result_type(*[getattr(x, "dtype", x) for x in values], 1.0)
    return function(*values).astype(dtype, copy=False)


def _special(name: str, *rules: Callable[..., Array] | None) -> Primitive:
    """An input whose rule is None, such as an order, must be a constant."""
    title, run = f"scipy.special.{name}", functools.partial(_evaluate, name)
    primitive = Primitive(_SIGNATURES[len(rules) - 1], title, convert=promote, run=run)
    primitive.backward(*(rule and keeping_zeros(rule) for rule in rules))

    def op(*operands: Any) -> Any:
        for position in primitive.constant_inputs:
            if needs_delta(operands[position]):
                raise no_rule(title, f" of a trainable argument {position + 1}")
        return primitive(*operands)

    implements(title)(op)
    return primitive


def _in_float64(rule: Callable[..., Array]) -> Callable[..., Array]:
    """A rule that subtracts terms so close, for large inputs, that float32 would leave noise."""

    @functools.wraps(rule)
    def widened(delta: Array, *inputs: Any) -> Array:
        return rule(delta, *[cast(x, np.float64) if hasattr(x, "dtype") else x for x in inputs])

    return widened


# The error function and the normal distribution

erf = _special("erf", lambda delta, x: delta * _ERF_SLOPE * np.exp(-x * x))
_special("erfc", lambda delta, x: delta * -_ERF_SLOPE * np.exp(-x * x))
erfcx: Primitive = _special(
    "erfcx", _in_float64(lambda delta, x: delta * (2 * x * erfcx(x) - _ERF_SLOPE))
)
_special("erfinv", lambda delta, result: delta / _ERF_SLOPE * np.exp(result * result))
_special("erfcinv", lambda delta, result: delta / -_ERF_SLOPE * np.exp(result * result))
_special("ndtr", lambda delta, x: delta / _ROOT_TAU * np.exp(x * x * -0.5))
_special("log_ndtr", lambda delta, x: delta * (2 / _ROOT_TAU) / erfcx(x * -math.sqrt(0.5)))
_special("ndtri", lambda delta, result: delta * _ROOT_TAU * np.exp(result * result * 0.5))

# The logistic function and entropies

expit: Primitive = _special("expit", lambda delta, x, result: delta * result * expit(-x))
_special("log_expit", lambda delta, x: delta * expit(-x))
_special("logit", lambda delta, x: delta / (x * (1 - x)))


def _off_origin(a: Any, x: Any, pole: int = 0) -> Any:
    """`x`, but moved by 1 from the pole of its logarithm where the factor `a` is 0."""
    return x + ((a == 0) & (x == pole))


xlogy = _special(
    "xlogy",
    lambda delta, a, x: delta * np.log(_off_origin(a, x)),
    lambda delta, a, x: delta * a / _off_origin(a, x),
)
xlog1py = _special(
    "xlog1py",
    lambda delta, a, x: delta * np.log1p(_off_origin(a, x, -1)),
    lambda delta, a, x: delta * a / (1 + _off_origin(a, x, -1)),
)
_special("entr", lambda delta, x: -delta * (np.log(x) + 1))
_special(
    "rel_entr",
    lambda delta, a, x: delta * (np.log(a / x) + 1),
    lambda delta, a, x: -delta * a / _off_origin(a, x),
)
_special(
    "kl_div",
    lambda delta, a, x: delta * np.log(a / x),
    lambda delta, a, x: delta * (1 - a / _off_origin(a, x)),
)

# The gamma and beta functions. `scipy.special.zeta(a, x)` calls the ufunc `_zeta`.

zeta: Primitive = _special("_zeta", None, lambda delta, a, x: -delta * a * zeta(a + 1, x))
psi = _special("psi", lambda delta, x: delta * zeta(2.0, x))
gammaln = _special("gammaln", lambda delta, x: delta * psi(x))
_special("loggamma", lambda delta, x: delta * psi(x))
_special("gammasgn", lambda delta: np.zeros_like(delta))
gamma = _special("gamma", lambda delta, x, result: delta * result * psi(x))
_special(
    "beta",
    _in_float64(lambda delta, a, x, result: delta * result * (psi(a) - psi(a + x))),
    _in_float64(lambda delta, a, x, result: delta * result * (psi(x) - psi(a + x))),
)
betaln = _special(
    "betaln",
    _in_float64(lambda delta, a, x: delta * (psi(a) - psi(a + x))),
    _in_float64(lambda delta, a, x: delta * (psi(x) - psi(a + x))),
)


def _rgamma_rule(delta: Array, x: Array, result: Array) -> Array:
    """`psi` has poles where `rgamma` has zeros, so on the left it goes by reflection."""
    is_left = x < 0.5
    y = np.where(is_left, 1 - x, x)
    turn = np.where(is_left, gamma(np.where(is_left, y, 1)) * np.cos(math.pi * x), 0)
    return delta * (turn - result * psi(y))


_special("rgamma", _in_float64(_rgamma_rule))


def _gamma_density(a: Any, x: Any) -> Any:
    return np.exp(xlogy(a - 1, x) - x - gammaln(a))


def _beta_density(a: Any, b: Any, x: Any) -> Any:
    return np.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


_special("gammainc", None, _in_float64(lambda delta, a, x: delta * _gamma_density(a, x)))
_special("gammaincc", None, _in_float64(lambda delta, a, x: -delta * _gamma_density(a, x)))
_special("betainc", None, None, _in_float64(lambda delta, a, b, x: delta * _beta_density(a, b, x)))

# Bessel functions. Those of order 0 and 1 need only each other, as CuPy has few of the rest.

_I1_OVER_X = [0.5 / (4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(8)]
_J1_OVER_X = [(-1) ** k * term for k, term in enumerate(_I1_OVER_X)]


def _i1e_rule(delta: Array, x: Array) -> Array:
    result = i1e(x)
    quotient = over_x(result, x, _I1_OVER_X, np.exp(-abs(x)))
    return delta * (i0e(x) - quotient - np.sign(x) * result)


j0 = _special("j0", lambda delta, x: -delta * j1(x))
j1: Primitive = _special(
    "j1", lambda delta, x, result: delta * (j0(x) - over_x(result, x, _J1_OVER_X))
)
y0 = _special("y0", lambda delta, x: -delta * y1(x))
y1: Primitive = _special("y1", lambda delta, x, result: delta * (y0(x) - result / x))
i0 = _special("i0", lambda delta, x: delta * i1(x))
i1: Primitive = _special(
    "i1", lambda delta, x, result: delta * (i0(x) - over_x(result, x, _I1_OVER_X))
)
i0e: Primitive = _special(
    "i0e", _in_float64(lambda delta, x: delta * (i1e(x) - np.sign(x) * i0e(x)))
)
i1e: Primitive = _special("i1e", _in_float64(_i1e_rule))
k0 = _special("k0", lambda delta, x: -delta * k1(x))
k1: Primitive = _special("k1", lambda delta, x, result: -delta * (k0(x) + result / x))
k0e: Primitive = _special("k0e", _in_float64(lambda delta, x: delta * (k0e(x) - k1e(x))))
k1e: Primitive = _special(
    "k1e", _in_float64(lambda delta, x: delta * (k1e(x) * (1 - 1 / x) - k0e(x)))
)


def _of_any_order(name: str, below: float, above: float, scaling: int = 0) -> None:
    """The slope is a mix of the next orders. Some functions are scaled by `exp(scaling * |x|)`."""

    def rule(delta: Array, a: Array, x: Array) -> Array:
        slope = below * bessel(a - 1, x) + above * bessel(a + 1, x)
        return delta * (slope + scaling * np.sign(x) * bessel(a, x) if scaling else slope)

    bessel: Any = _special(name, None, _in_float64(rule) if scaling else rule)


for _name in "jv", "yv", "yn":
    _of_any_order(_name, 0.5, -0.5)
_of_any_order("iv", 0.5, 0.5)
_of_any_order("ive", 0.5, 0.5, scaling=-1)
_of_any_order("kv", -0.5, -0.5)
_of_any_order("kve", -0.5, -0.5, scaling=1)
