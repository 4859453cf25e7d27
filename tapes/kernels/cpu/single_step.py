"""One step of recurrent cells. This module imports Numba, so import it late.

Both shares of the gates are given, so no weight is packed for a single use. `before` is what the
cells remember. `after` has the rows of the hidden state, and then those of an LSTM's cell.
"""

from typing import Any

import numpy as np
from numpy import float32

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, store
from tapes.kernels.cpu import cells
from tapes.kernels.cpu.cells import GRU, KINDS, LSTM
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, LINE, address_of, load_up_to, store_up_to

_GRAIN = 1 << 12  # units
_ROWS = any_c_array(2)


def step(kind: str, from_input: Array, from_hidden: Array, before: Array) -> tuple[Array, Array]:
    """`after`, and the saved gates. `from_hidden` is used up."""
    rows, units = before.shape
    after = saved = from_hidden
    if kind in ("gru", "lstm"):
        after = np.empty((2 * rows if kind == "lstm" else rows, units), float32)
        saved = np.empty((rows, -(-units // WIDTH) * 4 * WIDTH), float32)
    _step(KINDS.index(kind), (from_input, from_hidden, before, after, saved))
    return after, saved


def step_deltas(
    kind: str, gates: int, delta: Array, before: Array, after: Array, saved: Array
) -> tuple[Array, Array, Array]:
    """The deltas of the two shares, and what reaches `before` other than through its share."""
    rows, units = before.shape
    of_input, of_before = np.empty((rows, gates * units), float32), np.zeros((rows, units), float32)
    deltas = of_input, np.empty_like(of_input) if kind == "gru" else of_input, of_before
    _step_deltas(KINDS.index(kind), (delta, before, after, saved, *deltas))
    return deltas


@inlined
def _at(matrix: Array, row: int, column: int) -> Any:
    return address_of(matrix) + (row * matrix.shape[1] + column) * FLOAT


@inlined
def _step_rows(first: int, last: int, kind: int, arrays: Any) -> None:
    from_input, from_hidden, before, after, saved = arrays
    rows, units = before.shape
    for i in range(first, last):
        for j in range(0, units, WIDTH):
            given, own, count = _at(from_input, i, j), _at(saved, i, 4 * j), units - j
            if kind != GRU and kind != LSTM:
                cells.elman(kind, given, _at(after, i, j), count)
                continue
            for gate in range(4 if kind == LSTM else 3):
                store(own + gate * LINE, load_up_to(_at(from_hidden, i, gate * units + j), count))
            memory = load_up_to(_at(before, i, j), count)
            if kind == LSTM:
                hidden, cell = cells.lstm(given, units * FLOAT, count, own, memory)
                store_up_to(_at(after, rows + i, j), cell, count)
            else:
                hidden = cells.gru(given, units * FLOAT, count, own, memory)
            store_up_to(_at(after, i, j), hidden, count)


@kernel(signature=f"void(int64, Tuple(({f'{_ROWS}, ' * 5})))")
def _step(kind: int, arrays: Any) -> None:
    rows, units = arrays[2].shape
    parallel_for(_step_rows, rows, _GRAIN // units + 1, (kind, arrays))


@inlined
def _step_rows_back(first: int, last: int, kind: int, arrays: Any) -> None:
    delta, before, after, saved, of_input, of_hidden, of_before = arrays
    (rows, units), gap = before.shape, before.shape[1] * FLOAT
    for i in range(first, last):
        for j in range(0, units, WIDTH):
            own, out, count = _at(saved, i, 4 * j), _at(of_input, i, j), units - j
            given, memory = (
                load_up_to(_at(delta, i, j), count),
                load_up_to(_at(before, i, j), count),
            )
            if kind == LSTM:
                of_cell = load_up_to(_at(delta, rows + i, j), count)
                cell = load_up_to(_at(after, rows + i, j), count)
                back = cells.lstm_deltas(given, of_cell, own, memory, cell, out, gap, count)
                store_up_to(_at(of_before, i, j), back, count)
            elif kind == GRU:
                back = cells.gru_deltas(given, own, memory, out, _at(of_hidden, i, j), gap, count)
                store_up_to(_at(of_before, i, j), back, count)
            else:
                hidden = load_up_to(_at(after, i, j), count)
                store_up_to(out, cells.elman_delta(kind, given, hidden), count)


@kernel(signature=f"void(int64, Tuple(({f'{_ROWS}, ' * 7})))")
def _step_deltas(kind: int, arrays: Any) -> None:
    rows, units = arrays[1].shape
    parallel_for(_step_rows_back, rows, _GRAIN // units + 1, (kind, arrays))
