"""Recurrent cells: the formula of one step, and the layers that take one step a call."""

import math
from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, arrays_of, value_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.devices import Array, array_module, to_device
from tapes.kernels.cpu.late import LateModule, suits_kernels
from tapes.kernels.moments import sum_of_rows
from tapes.kernels.products import add_product, affine, product
from tapes.nn.activations import relu, sigmoid
from tapes.nn.dense import linear
from tapes.nn.module import Module
from tapes.nn.parameters import require_real, require_sizes, shape_error, uniform
from tapes.ops.products import as_matrix

State = tuple[Any, ...]  # the hidden state, and then an LSTM's cell

GATES = {"tanh": 1, "relu": 1, "gru": 3, "lstm": 4}
"""The kinds of cell, and how many gates each has."""

_kernels = LateModule("single_step")
_LEAST_SIZE = 1 << 5  # of the gates, for Numba to pay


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
def _cell(
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Array | None,
    bias_hh: Array | None,
    hidden: Array,
    cell: Array | None,
    *,
    kind: str,
) -> tuple[Array, Array]:
    """A whole step as one op. An LSTM's next hidden state and cell are stacked."""
    from_input = affine(as_matrix(x), weight_ih.T, bias_ih)
    from_hidden = affine(as_matrix(hidden), weight_hh.T, bias_hh)
    memory = as_matrix(hidden if cell is None else cell)
    after, saved = _kernels.step(kind, from_input, from_hidden, memory)
    return after.reshape(hidden.shape if cell is None else (2, *hidden.shape)), saved


@_cell.joint_backward
def _cell_backward(
    delta: Array,
    x: Array,
    weight_ih: Array,
    weight_hh: Array,
    hidden: Array,
    cell: Array | None,
    result: Array,
    saved: Array,
    kind: str,
) -> tuple[Any, ...]:
    arrays = map(as_matrix, (delta, hidden if cell is None else cell, result))
    of_input, of_hidden, of_memory = _kernels.step_deltas(kind, GATES[kind], *arrays, saved)

    def hidden_delta(_: Array | None) -> Array:
        if kind == "gru":  # part of its state passes the gates by
            return add_product(of_hidden, weight_hh, of_memory).reshape(hidden.shape)
        return product(of_hidden, weight_hh).reshape(hidden.shape)

    return (
        Into(lambda _: product(of_input, weight_ih).reshape(x.shape)),
        *weight_deltas(of_input, of_hidden, as_matrix(x), as_matrix(hidden)),
        Into(hidden_delta),
        of_memory.reshape(hidden.shape),
    )


def weight_deltas(of_input: Array, of_hidden: Array, x: Array, hidden: Array) -> list[Into]:
    """Those of the two weights and the two biases, from those of the two shares of the gates."""
    return [
        Into(lambda out: product(of_input.T, x, out)),
        Into(lambda out: product(of_hidden.T, hidden, out)),
        Into(lambda out: sum_of_rows(of_input, out)),
        Into(lambda out: sum_of_rows(of_hidden, out)),
    ]


@_cell.decomposed
def _cell_decomposed(x: Any, *operands: Any, kind: str) -> Any:
    weight_ih, weight_hh, bias_ih, bias_hh, hidden, cell = operands
    shares = linear(x, weight_ih, bias_ih), linear(hidden, weight_hh, bias_hh)
    return (
        advance(kind, *shares, hidden)[0]
        if cell is None
        else np.stack(advance(kind, *shares, cell))
    )


def kind_of(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}.")
    return nonlinearity


def initial_state(layer: Module, x: Any, weight: Any, given: Any, *shapes: Any) -> State:
    """The state that was `given`, or zeros, in the weight's dtype and on the device in use."""
    require_real(type(layer).__name__, x)
    weight = array_of(weight)
    xp = array_module(value_of(x), weight)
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
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        operands = input, *weights, *(*state, None)[:2]
        fuses = math.prod(shape[:-1]) * len(self.weight_hh) >= _LEAST_SIZE
        fuses = fuses and suits_kernels(1, *arrays_of(*operands))
        after = (_cell if fuses else _cell_decomposed)(*operands, kind=kind)
        return (after[0], after[1]) if kind == "lstm" else after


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
