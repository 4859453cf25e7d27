"""Recurrent cells: the formula of one step, and the layers that take one step a call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, value_of
from tapes.core.primitive import defines
from tapes.devices import Array, array_module, to_device
from tapes.kernels.cpu.late import LateModule, suits_kernels
from tapes.nn.activations import relu, sigmoid
from tapes.nn.dense import linear
from tapes.nn.module import Module
from tapes.nn.parameters import require_sizes, shape_error, uniform

State = tuple[Any, ...]  # the hidden state, and then an LSTM's cell

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}
"""The kinds of cell, and how many gates each has."""

_kernels = LateModule("single_step")
_LEAST_SIZE = 1 << 8  # of the gates, for Numba to pay


def advance(kind: str, from_input: Any, from_hidden: Any, memory: Any) -> State:
    """The next state, from the two shares of the gates and the last part of the state."""
    if kind == "lstm":
        input_gate, forget_gate, candidate, output_gate = _split(from_input + from_hidden, 4)
        cell = sigmoid(forget_gate) * memory + sigmoid(input_gate) * np.tanh(candidate)
        return sigmoid(output_gate) * np.tanh(cell), cell
    if kind == "gru":
        new, old = _split(from_input, 3), _split(from_hidden, 3)
        reset, update = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
        candidate = np.tanh(new[2] + reset * old[2])
        return (candidate + update * (memory - candidate),)
    return ((np.tanh if kind == "tanh" else relu)(from_input + from_hidden),)


def _split(gates: Any, count: int) -> list[Any]:
    width = gates.shape[-1] // count
    return [gates[..., i * width : (i + 1) * width] for i in range(count)]


@defines(arrays_of, residuals=["saved"])
def _cell(from_input: Array, from_hidden: Array, memory: Array, *, kind: str) -> Any:
    """`advance` for a batch of LSTMs or GRUs, with the state stacked."""
    return _kernels.step(from_input, from_hidden, memory)


_cell.joint_backward(
    lambda delta, memory, result, saved: _kernels.step_deltas(delta, memory, result, saved)
)


@_cell.decomposed
def _cell_decomposed(from_input: Any, from_hidden: Any, memory: Any, *, kind: str) -> Any:
    return np.stack(advance(kind, from_input, from_hidden, memory))


def kind_of(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}.")
    return nonlinearity


def initial_state(layer: Module, x: Any, weight: Any, given: Any, *shapes: Any) -> State:
    """The state that was `given`, or zeros, in the weight's dtype and on the device in use."""
    xp = array_module(value_of(x), value_of(weight))
    if given is None:
        return tuple(xp.zeros(shape, weight.dtype) for shape in shapes)
    parts = given if len(shapes) > 1 else (given,)
    if (found := tuple(getattr(part, "shape", None) for part in parts)) != shapes:
        raise ValueError(
            f"{type(layer).__name__}: this input needs {len(shapes)} initial state(s) of shape "
            f"{' and '.join(map(str, shapes))}, not {' and '.join(map(str, found))}."
        )
    parts = (to_device(part, xp) if value_of(part) is part else part for part in parts)
    return tuple(part.astype(weight.dtype, copy=False) for part in parts)


class _Cell(Module):
    """One step, for an input `(N, F)` or unbatched `(F,)`."""

    _kind: str

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, *, dtype: Any = np.float32
    ) -> None:
        require_sizes(self, input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size = input_size, hidden_size
        height = GATES[self._kind] * hidden_size
        self.weight_ih = uniform((height, input_size), hidden_size, dtype)
        self.weight_hh = uniform((height, hidden_size), hidden_size, dtype)
        self.bias_ih = uniform((height,), hidden_size, dtype) if bias else None
        self.bias_hh = uniform((height,), hidden_size, dtype) if bias else None

    def forward(self, input: Any, hx: Any = None) -> Any:
        """The next `h`, or an LSTM's `(h, c)`. With no `hx`, they start from zeros."""
        kind, shape = self._kind, input.shape
        if len(shape) not in (1, 2) or shape[-1] != self.input_size:
            advice = f"It needs 1 or 2 axes, and {self.input_size} features."
            raise shape_error(type(self).__name__, shape, self.weight_ih, advice)
        shapes = [(*shape[:-1], self.hidden_size)] * (2 if kind == "lstm" else 1)
        state = initial_state(self, input, self.weight_ih, hx, *shapes)
        if len(shape) == 1:
            state = tuple(part[0] for part in self._step(input[None], [x[None] for x in state]))
        else:
            state = self._step(input, state)
        return state if kind == "lstm" else state[0]

    def _step(self, x: Any, state: Sequence[Any]) -> State:
        kind, from_input = self._kind, linear(x, self.weight_ih, self.bias_ih)
        operands = from_input, linear(state[0], self.weight_hh, self.bias_hh), state[-1]
        if GATES[kind] == 1:
            return advance(kind, *operands)
        fuses = suits_kernels(_LEAST_SIZE, *arrays_of(*operands))
        stack = (_cell if fuses else _cell_decomposed)(*operands, kind=kind)
        return tuple(stack[i] for i in range(len(state)))


class RNNCell(_Cell):
    """One step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        dtype: Any = np.float32,
    ) -> None:
        self._kind = self.nonlinearity = kind_of(nonlinearity)
        super().__init__(input_size, hidden_size, bias, dtype=dtype)


class LSTMCell(_Cell):
    """One step of `LSTM`."""

    _kind = "lstm"


class GRUCell(_Cell):
    """One step of `GRU`."""

    _kind = "gru"
