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
from tapes.kernels.cpu.vectors import (
    FLOAT,
    address_of,
    keep_zeros,
    line_start,
    load_up_to,
    store_up_to,
)
from tapes.kernels.exponentials import FORMULAS

_IN, _OUT = any_c_array(1), "float32[::1]"
_GRAIN = 1 << 14  # elements


def _on_common_operands(formula: Formula) -> Formula:
    """A formula of `([delta or target,] x[, setting])`, made to take all and give a tuple."""
    names = list(inspect.signature(formula).parameters)

    def adapted(delta: Any, x: Any, setting: Any) -> tuple[Any, ...]:
        operands = (x, setting) if names[0] == "x" else (delta, x, setting)
        results = formula(*operands[: len(names)])
        if names[0] == "delta":
            results = keep_zeros(results, delta)
        return results if isinstance(results, tuple) else (results,)

    return adapted


_formula = one_of([_on_common_operands(each.plain) for each in FORMULAS], results=2)


@kernel(no_cpython_wrapper=True)
def _map(start: int, stop: int, number: int, setting: float32, arrays: Any) -> None:
    delta, x, out, second = arrays
    for i in range(start, stop, WIDTH):
        at, count = i * FLOAT, stop - i
        value = load_up_to(address_of(x) + at, count)
        given = load_up_to(address_of(delta) + at, count) if len(delta) else value
        results = _formula(number, given, value, setting)
        store_up_to(address_of(out) + at, results[0], count)
        if len(second):
            store_up_to(address_of(second) + at, results[1], count)


@inlined
def _map_range(first: int, last: int, number: int, setting: float32, arrays: Any) -> None:
    middle = line_start(arrays[2], first, last)
    _map(first, middle, number, setting, arrays)
    _map(middle, last, number, setting, arrays)


@kernel(signature=f"void(int64, {_IN}, {_IN}, float32, {_OUT}, {_OUT})")
def map_formula(
    number: int, delta: Array, x: Array, setting: float32, out: Array, second: Array
) -> None:
    """Apply the formula with that number. `delta`, and `second` for a result, may be empty."""
    parallel_for(_map_range, len(x), _GRAIN, (number, setting, (delta, x, out, second)))
