"""Layer and RMS norm, which normalise a matrix's rows; adding to rows, and summing them."""

from tapes.devices import Array, array_module
from tapes.kernels.routine import Routine

Arrays = tuple[Array, Array, Array]


@Routine
def normalize_rows(x: Array, weight: Array, bias: Array, eps: float, center: bool) -> Arrays:
    """`(x - mean) * scale * weight + bias`, with `mean` (0 unless `center`) and `scale`."""
    xp = array_module(x)
    mean = x.mean(axis=1) if center else xp.zeros(len(x), x.dtype)
    centered = x - mean[:, None]
    scale = 1 / xp.sqrt((centered * centered).mean(axis=1) + eps)
    return centered * scale[:, None] * weight + bias, mean, scale


@Routine
def normalize_rows_deltas(
    x: Array, weight: Array, mean: Array, scale: Array, delta: Array, center: bool
) -> Arrays:
    """The deltas of `normalize_rows`'s `x`, `weight` and `bias`."""
    normal = (x - mean[:, None]) * scale[:, None]
    normal_delta = delta * weight
    x_delta = normal_delta - normal * (normal_delta * normal).mean(axis=1, keepdims=True)
    if center:
        x_delta -= normal_delta.mean(axis=1, keepdims=True)
    return x_delta * scale[:, None], (delta * normal).sum(axis=0), delta.sum(axis=0)


@Routine
def add_to_rows(x: Array, row: Array) -> Array:
    """`x += row`, for a C-contiguous `x` whose last axes have the shape of `row`."""
    x += row
    return x


@Routine
def sum_of_rows(x: Array, out: Array | None = None) -> Array:
    """The sum down each column, in a C-contiguous `out` if that has the same dtype."""
    return x.sum(axis=0, out=out)
