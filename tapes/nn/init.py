"""Initial values, with the names and arguments of `torch.nn.init`.

Each function takes a `Weight`, drops whatever values it had, and returns it. Nothing is drawn yet:
the values follow from the job's seed and the name that the weight has in the finished model.
"""

import dataclasses
import math
from functools import partial

from tapes.core.scope import active, local_rng
from tapes.core.tables import NormalRows, RowInitialiser, Table
from tapes.core.weight import Initialiser, Weight
from tapes.nn import distributions
from tapes.nn.distributions import ConstantRows, TruncatedRows, UniformRows
from tapes.nn.keyed_tables import KeyedTable

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = "linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {
    "sigmoid": 1.0,
    "tanh": 5 / 3,
    "relu": math.sqrt(2),
    "selu": 3 / 4,
}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through an activation. `param` is a leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        known = ", ".join([*_GAINS, "leaky_relu"])
        raise ValueError(f"No gain is known for {nonlinearity!r}. There are: {known}.")
    return _GAINS[nonlinearity]


def constant_(tensor: Weight, val: float) -> Weight:
    """`val` throughout."""
    return _start(tensor, ConstantRows(value=float(val)))


def zeros_(tensor: Weight) -> Weight:
    """0 throughout."""
    return constant_(tensor, 0)


def ones_(tensor: Weight) -> Weight:
    """1 throughout."""
    return constant_(tensor, 1)


def uniform_(tensor: Weight, a: float = 0.0, b: float = 1.0) -> Weight:
    """Uniform from `a` to `b`."""
    if not -math.inf < a <= b < math.inf:
        raise ValueError(f"uniform_ needs finite bounds with a <= b, not {a} and {b}.")
    return _start(tensor, UniformRows(low=float(a), high=float(b)))


def normal_(tensor: Weight, mean: float = 0.0, std: float = 1.0) -> Weight:
    """Normal, with this mean and standard deviation."""
    if not std >= 0:
        raise ValueError(f"normal_: std must not be negative, not {std}.")
    return _start(tensor, NormalRows(mean=float(mean), std=float(std)))


def trunc_normal_(
    tensor: Weight, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Weight:
    """Normal, but only from `a` to `b`, which are values and not multiples of `std`."""
    if not (0 < std < math.inf and a < b and math.isfinite(mean)):
        raise ValueError(
            f"trunc_normal_ needs a finite mean, a positive std and a < b, not {mean=}, {std=}, "
            f"{a=} and {b=}."
        )
    rows = TruncatedRows(mean=float(mean), std=float(std), low=float(a), high=float(b))
    return _start(tensor, rows)


def xavier_uniform_(tensor: Weight, gain: float = 1.0) -> Weight:
    """Uniform, with a variance of `2 * gain ** 2 / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound)


def xavier_normal_(tensor: Weight, gain: float = 1.0) -> Weight:
    """Normal, with a variance of `2 * gain ** 2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0, _xavier_std(tensor, gain))


def kaiming_uniform_(
    tensor: Weight, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Weight:
    """Uniform, with a variance of `calculate_gain(nonlinearity, a) ** 2 / fan`."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound)


def kaiming_normal_(
    tensor: Weight, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Weight:
    """Normal, with a variance of `calculate_gain(nonlinearity, a) ** 2 / fan`."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity))


def orthogonal_(tensor: Weight, gain: float = 1) -> Weight:
    """Orthonormal rows, or columns if those are fewer, times `gain`. Later axes count as one."""
    _require_axes("orthogonal_", tensor, 2)
    return _start(tensor, partial(distributions.orthogonal, float(gain)))


def eye_(tensor: Weight) -> Weight:
    """1 on a matrix's diagonal, and 0 elsewhere."""
    _require_axes("eye_", tensor, 2, 2)
    return _start(tensor, partial(distributions.identity, 1))


def dirac_(tensor: Weight, groups: int = 1) -> Weight:
    """The filters with which a convolution passes on as many of its channels as it can."""
    _require_axes("dirac_", tensor, 3, 5)
    if groups < 1 or len(tensor) % groups:
        raise ValueError(f"dirac_: groups={groups} must divide the {len(tensor)} filters.")
    return _start(tensor, partial(distributions.identity, groups))


def _xavier_std(weight: Weight, gain: float) -> float:
    return abs(gain) * math.sqrt(2 / sum(_fans(weight).values()))


def _kaiming_std(weight: Weight, slope: float, mode: str, nonlinearity: str) -> float:
    if (fan := _fans(weight).get(mode.lower())) is None:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}.")
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan)


def _fans(weight: Weight) -> dict[str, int]:
    _require_axes("A fan", weight, 2)
    outputs, inputs, *window = (max(size, 1) for size in weight.shape)
    return {"fan_in": inputs * math.prod(window), "fan_out": outputs * math.prod(window)}


def _require_axes(subject: str, weight: Weight, least: int, most: int | None = None) -> None:
    _require_weight(weight)
    if not least <= weight.ndim <= (most or weight.ndim):
        wanted = least if least == most else f"{least} to {most}" if most else f"{least} or more"
        raise ValueError(f"{subject} needs a weight with {wanted} axes, not shape {weight.shape}.")


def _require_weight(weight: object) -> None:
    if not isinstance(weight, Weight):
        raise TypeError(
            f"nn.init takes a tapes.Weight, not {type(weight).__name__}. Pass layer.weight itself, "
            "not its .data or a slice; wrap an array in tapes.Weight; or assign to weight.data."
        )
    if isinstance(weight, KeyedTable):
        raise TypeError("nn.init cannot set a dynamic table's rows. Give its layer std=.")


def _start(weight: Weight, initialiser: Initialiser) -> Weight:
    _require_weight(weight)
    if (scope := active.get()) is not None and (
        scope.is_recording or scope.make_rng is not local_rng
    ):
        raise RuntimeError("nn.init is for building a model. Call it in __init__, not in forward.")
    if isinstance(initialiser, RowInitialiser):
        padding = getattr(weight._initialiser, "zero_row", None)
        initialiser = dataclasses.replace(initialiser, zero_row=padding)
    elif isinstance(weight, Table):
        raise TypeError(
            "A sparse table is drawn row by row, and these values need all of it at once. "
            "Choose others, or build the layer with sparse=False."
        )
    weight._restart(initialiser)
    return weight
