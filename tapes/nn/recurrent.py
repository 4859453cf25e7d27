"""Recurrent layers."""

from typing import Any

import numpy as np

from tapes.core.dispatch import array_of, value_of
from tapes.devices import array_module, to_device
from tapes.nn.activations import sigmoid
from tapes.nn.dense import linear
from tapes.nn.module import Module
from tapes.nn.parameters import require_probability, require_sizes, shape_error, uniform
from tapes.nn.regularization import dropout

State = tuple[Any, ...]  # the hidden state comes first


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

    def _cell(self, from_input: Any, from_hidden: Any, state: State) -> State:
        raise NotImplementedError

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
                output, final = self._scan(x, start, f"l{layer}{direction}", bool(direction))
                outputs.append(output)
                finals.append(final)
            x = np.concatenate(outputs, -1) if self.bidirectional else outputs[0]
        states = tuple(np.stack(parts) for parts in zip(*finals, strict=True))
        return np.swapaxes(x, 0, 1) if swaps else x, states

    def _scan(self, x: Any, start: State | None, suffix: str, backwards: bool) -> tuple[Any, State]:
        """One layer in one direction. The inputs of all steps are projected in one product."""
        inward, recurrent = (
            (getattr(self, f"weight_{kind}_{suffix}"), getattr(self, f"bias_{kind}_{suffix}"))
            for kind in ("ih", "hh")
        )
        projected = linear(x, *inward)
        xp, dtype = array_module(array_of(projected)), projected.dtype
        zeros = xp.zeros((*x.shape[1:-1], self.hidden_size), dtype)
        state = tuple(
            (to_device(part, xp) if value_of(part) is part else part).astype(dtype, copy=False)
            for part in start or [zeros] * self._states
        )
        order = slice(None, None, -1 if backwards else 1)
        outputs = []
        for step in range(len(x))[order]:
            state = self._cell(projected[step], linear(state[0], *recurrent), state)
            outputs.append(state[0])
        return np.stack(outputs[order]), state

    def _split(self, gates: Any) -> list[Any]:
        width = self.hidden_size
        return [gates[..., i * width : (i + 1) * width] for i in range(self._gates)]


class LSTM(_Recurrent):
    """Long short-term memory: `c = f * c + i * g` and `h = o * tanh(c)`."""

    _gates, _states = 4, 2

    def forward(self, input: Any, hx: State | None = None) -> tuple[Any, State]:
        """Every step's output, and the last `(h, c)` of each layer and direction."""
        return self._run(input, hx)

    def _cell(self, from_input: Any, from_hidden: Any, state: State) -> State:
        input_gate, forget_gate, candidate, output_gate = self._split(from_input + from_hidden)
        cell = sigmoid(forget_gate) * state[1] + sigmoid(input_gate) * np.tanh(candidate)
        return sigmoid(output_gate) * np.tanh(cell), cell


class GRU(_Recurrent):
    """Gated recurrent unit: `h = (1 - z) * n + z * h`."""

    _gates, _states = 3, 1

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Every step's output, and the last `h` of each layer and direction."""
        output, (hidden,) = self._run(input, None if hx is None else (hx,))
        return output, hidden

    def _cell(self, from_input: Any, from_hidden: Any, state: State) -> State:
        new, old = self._split(from_input), self._split(from_hidden)
        reset, update = sigmoid(new[0] + old[0]), sigmoid(new[1] + old[1])
        candidate = np.tanh(new[2] + reset * old[2])
        return (candidate + update * (state[0] - candidate),)
