"""What layers share: weights that are drawn when first needed, and checks of their arguments."""

import math
import numbers
from functools import partial
from typing import Any

import numpy as np

from tapes.core.dispatch import UNWRAPPED, array_of, arrays_of, is_complex, value_of
from tapes.core.weight import Weight
from tapes.devices import Array, array_module, to_device


def uniform(shape: tuple[int, ...], fan: float, dtype: Any) -> Weight:
    """A weight uniform within `1 / sqrt(fan)` of zero."""
    return Weight.lazy(shape, partial(_draw_uniform, 1 / math.sqrt(fan)), dtype)


def constant(shape: tuple[int, ...], value: float, dtype: Any) -> Weight:
    """A weight that starts with one value throughout."""
    return Weight.lazy(shape, partial(_fill, value), dtype)


def _draw_uniform(bound: float, rng: np.random.Generator, shape: Any, dtype: Any) -> Array:
    values = rng.random(shape, np.result_type(dtype, np.float32))
    values -= 0.5
    values *= 2 * bound
    return values


def _fill(value: float, rng: np.random.Generator, shape: Any, dtype: Any) -> Array:
    return np.full(shape, value, dtype)


def as_operand(input: Any) -> Any:
    """A tape or a weight as it is, and anything else as an array."""
    return input if isinstance(input, UNWRAPPED) else array_of(input)


def require_real(layer: str, input: Any) -> None:
    """Refuse complex values, of which a cast would drop the imaginary part."""
    if is_complex(input):
        raise TypeError(
            f"{layer} takes real numbers, not complex ones. Give it z.real and z.imag, or abs(z)."
        )


def reals_of(input: Any, *others: Any) -> list[Array]:
    """`arrays_of` for an activation, whose formula is for a real input."""
    arrays = arrays_of(input, *others)
    require_real("An activation", arrays[0])
    return arrays


def floats_like(input: Any, other: Any) -> Any:
    """`other` in the input's float dtype and on its device: float64 targets keep float32."""
    require_real("A loss", other)
    model = array_of(input)
    dtype = model.dtype if model.dtype.kind == "f" else np.dtype(np.float64)
    if value_of(other) is not other:
        return other if other.dtype == dtype else other.astype(dtype)
    return to_device(other, array_module(model, other)).astype(dtype, copy=False)


def shape_error(layer: str, shape: tuple[int, ...], weight: Any, advice: str) -> ValueError:
    """The error for an input whose shape does not fit a layer's weight."""
    name = getattr(weight, "name", "")
    return ValueError(
        f"{layer}: an input of shape {shape} does not fit the weight "
        f"{f'{name!r} ' if name else ''}of shape {np.shape(weight)}. {advice}"
    )


def require_sizes(layer: object, **sizes: Any) -> None:
    """Refuse sizes that are not positive integers."""
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or int(size) < 1:
            raise ValueError(
                f"{type(layer).__name__}: {name} must be a positive integer, not {size!r}."
            )


def require_probability(what: str, value: float) -> float:
    """Refuse a probability outside [0, 1]. Returns a Python float, which keeps float32."""
    if not 0 <= value <= 1:
        raise ValueError(f"{what} must be from 0 to 1, not {value}.")
    return float(value)
