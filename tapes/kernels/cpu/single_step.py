"""One step of an LSTM's or a GRU's cells. This module imports Numba, so import it late.

Both shares of the gates are given, so no weight is packed for a single use. `before` is what the
cells remember, and `after` stacks the hidden state and, for an LSTM, the cell.
"""

from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, store
from tapes.kernels.cpu import cells
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, LINE, address_of, load_up_to, store_up_to

_GRAIN = 1 << 12  # units
_ROWS, _STACK = any_c_array(2), any_c_array(3)


def step(from_input: Array, from_hidden: Array, before: Array) -> tuple[Array, Array]:
    """`after`, and the saved gates."""
    rows, units = before.shape
    after = np.empty((2 if from_input.shape[1] == 4 * units else 1, rows, units), np.float32)
    saved = np.empty((rows, -(-units // WIDTH), 4 * WIDTH), np.float32)
    _step(*map(np.ascontiguousarray, (from_input, from_hidden, before)), after, saved)
    return after, saved


def step_deltas(delta: Array, before: Array, after: Array, saved: Array) -> tuple[Array, ...]:
    """The deltas of the two shares and of `before`."""
    (rows, units), is_lstm = before.shape, len(after) == 2
    of_input = np.empty((rows, (4 if is_lstm else 3) * units), np.float32)
    deltas = of_input, of_input if is_lstm else np.empty_like(of_input), np.empty_like(after[0])
    _step_deltas(np.ascontiguousarray(delta), np.ascontiguousarray(before), after, saved, *deltas)
    return deltas


@inlined
def _at(array: Array, row: int, unit: int) -> Any:
    """The rows of a stack count on from one matrix to the next."""
    return address_of(array) + (row * array.shape[-1] + unit) * FLOAT


@inlined
def _step_rows(first: int, last: int, arrays: Any) -> None:
    from_input, from_hidden, before, after, saved = arrays
    (rows, units), is_lstm = before.shape, len(after) == 2
    for i in range(first, last):
        for j in range(0, units, WIDTH):
            own, count = _at(saved, i * saved.shape[1] + j // WIDTH, 0), units - j
            for gate in range(4 if is_lstm else 3):
                store(own + gate * LINE, load_up_to(_at(from_hidden, i, gate * units + j), count))
            given, memory = _at(from_input, i, j), load_up_to(_at(before, i, j), count)
            if is_lstm:
                hidden, cell = cells.lstm(given, units * FLOAT, count, own, memory)
                store_up_to(_at(after, rows + i, j), cell, count)
            else:
                hidden = cells.gru(given, units * FLOAT, count, own, memory)
            store_up_to(_at(after, i, j), hidden, count)


@kernel(signature=f"void({_ROWS}, {_ROWS}, {_ROWS}, {_STACK}, {_STACK})")
def _step(from_input: Array, from_hidden: Array, before: Array, after: Array, saved: Array) -> None:
    arrays = from_input, from_hidden, before, after, saved
    parallel_for(_step_rows, len(before), _GRAIN // before.shape[1] + 1, (arrays,))


@inlined
def _step_rows_back(first: int, last: int, arrays: Any) -> None:
    delta, before, after, saved, of_input, of_hidden, of_before = arrays
    (rows, units), gap = before.shape, before.shape[1] * FLOAT
    for i in range(first, last):
        for j in range(0, units, WIDTH):
            own, count = _at(saved, i * saved.shape[1] + j // WIDTH, 0), units - j
            given, out = load_up_to(_at(delta, i, j), count), _at(of_input, i, j)
            memory = load_up_to(_at(before, i, j), count)
            if len(after) == 2:
                of_cell = load_up_to(_at(delta, rows + i, j), count)
                cell = load_up_to(_at(after, rows + i, j), count)
                back = cells.lstm_deltas(given, of_cell, own, memory, cell, out, gap, count)
            else:
                back = cells.gru_deltas(given, own, memory, out, _at(of_hidden, i, j), gap, count)
            store_up_to(_at(of_before, i, j), back, count)


@kernel(signature=f"void({_STACK}, {_ROWS}, {_STACK}, {_STACK}, {_ROWS}, {_ROWS}, {_ROWS})")
def _step_deltas(
    delta: Array,
    before: Array,
    after: Array,
    saved: Array,
    of_input: Array,
    of_hidden: Array,
    of_before: Array,
) -> None:
    arrays = delta, before, after, saved, of_input, of_hidden, of_before
    parallel_for(_step_rows_back, len(before), _GRAIN // before.shape[1] + 1, (arrays,))
