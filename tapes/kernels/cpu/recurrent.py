"""A recurrent layer over a whole sequence. This module imports Numba, so import it late.

It packs the sequences, so that padding costs nothing, and cuts the weights into the panels that
`recurrent_loops` multiplies by.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from tapes.devices import Array
from tapes.devices.simd import WIDTH
from tapes.kernels.cpu import recurrent_loops
from tapes.kernels.cpu.cells import GRU, KINDS, LSTM
from tapes.kernels.cpu.maps.layout import transposed
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.cpu.recurrent_loops import PANEL
from tapes.kernels.packing import Packing

_NO_ROWS, _NO_PANELS = np.empty((0, 0), float32), np.empty((0, 0, 0), float32)


class Record(NamedTuple):
    """What the forward pass leaves for the backward one. See `recurrent_loops.Forward`."""

    kind: int
    packing: Packing
    states: Array
    outputs: Array
    memories: Array
    saved: Array


def scan(
    kind: str, packing: Packing, inputs: Array, weights: Any, start: Any, out: Array
) -> Record:
    """Run the cells on `inputs`, the input's share of the gates in packed rows.

    `weights` are the recurrent weight, its bias and the projection. `start` is the hidden state and
    the cell. `out` gets each step's hidden state, and then the last of each of those two.
    """
    (weight, bias, projection), (hidden, cell), code = weights, start, KINDS.index(kind)
    count, units, width = out.shape[1], out.shape[2], weight.shape[1]
    states = outputs = memories = aligned_empty(count + len(inputs), width)
    states[:count] = hidden.reshape(count, width)[packing.order]
    offsets = np.zeros(len(weight), float32) if bias is None else bias
    if code in (GRU, LSTM):
        panels, offsets = transposed(_by_block(weight, units)), _by_block(offsets, units)
        saved = aligned_empty(len(panels), len(inputs), PANEL)
    else:
        panels, offsets, saved = _panels(_transposed(weight)), _panels(offsets[None]), _NO_PANELS
    if code == LSTM:
        memories = aligned_empty(len(states), units)
        memories[:count] = cell.reshape(count, units)[packing.order]
    outer = _NO_PANELS
    if projection is not None:
        outer, outputs = _panels(_transposed(projection)), aligned_empty(len(states), units)
        states[count:] = out[..., width:] = 0
    record = Record(code, packing, states, outputs, memories, saved)
    recurrent_loops.scan((code, packing.starts, inputs, panels, offsets, outer, *record[2:]))
    steps = len(out) - (2 if code == LSTM else 1)
    packing.scatter(states[count:], out[:steps, :, :width])
    out[steps, packing.order, :width] = states[packing.last]
    if code == LSTM:
        out[-1, packing.order] = memories[packing.last]
    return record


def scan_deltas(
    record: Record, delta: Array, weight: Array, projection: Array | None
) -> tuple[Array, Array, Array, Array]:
    """From the delta of `out`: those of the input's and the hidden state's shares of the gates, and
    of the hidden states after each packed row; and one like the end of `out`, for the start.
    """
    kind, packing, states, _, memories, saved = record
    (depth, width), (_, count, units) = weight.shape, delta.shape
    steps = len(delta) - (2 if kind == LSTM else 1)
    given = packing.gather(delta[:steps, :, :width])
    of_input = aligned_empty(len(given), depth)
    of_hidden = aligned_empty(len(given), depth) if kind == GRU else of_input
    carried = aligned_empty(2, count, -(-units // WIDTH) * WIDTH)
    carried[...] = 0
    carried[: len(delta) - steps, :, :units] = delta[steps:, packing.order]
    panels, outer, of_states = _panels(weight), _NO_PANELS, _NO_ROWS
    if projection is not None:
        panels, outer = _panels(projection), panels
        of_states = np.concatenate([np.zeros_like(states[:count]), given])
        of_states[packing.last] += carried[0, :, :width]
        given, carried[0] = of_states[count:], 0
    arrays = given, panels, outer, memories, saved, of_states, of_input, of_hidden, carried
    recurrent_loops.scan_deltas((kind, packing.starts, *arrays))
    if projection is not None:
        carried[0, :, :width] = of_states[:count]
    of_start = np.empty((2, count, units), float32)
    of_start[:, packing.order] = carried[..., :units]
    return of_input, of_hidden, given, of_start


def _transposed(matrix: Array) -> Array:
    return transposed(matrix[None])[0]


def _by_block(weight: Array, units: int) -> Array:
    """The rows of all gates for the first 16 units, then for the next; padded with zeros."""
    by_gate = weight.reshape(len(weight) // units, units, -1)
    gates, _, width = by_gate.shape
    if units % WIDTH:
        by_gate = np.concatenate([by_gate, np.zeros((gates, -units % WIDTH, width), float32)], 1)
    by_block = by_gate.reshape(gates, -1, WIDTH * width).swapaxes(0, 1)
    return np.ascontiguousarray(by_block).reshape(-1, gates * WIDTH, width)


def _panels(matrix: Array) -> Array:
    """The first 64 columns, then the next; padded with zeros."""
    depth, width = matrix.shape
    panels = aligned_empty(-(-width // PANEL), depth, min(-(-width // WIDTH) * WIDTH, PANEL))
    for panel, first in zip(panels, range(0, width, PANEL), strict=True):
        part = matrix[:, first : first + PANEL]
        panel[:, : part.shape[1]], panel[:, part.shape[1] :] = part, 0
    return panels
