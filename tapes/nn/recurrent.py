"""Recurrent layers."""

from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, value_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.devices import Array, array_module, to_device
from tapes.kernels.cpu.late import LateModule, suits_kernels
from tapes.kernels.moments import sum_of_rows
from tapes.kernels.products import product
from tapes.nn.activations import sigmoid
from tapes.nn.dense import linear
from tapes.nn.module import Module
from tapes.nn.parameters import require_probability, require_sizes, shape_error, uniform
from tapes.nn.regularization import dropout
from tapes.ops.products import as_matrix

State = tuple[Any, ...]  # the hidden state comes first

_kernels = LateModule("recurrent")
_LEAST_SIZE = 1 << 10  # of all steps' gates, for Numba to pay


def _split(gates: Any, count: int) -> list[Any]:
    width = gates.shape[-1] // count
    return [gates[..., i * width : (i + 1) * width] for i in range(count)]


def _lstm_cell(from_input: Any, from_hidden: Any, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = _split(from_input + from_hidden, 4)
    cell = sigmoid(forget_gate) * state[1] + sigmoid(input_gate) * np.tanh(candidate)
    return sigmoid(output_gate) * np.tanh(cell), cell


def _gru_cell(from_input: Any, from_hidden: Any, state: State) -> State:
    new, old = _split(from_input, 3), _split(from_hidden, 3)
    reset, update = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
    candidate = np.tanh(new[2] + reset * old[2])
    return (candidate + update * (state[0] - candidate),)


@defines(arrays_of, residuals=["memories", "saved"])
def _scan(inputs: Array, weight: Array, bias: Array, hidden: Array, cell: Array) -> Any:
    """An LSTM's or, with no `cell`, a GRU's steps, from the input's share of their gates.

    The result is a stack of the hidden states from `hidden` on, and then an LSTM's last cell.
    """
    return _kernels.scan(inputs, weight, bias, hidden, cell)


@_scan.joint_backward
def _scan_backward(
    delta: Array, weight: Array, result: Array, memories: Array, saved: Array
) -> tuple[Any, ...]:
    of_input, of_hidden, *of_start = _kernels.scan_deltas(delta, weight, memories, saved)
    gates, before = as_matrix(of_hidden), as_matrix(result[: len(of_hidden)])
    return (
        of_input,
        Into(lambda out: product(gates.T, before, out)),
        Into(lambda out: sum_of_rows(gates, out)),
        *of_start,
    )


@_scan.decomposed
def _scan_decomposed(inputs: Any, weight: Any, bias: Any, hidden: Any, cell: Any) -> Any:
    step, state = (_gru_cell, (hidden,)) if cell is None else (_lstm_cell, (hidden, cell))
    states = [hidden]
    for time in range(len(inputs)):
        state = step(inputs[time], linear(state[0], weight, bias), state)
        states.append(state[0])
    return np.stack([*states, *state[1:]])


class _Recurrent(Module):
    """Runs a cell over `(L, N, F)`, `(N, L, F)` with `batch_first`, or unbatched `(L, F)`."""

    _gates: int
    _states: int

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        require_sizes(self, input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout = require_probability("dropout", dropout)
        self._directions = ("", "_reverse") if bidirectional else ("",)
        height = self._gates * hidden_size
        for layer in range(num_layers):
            inputs = hidden_size * len(self._directions) if layer else input_size
            shapes = {"weight_ih": (height, inputs), "weight_hh": (height, hidden_size)}
            for direction in self._directions:
                for name, shape in shapes.items():
                    setattr(self, f"{name}_l{layer}{direction}", uniform(shape, hidden_size, dtype))
                for name in "bias_ih", "bias_hh":
                    offset = uniform((height,), hidden_size, dtype) if bias else None
                    setattr(self, f"{name}_l{layer}{direction}", offset)

    def _run(self, x: Any, initial: State | None) -> tuple[Any, State]:
        name, shape = type(self).__name__, x.shape
        swaps = self.batch_first and x.ndim == 3
        if x.ndim not in (2, 3) or shape[-1] != self.input_size or not shape[int(swaps)]:
            advice = f"It needs 2 or 3 axes, at least one step, and {self.input_size} features."
            raise shape_error(name, shape, self.weight_ih_l0, advice)
        x = np.swapaxes(x, 0, 1) if swaps else x
        wanted = self.num_layers * len(self._directions), *x.shape[1:-1], self.hidden_size
        if initial is not None and [part.shape for part in initial] != [wanted] * self._states:
            raise ValueError(
                f"{name}: an input of shape {shape} needs {self._states} initial state(s) of shape "
                f"{wanted}, not {' and '.join(str(part.shape) for part in initial)}."
            )
        finals: list[State] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training and layer > 0)
            outputs = []
            for direction in self._directions:
                start = None if initial is None else tuple(part[len(finals)] for part in initial)
                output, final = self._pass(x, start, f"l{layer}{direction}", bool(direction))
                outputs.append(output)
                finals.append(final)
            x = np.concatenate(outputs, -1) if self.bidirectional else outputs[0]
        states = tuple(np.stack(parts) for parts in zip(*finals, strict=True))
        return np.swapaxes(x, 0, 1) if swaps else x, states

    def _pass(self, x: Any, start: State | None, suffix: str, backwards: bool) -> tuple[Any, State]:
        """One layer in one direction. The inputs of all steps are projected in one product."""
        inward, recurrent = (
            (getattr(self, f"weight_{kind}_{suffix}"), getattr(self, f"bias_{kind}_{suffix}"))
            for kind in ("ih", "hh")
        )
        projected = linear(x[::-1] if backwards else x, *inward)
        xp, dtype = array_module(array_of(projected)), projected.dtype
        zeros = xp.zeros((*x.shape[1:-1], self.hidden_size), dtype)
        hidden, *cell = (
            (to_device(part, xp) if value_of(part) is part else part).astype(dtype, copy=False)
            for part in start or [zeros] * self._states
        )
        fuses = suits_kernels(_LEAST_SIZE, *arrays_of(projected, *recurrent))
        scan = _scan if fuses else _scan_decomposed
        states, steps = scan(projected, *recurrent, hidden, cell[0] if cell else None), len(x)
        outputs = states[steps:0:-1] if backwards else states[1 : steps + 1]
        return outputs, tuple(states[steps + i] for i in range(self._states))


class LSTM(_Recurrent):
    """Long short-term memory: `c = f * c + i * g` and `h = o * tanh(c)`."""

    _gates, _states = 4, 2

    def forward(self, input: Any, hx: State | None = None) -> tuple[Any, State]:
        """Every step's output, and the last `(h, c)` of each layer and direction."""
        return self._run(input, hx)


class GRU(_Recurrent):
    """Gated recurrent unit: `h = (1 - z) * n + z * h`."""

    _gates, _states = 3, 1

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Every step's output, and the last `h` of each layer and direction."""
        output, (hidden,) = self._run(input, None if hx is None else (hx,))
        return output, hidden
