"""The steps of a recurrent layer, over packed rows. This module imports Numba, so import it late.

Each step multiplies by one panel of the weight at a time, and runs those units' cells while their
gates are in L1. Threads share the sequences, and then never meet; or, if the weight is large, each
step's panels, so that each keeps its part in cache.
"""

from typing import Any, NamedTuple

from numpy import int64

from tapes.devices import Array
from tapes.devices.jit import inlined, kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.simd import WIDTH, load, splat, store
from tapes.kernels.cpu import cells
from tapes.kernels.cpu.cells import GRU, LSTM
from tapes.kernels.cpu.gemm import NO_FLOOR, MatrixTuple, gemm, submatrix, workspace
from tapes.kernels.cpu.operands import any_c_array
from tapes.kernels.cpu.vectors import FLOAT, LINE, address_of, load_up_to, store_up_to

PANEL = 4 * WIDTH  # columns: the four gates of 16 units, or else 64 units
_DEPTH = 128  # rows of a panel that the GEMM reads in place
_LARGE = 1 << 17  # elements of a weight that takes too much of L2
_LEAST_ROWS, _GRAIN = 4, 1 << 19  # for a thread; in multiplications


class Forward(NamedTuple):
    """`starts` are a `Packing`'s. Arrays of states begin with a row for each sequence's start."""

    kind: int
    starts: Array
    inputs: Array  # the input's share of the gates
    panels: Array  # of the recurrent weight
    offsets: Array  # of its bias
    outer: Array  # the panels of the projection, if there is one
    states: Array  # the hidden states; with a projection, zeros to add to
    outputs: Array  # the same, before the projection
    memories: Array  # an LSTM's cells, or else the hidden states again
    saved: Array  # (panels, packed rows, four lines): see `cells`


class Backward(NamedTuple):
    """With a projection, its panels lead to the cells, and the recurrent weight's are `outer`."""

    kind: int
    starts: Array
    delta: Array  # of the hidden state after each packed row
    panels: Array
    outer: Array
    memories: Array
    saved: Array
    of_states: Array  # with a projection, it stands in for `delta`, and is added to
    of_input: Array  # the deltas of the two shares of the gates, which differ only in a GRU
    of_hidden: Array
    carried: Array  # (2, sequences, units): the deltas of the cells' outputs and memories


class Span(NamedTuple):
    """A thread's sequences in one step. The first of them has these rows."""

    sequence: int
    packed: int
    before: int  # among the states
    after: int
    rows: int  # how many are still running; it may be negative


def _signature(*ranks: int) -> str:
    arrays = ", ".join([any_c_array(1, "int64"), *map(any_c_array, ranks)])
    return f"void(Tuple((int64, {arrays})))"


@inlined
def _span(starts: Array, step: int, first: int, last: int) -> Span:
    after, rows = starts[step + 1] + first, min(starts[step + 2] - starts[step + 1], last) - first
    return Span(first, after - starts[1], starts[step] + first, after, rows if step >= 0 else 0)


@inlined
def _rows(matrix: Array, row: int) -> MatrixTuple:
    return address_of(matrix) + row * matrix.strides[0], matrix.strides[0], int64(FLOAT)


@inlined
def _rows_of(stack: Array, number: int, row: int) -> MatrixTuple:
    apart, down, _ = stack.strides
    return address_of(stack) + number * apart + row * down, down, int64(FLOAT)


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
    for k in range(0, depth if rows > 0 else 0, _DEPTH):
        a, b, size = submatrix(left, 0, k), submatrix(panel, k, 0), min(_DEPTH, depth - k)
        gemm(a, b, out if k else addend, NO_FLOOR, out, (rows, size, columns), scratch)


@inlined
def _add_product(
    first: int, last: int, left: MatrixTuple, panels: Array, total: Array, top: int, rows: int
) -> None:
    memory, scratch, _ = workspace()
    for number in range(first, last):
        out = submatrix(_rows(total, top), 0, number * PANEL)
        shape = rows, panels.shape[1], min(PANEL, total.shape[1] - number * PANEL)
        _multiply(left, _rows_of(panels, number, 0), out, out, shape, scratch)
    memory[0] = 0  # Numba would free it after its last use


@inlined
def _is_large(work: Any) -> Any:
    return work.panels.size + work.outer.size >= _LARGE


@inlined
def _sequence_grain(work: Any) -> Any:
    steps, size = len(work.starts) - 3, work.panels.size + work.outer.size
    return work.starts[1] if _is_large(work) else max(_LEAST_ROWS, _GRAIN // (steps * size))


@inlined
def _panel_grain(work: Any, panels: Array) -> Any:
    size = work.starts[1] * panels.size
    return _GRAIN * len(panels) // size + 1 if _is_large(work) else len(panels)


@inlined
def _gated_cells(work: Forward, span: Span, block: int) -> None:
    units = work.outputs.shape[1]
    at, gap, count = block * LINE, units * FLOAT, units - block * WIDTH
    for i in range(span.rows):
        given = _rows(work.inputs, span.packed + i)[0] + at
        own = _rows_of(work.saved, block, span.packed + i)[0]
        before = load_up_to(_rows(work.memories, span.before + i)[0] + at, count)
        if work.kind == LSTM:
            after, cell = cells.lstm(given, gap, count, own, before)
            store_up_to(_rows(work.memories, span.after + i)[0] + at, cell, count)
        else:
            after = cells.gru(given, gap, count, own, before)
        store_up_to(_rows(work.outputs, span.after + i)[0] + at, after, count)


@inlined
def _elman_cells(work: Forward, span: Span, left: int, right: int) -> None:
    for i in range(span.rows):
        given, own = _rows(work.inputs, span.packed + i)[0], _rows(work.states, span.after + i)[0]
        for j in range(left, right, WIDTH):
            cells.elman(work.kind, given + j * FLOAT, own + j * FLOAT, right - j)


@inlined
def _step(first: int, last: int, work: Forward, span: Span) -> None:
    (_, width, columns), (memory, scratch, _) = work.panels.shape, workspace()
    is_gated = work.kind == LSTM or work.kind == GRU
    for block in range(first, last):
        out, left = _rows_of(work.saved, block, span.packed), block * PANEL
        if not is_gated:
            out, columns = (
                submatrix(_rows(work.states, span.after), 0, left),
                min(PANEL, width - left),
            )
        bias = _rows_of(work.offsets, block, 0)[0], int64(0), int64(FLOAT)
        hidden, panel = _rows(work.states, span.before), _rows_of(work.panels, block, 0)
        _multiply(hidden, panel, bias, out, (span.rows, width, columns), scratch)
        if is_gated:
            _gated_cells(work, span, block)
        else:
            _elman_cells(work, span, left, left + columns)
    memory[0] = 0


@inlined
def _scan_sequences(first: int, last: int, work: Forward) -> None:
    for step in range(len(work.starts) - 3):
        span = _span(work.starts, step, first, last)
        parallel_for(_step, len(work.panels), _panel_grain(work, work.panels), (work, span))
        if work.outer.size:
            factors = _rows(work.outputs, span.after), work.outer
            arguments = *factors, work.states, span.after, span.rows
            parallel_for(_add_product, len(work.outer), _panel_grain(work, work.outer), arguments)


@kernel(signature=_signature(2, 3, 3, 3, 2, 2, 2, 3))
def scan(fields: Any) -> None:
    """Run all steps of a `Forward`, whose fields come in a plain tuple."""
    work = Forward(*fields)
    parallel_for(_scan_sequences, work.starts[1], _sequence_grain(work), (work,))


@inlined
def _cell_deltas(work: Backward, span: Span, i: int, unit: int) -> None:
    """For 16 units of a span's row `i`."""
    units, row = work.memories.shape[1], span.packed + i
    at, gap, count = unit * FLOAT, units * FLOAT, units - unit
    through = _rows_of(work.carried, 0, span.sequence + i)[0] + at
    given, out = load(through), _rows(work.of_input, row)[0] + at
    if not work.outer.size:
        given = given + load_up_to(_rows(work.delta, row)[0] + at, count)
    own = _rows_of(work.saved, unit // WIDTH, row)[0]
    before = load_up_to(_rows(work.memories, span.before + i)[0] + at, count)
    if work.kind == GRU:
        other = _rows(work.of_hidden, row)[0] + at
        store(through, cells.gru_deltas(given, own, before, out, other, gap, count))
        return
    after = load_up_to(_rows(work.memories, span.after + i)[0] + at, count)
    if work.kind == LSTM:
        cell = _rows_of(work.carried, 1, span.sequence + i)[0] + at
        store(cell, cells.lstm_deltas(given, load(cell), own, before, after, out, gap, count))
    else:
        store_up_to(out, cells.elman_delta(work.kind, given, after), count)
    store(through, splat(0))


@inlined
def _step_back(
    first: int, last: int, work: Backward, span: Span, later: MatrixTuple, rows: int
) -> None:
    """From `rows` of `later` deltas to those of the span's gates."""
    memory, scratch, _ = workspace()
    for number in range(first, last):
        left = number * PANEL
        total = submatrix(_rows_of(work.carried, 0, span.sequence), 0, left)
        shape = rows, work.panels.shape[1], min(PANEL, work.carried.shape[2] - left)
        _multiply(later, _rows_of(work.panels, number, 0), total, total, shape, scratch)
        for i in range(span.rows):
            for unit in range(left, left + shape[2], WIDTH):
                _cell_deltas(work, span, i, unit)
    memory[0] = 0


@inlined
def _scan_sequences_back(first: int, last: int, work: Backward) -> None:
    for step in range(len(work.starts) - 4, -2, -1):  # step -1 has no rows, and is the start
        span, ahead = (
            _span(work.starts, step, first, last),
            _span(work.starts, step + 1, first, last),
        )
        later, rows = _rows(work.of_hidden, ahead.packed), ahead.rows
        if work.outer.size:
            arguments = later, work.outer, work.of_states, ahead.before, rows
            parallel_for(_add_product, len(work.outer), _panel_grain(work, work.outer), arguments)
            later, rows = _rows(work.of_states, span.after), span.rows
        grain = _panel_grain(work, work.panels)
        parallel_for(_step_back, len(work.panels), grain, (work, span, later, rows))


@kernel(signature=_signature(2, 3, 3, 2, 3, 2, 2, 2, 3))
def scan_deltas(fields: Any) -> None:
    """Run all steps of a `Backward`, whose fields come in a plain tuple."""
    work = Backward(*fields)
    parallel_for(_scan_sequences_back, work.starts[1], _sequence_grain(work), (work,))
