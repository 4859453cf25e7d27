"""Every built-in layer and loss, forward and backward, beside PyTorch's. The slowest come first.

    TAPEFLEET_EXTRAS=peers scripts/python scripts/benchmarks/layers.py depthwise lstm --threads 2

Both sides get the same weights and inputs, and a ready delta for the output, so that no loss is
timed. Ours runs eagerly. PyTorch runs in whichever memory layout is faster for the case.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import tapes
from scripts.benchmarks.layer_cases import CASES
from scripts.benchmarks.layer_cases.case import Case, Input
from scripts.benchmarks.timing import alternate, positive, print_machine, print_table, ratio
from tapes import nn
from tapes.autodiff.arguments import mean_to_scalar
from tapes.autodiff.passes import differentiate
from tapes.core.dispatch import value_of
from tapes.devices.threads import using_threads
from workers.worker import arithmetic

TURN_SECONDS, LEAST_CALLS = 0.03, 3
SPIN_SECONDS = 0.03  # idle threads of both libraries spin for less than this before they sleep
TOLERANCE = 2e-3  # relative to an array's norm; a ReLU's input near 0 may round either way

Results = dict[str, Any]  # the output, and the deltas of the inputs and weights


class Run:
    """One library's layer, ready to go forward and backward.

    State: the output's delta, drawn in the first run and laid out in memory as the output is.
    """

    def __init__(self, case: Case, layer: Any, convert: Callable[[NDArray[Any]], Any]) -> None:
        rng = np.random.default_rng(0)
        self.case, self.layer = case, layer
        self.arrays = [each.draw(rng) for each in case.inputs]
        self.keywords = {
            name: convert(value.draw(rng)) if isinstance(value, Input) else value
            for name, value in case.keywords.items()
        }
        self.delta: Any = None

    def forward(self, inputs: list[Any]) -> Any:
        order = self.case.order or range(len(inputs))
        output = self.layer(*(inputs[position] for position in order), **self.keywords)
        return output[0] if isinstance(output, tuple) else output

    @staticmethod
    def delta_like(output: NDArray[Any]) -> NDArray[Any]:
        delta = np.empty_like(output)
        delta[...] = np.random.default_rng(1).standard_normal(output.shape, np.float32)
        return delta


class Ours(Run):
    """The pass that a worker runs. Maps lie channels-last, as our convolutions leave them."""

    def __init__(self, case: Case) -> None:
        layer = getattr(nn, case.layer)
        super().__init__(case, layer if case.settings is None else layer(**case.settings), np.array)
        self._rng = np.random.default_rng(2)
        self._leaves = {
            position: tapes.Weight(np.moveaxis(x, 1, -1).copy() if each.has_channels else x)
            for position, (each, x) in enumerate(zip(case.inputs, self.arrays, strict=True))
            if each.needs_delta
        }

    def __call__(self) -> Any:
        return differentiate(self._loss, rng=lambda: self._rng).deltas

    def _loss(self) -> Any:
        inputs = [self._as_given(self._leaves.get(n, x), n) for n, x in enumerate(self.arrays)]
        output = mean_to_scalar(self.forward(inputs))
        if self.delta is None:
            self._output = np.array(value_of(output))
            self.delta = self.delta_like(self._output)
        return tapes.UnaryTape.of(np.zeros((), np.float32), output, lambda _: self.delta)

    def _as_given(self, x: Any, position: int) -> Any:
        is_moved = position in self._leaves and self.case.inputs[position].has_channels
        return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if is_moved else x

    def results(self) -> Results:
        deltas = self()
        found = {f"input {n}": self._as_given(deltas[x], n) for n, x in self._leaves.items()}
        for name, weight in getattr(self.layer, "named_weights", dict)().items():
            delta = deltas[weight]
            is_sparse = isinstance(delta, tapes.SparseRows)
            found[name] = delta.to_dense(len(weight)) if is_sparse else delta
        return {"output": self._output, **found}


class PyTorch(Run):
    """The same layer with our weights, channels-last or not."""

    def __init__(self, ours: Ours, is_channels_last: bool) -> None:
        case = ours.case
        if case.settings is None:
            layer, weights = getattr(torch.nn.functional, case.layer), {}
        else:
            layer = getattr(torch.nn, case.layer)(**case.settings)
            state = ours.layer.state_dict()
            layer.load_state_dict({name: torch.as_tensor(array) for name, array in state.items()})
            if is_channels_last:
                layer.to(memory_format=torch.channels_last)
            weights = dict(layer.named_parameters())
        super().__init__(case, layer, torch.as_tensor)
        self._inputs = []
        for each, array in zip(case.inputs, self.arrays, strict=True):
            x = torch.as_tensor(array)
            if each.has_channels and is_channels_last:
                x = x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
            self._inputs.append(x.requires_grad_(each.needs_delta))
        inputs = {f"input {n}": x for n, x in enumerate(self._inputs) if x.requires_grad}
        self._leaves = inputs | weights

    def __call__(self) -> Any:
        output = self.forward(self._inputs)
        if self.delta is None:
            self._output = output.detach().numpy().copy("K")
            self.delta = torch.as_tensor(self.delta_like(self._output))
        deltas = torch.autograd.grad(output, list(self._leaves.values()), self.delta)
        # Ours sums a row's repeats here, which PyTorch leaves to its optimizer.
        return [delta.coalesce() if delta.is_sparse else delta for delta in deltas]

    def results(self) -> Results:
        deltas = {name: x.to_dense().numpy() for name, x in zip(self._leaves, self(), strict=True)}
        return {"output": self._output, **deltas}


def differences(ours: Results, theirs: Results) -> list[str]:
    """The names of the results that are further apart than rounding explains."""
    norm = np.linalg.norm
    return [
        name
        for name, expected in theirs.items()
        if not norm(ours[name] - expected) <= TOLERANCE * norm(expected) + 1e-5
    ]


def milliseconds(run: Callable[[], Any], threads: int) -> float:
    """The median call of a short turn, so that the first call's cold caches do not count."""
    if threads > 1:
        time.sleep(SPIN_SECONDS)
    ends = [time.perf_counter()]
    while len(ends) <= LEAST_CALLS or ends[-1] - ends[0] < TURN_SECONDS:
        run()
        ends.append(time.perf_counter())
    return 1e3 * float(np.median(np.diff(ends)))


def prepare(case: Case) -> tuple[Ours, list[PyTorch], list[str]]:
    """Both sides, run once, and the names of the results on which they disagree."""
    ours = Ours(case)
    layouts = [False, True] if any(each.has_channels for each in case.inputs) else [False]
    peers = [PyTorch(ours, is_channels_last) for is_channels_last in layouts]
    results, expected = ours.results(), [peer.results() for peer in peers]
    return ours, peers, [] if case.is_random else differences(results, expected[0])


def compare(ours: Ours, peers: list[PyTorch], threads: int, rounds: int) -> list[list[float]]:
    """Our times and those of PyTorch's faster layout, by round."""
    measure = partial(milliseconds, threads=threads)
    peer = min(peers, key=measure) if len(peers) > 1 else peers[0]
    return list(alternate([ours, peer], measure, rounds).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the cases whose name has one of these")
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--check", action="store_true", help="compile and compare; time nothing")
    flags = parser.parse_args()
    names = [name for name in CASES if any(part in name for part in flags.names or [""])]
    if not names:
        parser.error(f"No case has such a name. There are: {', '.join(CASES)}.")

    print_machine("torch")
    arithmetic.tune_allocator()
    torch.sparse.check_sparse_tensor_invariants.disable()
    times, apart = {}, []
    with arithmetic.one_thread(), using_threads(flags.threads):
        torch.set_num_threads(flags.threads)
        for name in names:
            ours, peers, wrong = prepare(CASES[name])
            apart += [f"{name} ({', '.join(wrong)})"] if wrong else []
            if not flags.check:
                times[name] = compare(ours, peers, flags.threads, flags.rounds)

    rows = {
        name: {
            "ours, ms": f"{statistics.median(ours):.3f}",
            "PyTorch, ms": f"{statistics.median(peer):.3f}",
            "PyTorch / ours": ratio(peer, ours),
        }
        for name, (ours, peer) in sorted(
            times.items(), key=lambda row: -np.median(np.divide(*row[1]))
        )
    }
    print_table(f"Forward and backward on {flags.threads} thread(s). Above 1, we are faster:", rows)
    if apart:
        sys.exit(f"The results differ on {'; '.join(apart)}.")


if __name__ == "__main__":
    main()
