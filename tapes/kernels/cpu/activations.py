"""One loop for all the activations' formulas. This module imports Numba, so import it late."""

import inspect
from typing import Any

from numpy import float32

from tapes.devices import Array
from tapes.devices.formulas import Formula, one_of
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, address_of, keep_zeros, load_up_to, store_up_to
from tapes.kernels.exponentials import ACTIVATIONS, SLOPES

_IN, _OUT = any_c_array(1), "float32[::1]"
_GRAIN = 1 << 10  # vectors


def _on_common_operands(formula: Formula) -> Formula:
    """A formula of `([delta,] x[, setting])`, as one that takes all three and gives a tuple."""
    names = list(inspect.signature(formula).parameters)

    def adapted(delta: Any, x: Any, setting: Any) -> tuple[Any, ...]:
        if names[0] == "delta":
            return (keep_zeros(formula(*(delta, x, setting)[: len(names)]), delta),)
        results = formula(*(x, setting)[: len(names)])
        return results if isinstance(results, tuple) else (results,)

    return adapted


_formula = one_of([_on_common_operands(each.plain) for each in ACTIVATIONS + SLOPES], results=2)


@inlined
def _map_range(
    first: int,
    last: int,
    number: int,
    delta: Array,
    x: Array,
    setting: float32,
    out: Array,
    second: Array,
) -> None:
    # Vectors start where the cache lines of `out` do, so the first may be short.
    skew = address_of(out) // FLOAT % WIDTH
    for stop in range((first + 1) * WIDTH - skew, (last + 1) * WIDTH - skew, WIDTH):
        i = max(stop - WIDTH, 0)
        at, count = i * FLOAT, min(stop, len(x)) - i
        value = load_up_to(address_of(x) + at, count)
        given = load_up_to(address_of(delta) + at, count) if len(delta) else value
        results = _formula(number, given, value, setting)
        store_up_to(address_of(out) + at, results[0], count)
        if len(second):
            store_up_to(address_of(second) + at, results[1], count)


@kernel(signature=f"void(int64, {_IN}, {_IN}, float32, {_OUT}, {_OUT})")
def map_formula(
    number: int, delta: Array, x: Array, setting: float32, out: Array, second: Array
) -> None:
    """Apply the formula with that number. `delta`, and `second` for a result, may be empty."""
    vectors = (address_of(out) // FLOAT % WIDTH + len(x) + WIDTH - 1) // WIDTH
    parallel_for(_map_range, vectors, _GRAIN, (number, delta, x, setting, out, second))
