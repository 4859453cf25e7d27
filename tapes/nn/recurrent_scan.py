"""The op that runs one recurrent layer in one direction, over `(steps, ..., features)`."""

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, value_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.devices import Array, on_host
from tapes.kernels.cpu.late import LateModule, suits_kernels
from tapes.kernels.packing import packing_of
from tapes.kernels.products import affine, product
from tapes.nn.dense import linear
from tapes.nn.recurrent_cells import GATES, State, advance, weight_deltas
from tapes.nn.utils.rnn import is_within

WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr"

_kernels = LateModule("recurrent")
_LEAST_SIZE = 1 << 10  # of all steps' gates, for Numba to pay


def scan(
    kind: str, x: Any, weights: list[Any], start: State, lengths: Any, backwards: bool
) -> tuple[Any, State]:
    """Every step's hidden state, and the last state. `weights` are as in `WEIGHTS`, or None.

    With `lengths`, each sequence stops at its own end, or starts there if `backwards`.
    """
    steps, (depth, width) = len(x), weights[1].shape
    fuses = on_host(value_of(x)) and math.prod(x.shape[:-1]) * depth >= _LEAST_SIZE
    fuses = fuses and suits_kernels(1, *arrays_of(*weights))
    operands = x, *weights, *(*start, None)[:2], lengths
    stack = (_scan if fuses else _scan_decomposed)(*operands, kind=kind, backwards=backwards)
    cell = [stack[steps + 1]] if kind == "lstm" else []
    return stack[:steps, ..., :width], (stack[steps, ..., :width], *cell)


@defines(arrays_of, residuals=["rows", "record"])
def _scan(
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Array | None,
    bias_hh: Array | None,
    weight_hr: Array | None,
    hidden: Array,
    cell: Array | None,
    lengths: Array | None,
    *,
    kind: str,
    backwards: bool,
) -> tuple[Any, ...]:
    """A stack of each step's hidden state, the last one, and an LSTM's last cell.

    Hidden states that `weight_hr` has made narrower than the cell are followed by zeros.
    """
    steps, count, units = len(x), math.prod(x.shape[1:-1]), len(weight_hh) // GATES[kind]
    packing = packing_of(steps, count, lengths, backwards)
    rows = packing.gather(x).astype(np.float32, copy=False)
    stack = np.empty((steps + (1 if cell is None else 2), count, units), np.float32)
    inputs, weights = affine(rows, weight_ih.T, bias_ih), (weight_hh, bias_hh, weight_hr)
    record = _kernels.scan(kind, packing, inputs, weights, (hidden, cell), stack)
    return stack.reshape(-1, *x.shape[1:-1], units), rows, record


@_scan.joint_backward
def _scan_backward(
    delta: Array,
    weight_ih: Array,
    weight_hh: Array,
    weight_hr: Array | None,
    rows: Array,
    record: Any,
    x_shape: tuple[int, ...],
) -> tuple[Any, ...]:
    packing, (_, *batch, units) = record.packing, delta.shape
    delta = delta.reshape(len(delta), -1, units)
    of_input, of_hidden, of_states, of_start = _kernels.scan_deltas(
        record, delta, weight_hh, weight_hr
    )

    def x_delta(_: Array | None) -> Array:
        padded = np.empty((x_shape[0], delta.shape[1], x_shape[-1]), np.float32)
        packing.scatter(product(of_input, weight_ih), padded)
        return padded.reshape(x_shape)

    hidden, cell = of_start.reshape(2, *batch, units)
    return (
        Into(x_delta),
        *weight_deltas(of_input, of_hidden, rows, record.states[packing.before]),
        Into(lambda out: product(of_states.T, record.outputs[delta.shape[1] :], out)),
        hidden[..., : weight_hh.shape[1]],
        cell,
        None,
    )


@_scan.decomposed
def _scan_decomposed(x: Any, *operands: Any, kind: str, backwards: bool) -> Any:
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr, hidden, cell, lengths = operands
    order = slice(None, None, -1 if backwards else 1)
    if lengths is not None:
        is_running = is_within(lengths, x)
        x, is_running = np.where(is_running, x, 0), is_running[order]
    inputs = linear(x[order] if backwards else x, weight_ih, bias_ih)
    state: State = (hidden,) if cell is None else (hidden, cell)
    outputs = []
    for step in range(len(x)):
        after = advance(kind, inputs[step], linear(state[0], weight_hh, bias_hh), state[-1])
        if weight_hr is not None:
            after = linear(after[0], weight_hr), after[1]
        if lengths is None:
            state, output = after, after[0]
        else:
            runs = is_running[step]
            state = tuple(np.where(runs, *pair) for pair in zip(after, state, strict=True))
            output = np.where(runs, after[0], 0)
        outputs.append(output)
    if weight_hr is None:
        return np.stack([*outputs[order], *state])
    margins = [*[(0, 0)] * (x.ndim - 1), (0, weight_hr.shape[1] - len(weight_hr))]
    return np.concatenate([np.pad(np.stack([*outputs[order], state[0]]), margins), state[1][None]])
