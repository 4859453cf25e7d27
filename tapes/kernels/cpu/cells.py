"""Recurrent cells, for 16 units of one row. This module imports Numba, so import it late.

Gates lie a `gap` of bytes apart. `saved` has four lines: the hidden state's share of each gate,
which a cell replaces with what its backward pass needs.
"""

from typing import Any

from tapes.devices.formulas import vectorized
from tapes.devices.jit import inlined
from tapes.devices.simd import fma, load, splat, store, vmax
from tapes.kernels import exponentials, masks
from tapes.kernels.cpu.vectors import LINE, load_up_to, store_up_to

KINDS = "tanh", "relu", "gru", "lstm"
TANH, RELU, GRU, LSTM = range(len(KINDS))

_sigmoid, _tanh = vectorized(exponentials.sigmoid.plain), vectorized(exponentials.tanh.plain)
_sigmoid_delta = vectorized(exponentials.sigmoid_delta.plain)
_tanh_delta = vectorized(exponentials.tanh_delta.plain)
_relu_delta = vectorized(masks.where_positive.plain)


@inlined
def elman(kind: int, inputs: int, hidden: int, count: int) -> None:
    """Replace the hidden state's share of the one gate with the next hidden state."""
    total = load_up_to(hidden, count) + load_up_to(inputs, count)
    store_up_to(hidden, _tanh(total) if kind == TANH else vmax(total, splat(0)), count)


@inlined
def elman_delta(kind: int, delta: Any, after: Any) -> Any:
    return _tanh_delta(delta, after) if kind == TANH else _relu_delta(delta, after)


@inlined
def lstm(inputs: int, gap: int, count: int, saved: int, cell: Any) -> tuple[Any, Any]:
    """The next hidden state and cell."""
    input_gate = _sigmoid(load(saved) + load_up_to(inputs, count))
    forget_gate = _sigmoid(load(saved + LINE) + load_up_to(inputs + gap, count))
    candidate = _tanh(load(saved + 2 * LINE) + load_up_to(inputs + 2 * gap, count))
    output_gate = _sigmoid(load(saved + 3 * LINE) + load_up_to(inputs + 3 * gap, count))
    store(saved, input_gate)
    store(saved + LINE, forget_gate)
    store(saved + 2 * LINE, candidate)
    store(saved + 3 * LINE, output_gate)
    cell = fma(forget_gate, cell, input_gate * candidate)
    return output_gate * _tanh(cell), cell


@inlined
def lstm_deltas(
    delta: Any, cell_delta: Any, saved: int, before: Any, after: Any, out: int, gap: int, count: int
) -> Any:
    """Write the gates' deltas. Returns that of the cell `before`, given that of the one `after`."""
    input_gate, forget_gate = load(saved), load(saved + LINE)
    candidate, output_gate = load(saved + 2 * LINE), load(saved + 3 * LINE)
    squashed = _tanh(after)
    cell_delta = cell_delta + _tanh_delta(delta * output_gate, squashed)
    store_up_to(out, _sigmoid_delta(cell_delta * candidate, input_gate), count)
    store_up_to(out + gap, _sigmoid_delta(cell_delta * before, forget_gate), count)
    store_up_to(out + 2 * gap, _tanh_delta(cell_delta * input_gate, candidate), count)
    store_up_to(out + 3 * gap, _sigmoid_delta(delta * squashed, output_gate), count)
    return cell_delta * forget_gate


@inlined
def gru(inputs: int, gap: int, count: int, saved: int, hidden: Any) -> Any:
    """The next hidden state."""
    reset = _sigmoid(load(saved) + load_up_to(inputs, count))
    update = _sigmoid(load(saved + LINE) + load_up_to(inputs + gap, count))
    candidate = _tanh(fma(reset, load(saved + 2 * LINE), load_up_to(inputs + 2 * gap, count)))
    store(saved, reset)
    store(saved + LINE, update)
    store(saved + 3 * LINE, candidate)
    return fma(update, hidden - candidate, candidate)


@inlined
def gru_deltas(
    delta: Any, saved: int, before: Any, of_input: int, of_hidden: int, gap: int, count: int
) -> Any:
    """Write the deltas of both shares of the gates. Returns what goes straight to `before`."""
    reset, update, candidate = load(saved), load(saved + LINE), load(saved + 3 * LINE)
    candidate_delta = _tanh_delta(delta * (1.0 - update), candidate)
    reset_delta = _sigmoid_delta(candidate_delta * load(saved + 2 * LINE), reset)
    update_delta = _sigmoid_delta(delta * (before - candidate), update)
    for out in of_input, of_hidden:
        store_up_to(out, reset_delta, count)
        store_up_to(out + gap, update_delta, count)
    store_up_to(of_input + 2 * gap, candidate_delta, count)
    store_up_to(of_hidden + 2 * gap, candidate_delta * reset, count)
    return delta * update
