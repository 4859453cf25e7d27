"""LSTM and GRU over a whole sequence. This module imports Numba, so import it late.

The recurrent weight is packed once into panels. Each step multiplies by one panel at a time, and
runs those units' cells while their gates are in L1. Threads share the rows of the batch, and then
never meet; or, if the weight is large, each step's panels, so that each keeps its part in cache.
"""

from typing import Any

import numpy as np
from numpy import float32, int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, load, splat, store
from tapes.kernels.cpu import cells
from tapes.kernels.cpu.gemm import NO_FLOOR, MatrixTuple, gemm, submatrix, workspace
from tapes.kernels.cpu.maps.layout import transposed
from tapes.kernels.cpu.operands import aligned_empty, any_c_array
from tapes.kernels.cpu.vectors import FLOAT, LINE, address_of, load_up_to, store_up_to

_PANEL = 4 * WIDTH  # columns: the four gates of 16 units; or backwards, 64 units
_DEPTH = 128  # rows of a panel that the GEMM reads in place
_LARGE = 1 << 17  # elements of a weight that takes too much of L2
_LEAST_ROWS, _GRAIN = 4, 1 << 19  # for a thread; in multiplications

_IN, _OUT = any_c_array(3), "float32[:, :, ::1]"


def scan(
    inputs: Array, weight: Array, bias: Array | None, hidden: Array, cell: Array | None
) -> tuple[Array, Array, Array]:
    """Run an LSTM or, with no `cell`, a GRU, on the input's share of each step's gates.

    Returns the hidden states from `hidden` on, followed by an LSTM's last cell; what the cells
    remember, which for a GRU is that again; and the gates.
    """
    steps, (depth, units) = len(inputs), weight.shape
    inputs = np.ascontiguousarray(inputs).reshape(steps, -1, depth)
    rows = inputs.shape[1]
    memories = states = aligned_empty(steps + (1 if cell is None else 2), rows, units)
    states[0] = hidden
    if cell is not None:
        memories = aligned_empty(steps + 1, rows, units)
        memories[0] = cell
    saved = aligned_empty(steps, -(-units // WIDTH), rows * _PANEL)
    offsets = _by_block(np.zeros(depth, float32) if bias is None else bias, units)
    _scan(inputs, transposed(_by_block(weight, units)), offsets, states, memories, saved)
    if cell is not None:
        states[-1] = memories[-1]
    return states.reshape(-1, *hidden.shape), memories, saved


def _by_block(weight: Array, units: int) -> Array:
    """The rows of all gates for the first 16 units, then for the next; padded with zeros."""
    by_gate = weight.reshape(len(weight) // units, units, -1)
    gates, _, width = by_gate.shape
    if units % WIDTH:
        by_gate = np.concatenate([by_gate, np.zeros((gates, -units % WIDTH, width), float32)], 1)
    by_block = by_gate.reshape(gates, -1, WIDTH * width).swapaxes(0, 1)
    return np.ascontiguousarray(by_block).reshape(-1, gates * WIDTH, width)


def scan_deltas(delta: Array, weight: Array, memories: Array, saved: Array) -> tuple[Array, ...]:
    """The deltas of the input's and the hidden state's shares of the gates, hidden and cell."""
    (depth, units), steps, rows, shape = (
        weight.shape,
        len(saved),
        memories.shape[1],
        delta.shape[1:],
    )
    delta = np.ascontiguousarray(delta).reshape(-1, rows, units)
    is_lstm, padded = depth == 4 * units, -(-units // WIDTH) * WIDTH
    panels = aligned_empty(-(-units // _PANEL), depth, min(padded, _PANEL))
    for panel, first in zip(panels, range(0, units, _PANEL), strict=True):
        part = weight[:, first : first + _PANEL]
        panel[:, : part.shape[1]], panel[:, part.shape[1] :] = part, 0
    of_input = aligned_empty(steps, rows, depth)
    of_hidden = of_input if is_lstm else aligned_empty(steps, rows, depth)
    carried = aligned_empty(2, rows, padded)
    carried[...] = 0
    if is_lstm:
        carried[1, :, :units] = delta[-1]
    _scan_deltas(delta, panels, memories, saved, of_input, of_hidden, carried)
    return (
        of_input.reshape(steps, *shape[:-1], depth),
        of_hidden,
        (carried[0, :, :units] + delta[0]).reshape(shape),
        carried[1, :, :units].reshape(shape),
    )


@inlined
def _rows_at(array: Array, step: int, row: int) -> MatrixTuple:
    steps, down, _ = array.strides
    return address_of(array) + step * steps + row * down, down, int64(FLOAT)


@inlined
def _multiply(
    left: MatrixTuple,
    panel: MatrixTuple,
    addend: MatrixTuple,
    out: MatrixTuple,
    shape: Any,
    scratch: int,
) -> None:
    rows, depth, columns = shape
    for k in range(0, depth, _DEPTH):
        a, b, size = submatrix(left, 0, k), submatrix(panel, k, 0), min(_DEPTH, depth - k)
        gemm(a, b, out if k else addend, NO_FLOOR, out, (rows, size, columns), scratch)


@inlined
def _grains(panels: Array, steps: int, rows: int) -> tuple[int, int]:
    """The fewest rows, and the fewest panels, for a thread. Only one of the two is shared out."""
    if panels.size >= _LARGE:
        return rows, _GRAIN * len(panels) // (rows * panels.size) + 1
    return max(_LEAST_ROWS, _GRAIN // (steps * panels.size)), len(panels)


@inlined
def _step(first: int, last: int, step: int, top: int, rows: int, arrays: Any) -> None:
    inputs, panels, offsets, states, memories, saved = arrays
    _, units, columns = panels.shape
    gap, (memory, scratch, _) = units * FLOAT, workspace()
    for block in range(first, last):
        gates = _rows_at(saved, step, block)[0] + top * 4 * LINE, int64(4 * LINE), int64(FLOAT)
        bias = _rows_at(offsets, block, 0)[0], int64(0), int64(FLOAT)
        hidden, panel = _rows_at(states, step, top), _rows_at(panels, block, 0)
        _multiply(hidden, panel, bias, gates, (rows, units, columns), scratch)
        at, count = block * LINE, units - block * WIDTH
        for i in range(rows):
            given, own = _rows_at(inputs, step, top + i)[0] + at, gates[0] + i * gates[1]
            before = load_up_to(_rows_at(memories, step, top + i)[0] + at, count)
            if columns == _PANEL:
                after, cell = cells.lstm(given, gap, count, own, before)
                store_up_to(_rows_at(memories, step + 1, top + i)[0] + at, cell, count)
            else:
                after = cells.gru(given, gap, count, own, before)
            store_up_to(_rows_at(states, step + 1, top + i)[0] + at, after, count)
    memory[0] = 0  # Numba would free it after its last use


@inlined
def _scan_rows(first: int, last: int, arrays: Any, grain: int) -> None:
    for step in range(len(arrays[0])):
        parallel_for(_step, len(arrays[1]), grain, (step, first, last - first, arrays))


@kernel(signature=f"void({_IN}, {_IN}, {_IN}, {_OUT}, {_OUT}, {_OUT})")
def _scan(
    inputs: Array, panels: Array, offsets: Array, states: Array, memories: Array, saved: Array
) -> None:
    steps, rows, _ = inputs.shape
    by_rows, by_panels = _grains(panels, steps, rows)
    arrays = inputs, panels, offsets, states, memories, saved
    parallel_for(_scan_rows, rows, by_rows, (arrays, by_panels))


@inlined
def _step_back(first: int, last: int, step: int, top: int, rows: int, arrays: Any) -> None:
    """From the deltas of the next step's gates to those of this one's; at step -1, of the start.

    `carried` holds the delta of the hidden state and, for an LSTM, that of the cell.
    """
    delta, panels, memories, saved, of_input, of_hidden, carried = arrays
    units, depth = delta.shape[2], panels.shape[1]
    gap, (memory, scratch, _) = units * FLOAT, workspace()
    for number in range(first, last):
        left = number * _PANEL
        total = submatrix(_rows_at(carried, 0, top), 0, left)
        columns = min(_PANEL, carried.shape[2] - left)
        if step + 1 < len(saved):
            later, panel = _rows_at(of_hidden, step + 1, top), _rows_at(panels, number, 0)
            _multiply(later, panel, total, total, (rows, depth, columns), scratch)
        for i in range(top, top + rows if step >= 0 else top):
            for j in range(left, left + columns, WIDTH):
                at, count = j * FLOAT, units - j
                own = _rows_at(saved, step, j // WIDTH)[0] + i * 4 * LINE
                through, out = _rows_at(carried, 0, i)[0] + at, _rows_at(of_input, step, i)[0] + at
                given = load(through) + load_up_to(_rows_at(delta, step + 1, i)[0] + at, count)
                before = load_up_to(_rows_at(memories, step, i)[0] + at, count)
                if depth == 4 * units:
                    cell = _rows_at(carried, 1, i)[0] + at
                    after = load_up_to(_rows_at(memories, step + 1, i)[0] + at, count)
                    back = cells.lstm_deltas(given, load(cell), own, before, after, out, gap, count)
                    store(cell, back)
                    store(through, splat(0))
                else:
                    other = _rows_at(of_hidden, step, i)[0] + at
                    store(through, cells.gru_deltas(given, own, before, out, other, gap, count))
    memory[0] = 0


@inlined
def _scan_rows_back(first: int, last: int, arrays: Any, grain: int) -> None:
    for step in range(len(arrays[3]) - 1, -2, -1):
        parallel_for(_step_back, len(arrays[1]), grain, (step, first, last - first, arrays))


@kernel(signature=f"void({_IN}, {_IN}, {_IN}, {_IN}, {_OUT}, {_OUT}, {_OUT})")
def _scan_deltas(
    delta: Array,
    panels: Array,
    memories: Array,
    saved: Array,
    of_input: Array,
    of_hidden: Array,
    carried: Array,
) -> None:
    steps, rows, _ = of_input.shape
    by_rows, by_panels = _grains(panels, steps, rows)
    arrays = delta, panels, memories, saved, of_input, of_hidden, carried
    parallel_for(_scan_rows_back, rows, by_rows, (arrays, by_panels))
