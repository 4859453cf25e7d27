"""SciPy's functions are known by name, so that SciPy is loaded only if the user imports it."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import numpy as np

UFUNCS = "scipy.special._ufuncs"

_INSTEAD = {
    "logsumexp": "tapes.nn.logsumexp",
    "softmax": "tapes.nn.softmax",
    "log_softmax": "tapes.nn.log_softmax",
    "polygamma": "scipy.special.psi, or (-1)**(n + 1) * n! * scipy.special.zeta(n + 1, x)",
    "multigammaln": "a sum of scipy.special.gammaln",
    "scipy.stats": "the formula, written with NumPy and scipy.special's gammaln, ndtr or xlogy",
    "scipy.linalg": "np.linalg",
    "scipy.fft": "np.fft",
    "scipy.signal": "np.convolve or tapes.nn.Conv2d",
}


def key_of(function: Any) -> Any:
    """What a function's op is registered under: the function, or the name of SciPy's ufunc."""
    if type(function) is np.ufunc:
        name = function.__name__
        if getattr(sys.modules.get(UFUNCS), name, None) is function:
            return f"scipy.special.{name}"
    return function


def scipy_advice() -> str:
    """What to use instead, if the caller was reached from one of SciPy's functions."""
    calls = []  # from the innermost to the one that the user made
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").split(".")[:2]
        if package[0] == "scipy":
            calls.append((".".join(package), frame.f_code.co_name))
        elif calls:
            break
    if not calls:
        return ""
    fixes = (_INSTEAD.get(key) for call in reversed(calls) for key in call)
    fix = next(filter(None, fixes), "a tapes.primitive with a backward rule")
    return f"Of SciPy, only the ufuncs of scipy.special take tapes. Use {fix}"
