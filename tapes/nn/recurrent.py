"""Recurrent layers."""

import numbers
from typing import Any

import numpy as np

from tapes.core.dispatch import value_of
from tapes.devices import array_module, to_device
from tapes.nn.module import Module
from tapes.nn.parameters import require_probability, require_sizes, shape_error, uniform
from tapes.nn.recurrent_cells import GATES, State, initial_state, kind_of
from tapes.nn.recurrent_scan import WEIGHTS, scan
from tapes.nn.regularization import dropout
from tapes.nn.utils.rnn import PackedSequence


class _Recurrent(Module):
    """Runs a cell over `(L, N, F)`, `(N, L, F)` with `batch_first`, or unbatched `(L, F)`.

    Given a `PackedSequence` it returns one, and each sequence's last state is that at its own end.
    """

    _kind: str
    proj_size = 0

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
        height, width = GATES[self._kind] * hidden_size, self.proj_size or hidden_size
        for layer in range(num_layers):
            inputs = width * len(self._directions) if layer else input_size
            offsets = (height,) if bias else None
            projection = (width, hidden_size) if self.proj_size else None
            shapes = (height, inputs), (height, width), offsets, offsets, projection
            for direction in self._directions:
                for name, shape in zip(WEIGHTS, shapes, strict=True):
                    weight = shape and uniform(shape, hidden_size, dtype)
                    setattr(self, f"{name}_l{layer}{direction}", weight)

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Every step's output, and the last `h`, or an LSTM's `(h, c)`, by layer and direction."""
        is_packed = isinstance(input, PackedSequence)
        x, lengths = (input.padded, input.lengths) if is_packed else (input, None)
        swaps = self.batch_first and x.ndim == 3 and not is_packed
        ranks = (3,) if is_packed else (2, 3)
        if x.ndim not in ranks or x.shape[-1] != self.input_size or not x.shape[int(swaps)]:
            axes = " or ".join(map(str, ranks))
            advice = f"It needs {axes} axes, at least one step, and {self.input_size} features."
            raise shape_error(type(self).__name__, x.shape, self.weight_ih_l0, advice)
        x, state = self._run(np.swapaxes(x, 0, 1) if swaps else x, hx, lengths)
        x = np.swapaxes(x, 0, 1) if swaps else x
        output = PackedSequence._of(x, lengths) if is_packed else x
        return output, state if self._kind == "lstm" else state[0]

    def flatten_parameters(self) -> None:
        """For ported code: there is nothing to do."""

    def _run(self, x: Any, hx: Any, lengths: Any) -> tuple[Any, State]:
        lead = self.num_layers * len(self._directions), *x.shape[1:-1]
        widths = [self.proj_size or self.hidden_size, self.hidden_size][
            : 1 + (self._kind == "lstm")
        ]
        initial = initial_state(self, x, self.weight_ih_l0, hx, *((*lead, n) for n in widths))
        if lengths is not None:
            xp = array_module(value_of(initial[0]))
            x, lengths = to_device(x, xp) if value_of(x) is x else x, to_device(lengths, xp)
        finals: list[State] = []
        for layer in range(self.num_layers):
            x = dropout(x, self.dropout, self.training and layer > 0)
            outputs = []
            for direction in self._directions:
                weights = [getattr(self, f"{name}_l{layer}{direction}") for name in WEIGHTS]
                start = tuple(part[len(finals)] for part in initial)
                output, final = scan(self._kind, x, weights, start, lengths, bool(direction))
                outputs.append(output)
                finals.append(final)
            x = np.concatenate(outputs, -1) if self.bidirectional else outputs[0]
        return x, tuple(np.stack(parts) for parts in zip(*finals, strict=True))


class RNN(_Recurrent):
    """Elman's network: `h = tanh(W x + U h + b)`, or the same with `relu`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        dtype: Any = np.float32,
    ) -> None:
        self._kind = self.nonlinearity = kind_of(nonlinearity)
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, dtype=dtype)


class LSTM(_Recurrent):
    """Long short-term memory: `c = f * c + i * g` and `h = o * tanh(c)`.

    With a `proj_size`, `h` is then projected to that width.
    """

    _kind = "lstm"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        dtype: Any = np.float32,
    ) -> None:
        require_sizes(self, hidden_size=hidden_size)
        if not isinstance(proj_size, numbers.Integral) or not 0 <= proj_size < hidden_size:
            raise ValueError(
                f"LSTM: proj_size must be an integer from 0 to {hidden_size - 1}, below "
                f"hidden_size, not {proj_size!r}."
            )
        self.proj_size = proj_size
        settings = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *settings, dtype=dtype)


class GRU(_Recurrent):
    """Gated recurrent unit: `h = (1 - z) * n + z * h`."""

    _kind = "gru"
