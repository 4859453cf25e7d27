"""The ufuncs of `scipy.special` that ONNX has, or that are short formulas."""

import math
from typing import Any

import numpy as np

from tapes.export.graph import Graph, Tensor
from tapes.export.rules.registry import formula, rule
from tapes.ops.special import erf


@rule("scipy.special.erf")
def _erf(graph: Graph, out: Tensor, x: Tensor) -> str:
    return graph.compute("Erf", out.dtype, x)


_FORMULAS: dict[str, Any] = {
    "erfc": lambda x: 1 - erf(x),
    "ndtr": lambda x: (1 + erf(x * math.sqrt(0.5))) / 2,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "logit": lambda x: np.log(x / (1 - x)),
    "xlogy": lambda a, x: np.where(a == 0, 0, a * np.log(x)),
    "xlog1py": lambda a, x: np.where(a == 0, 0, a * np.log1p(x)),
    "entr": lambda x: np.where(x > 0, -x * np.log(x), np.where(x < 0, -math.inf, x)),
}
for _name, _formula in _FORMULAS.items():
    formula(f"scipy.special.{_name}")(_formula)
