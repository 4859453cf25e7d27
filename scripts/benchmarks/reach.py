"""How many of the functions that HIPS autograd differentiates work on tapes.

TAPEFLEET_EXTRAS=peers scripts/python scripts/benchmarks/reach.py

The list is autograd's own: each function of NumPy or SciPy that it wraps and has a rule for. One
counts if NumPy's or SciPy's function, called on tapes, gives its usual value and the gradient of
finite differences. Aliases, such as `abs` and `absolute`, count once.
"""

import importlib
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import tapes

DISTRIBUTIONS = "beta", "chi2", "dirichlet", "gamma", "multivariate_normal", "norm", "poisson", "t"
MODULES = (
    *("numpy", "numpy.linalg", "numpy.fft"),
    *("scipy.special", "scipy.linalg", "scipy.signal", "scipy.integrate"),
    *(f"scipy.stats.{name}" for name in DISTRIBUTIONS),
)
# autograd registers these rules on helpers of its own, or on methods.
INDIRECT = "array", "concatenate", "where", "mean", "var", "std", "linalg.norm"

# By the last part of a name, or by the whole. `x` and `y` are 3 x 3, with values from 0.1 to 0.9.
CALLS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "dot inner outer kron cross tensordot solve solve_triangular convolve": lambda f, x, y: f(x, y),
    "array concatenate": lambda f, x, y: f([x, y]),
    "arccosh": lambda f, x, y: f(1 + x),
    "angle conjugate imag real": lambda f, x, y: f(x + 1j * y),
    "array_split hsplit split vsplit repeat tile roll": lambda f, x, y: f(x, 3),
    "dsplit": lambda f, x, y: f(x[None], 3),
    "expand_dims partition rollaxis pad": lambda f, x, y: f(x, 1),
    "moveaxis swapaxes": lambda f, x, y: f(x, 0, 1),
    "astype": lambda f, x, y: f(x, np.float64),
    "broadcast_to": lambda f, x, y: f(x, (2, 3, 3)),
    "clip": lambda f, x, y: f(x, 0.3, 0.6),
    "einsum": lambda f, x, y: f("ij,jk", x, y),
    "full": lambda f, x, y: f((2, 3, 3), x),
    "getitem": lambda f, x, y: f(x, ([0, 0], slice(2))),
    "linspace": lambda f, x, y: f(x, y, 3),
    "reshape": lambda f, x, y: f(x, -1),
    "where": lambda f, x, y: f(x > y, x, y),
    "cholesky sqrtm": lambda f, x, y: f(x @ x.T + np.eye(3)),
    "gammainc gammaincc iv ive jn yn polygamma": lambda f, x, y: f(2, x),
    "betainc": lambda f, x, y: f(2, 3, x),
    "multigammaln": lambda f, x, y: f(1 + x, 2),
    "solve_sylvester": lambda f, x, y: f(x, y, x),
    "solve_banded": lambda f, x, y: f((1, 1), x, y),
    "odeint": lambda f, x, y: f(lambda state, time: -state, x[0], [0, 1]),
    "chi2 gamma t": lambda f, x, y: f(x, 2),
    "beta": lambda f, x, y: f(x, 2, 3),
    "poisson": lambda f, x, y: f(2, x),
    "multivariate_normal": lambda f, x, y: f(x[0, 0], y[0, 0]),
    "dirichlet": lambda f, x, y: f(x[0] / x[0].sum(), y[0]),
}


def resolve(path: str) -> Any:
    """NumPy's or SciPy's function of that name, or None."""
    package, *names = path.split(".")
    found: Any = importlib.import_module(package)
    for name in names:
        found = getattr(found, name, None)
    return found


def differentiated_by_autograd() -> dict[Any, list[str]]:
    """Each function, with its names."""
    rules = importlib.import_module("autograd.core").primitive_vjps
    paths = [f"numpy.{name}" for name in INDIRECT]
    for module in MODULES:
        members = vars(importlib.import_module(f"autograd.{module}")).items()
        paths += [f"{module}.{name}" for name, x in members if callable(x) and x in rules]
    functions: dict[Any, list[str]] = {operator.getitem: ["numpy.getitem"]}
    for path in paths:
        if (function := resolve(path)) is not None:
            functions.setdefault(function, []).append(path)
    return functions


def works(function: Any, paths: list[str]) -> bool:
    # A distribution's methods are called alike.
    keys = {path.split(".")[2 if ".stats." in path else -1] for path in paths}
    is_ufunc_of_two = getattr(function, "nin", 1) == 2
    is_namesake = paths[0] in ("scipy.special.beta", "scipy.special.gamma")
    calls = (call for names, call in CALLS.items() if keys & {*names.split()} and not is_namesake)
    call = next(calls, lambda f, x, y: f(x, y) if is_ufunc_of_two else f(x))

    def results(x: Any, y: Any) -> list[Any]:
        found = call(function, x, y)
        parts = found if isinstance(found, list | tuple) else [found]
        return [y for x in parts for y in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]

    x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, 3))
    if function is np.partition:  # which leaves the order open within each part
        x = np.sort(x)
    expected = results(x, y)  # outside the `try`, so that a wrong call here is an error
    try:
        values = tapes.vjp(results, x, y)[0]
        return all(map(np.allclose, values, expected)) and tapes.gradcheck(results, x, y)
    except (TypeError, ValueError, AttributeError, AssertionError):
        return False


def survey() -> tuple[list[list[str]], list[list[str]]]:
    """The names of each function that works, and of each that does not."""
    working: list[list[str]] = []
    missing: list[list[str]] = []
    for function, paths in differentiated_by_autograd().items():
        (working if works(function, paths) else missing).append(paths)
    return working, missing


def main() -> None:
    working, missing = survey()
    names = sum(map(len, working))
    print(f"{len(working)} of {len(working) + len(missing)} functions work on tapes.")
    print(f"With aliases, {names} of {names + sum(map(len, missing))} names do.")
    print("Missing:", ", ".join(sorted(paths[0] for paths in missing)))


if __name__ == "__main__":
    main()
