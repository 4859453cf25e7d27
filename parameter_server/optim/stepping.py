"""A step over many weights: agree on finiteness and on norms, then write everything."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from parameter_server.optim.combining import Place
from parameter_server.optim.fusion import cpu, cuda
from parameter_server.optim.update import OptimizerUpdate
from tapes.devices import Array, array_module, on_host, to_host
from tapes.devices.cuda import is_cupy

BLOCK = 4096
"""Squares are summed in blocks this long, so a weight cut between blocks keeps its norm's bits."""


class Measure(NamedTuple):
    """One shard's word on a step: whether its deltas are finite, and its terms of a clip's norm."""

    finite: bool
    squares: NDArray[np.float64]


Stepping: TypeAlias = Generator[Measure, float, None]


def step_together(
    updates: Sequence[OptimizerUpdate], agreements: Sequence[Place | None]
) -> Stepping:
    """Yield a measure for each agreement and take the global norm in return; then commit."""
    for index, place in enumerate(agreements):
        clipped: list[OptimizerUpdate] = []
        others: list[OptimizerUpdate] = []
        for update in updates:
            (clipped if update.advance_to(place) else others).append(update)
        measure = _measure(clipped, checked=others if index == 0 else [])
        norm = yield measure
        if not measure.finite:
            raise FloatingPointError("a delta holds NaN or infinity, so no weight was updated")
        for update in clipped:
            update.clip(norm)
    traces: dict[Any, Any] = {}
    for update in updates:
        update.prepare(traces)
    for update in updates:
        update.commit()


def step_alone(stepping: Stepping) -> None:
    """Drive a step that has no other shard to agree with."""
    try:
        measure = next(stepping)
        while True:
            measure = stepping.send(math.sqrt(math.fsum(measure.squares.tolist())))
    except StopIteration:
        return


def _measure(clipped: list[OptimizerUpdate], checked: list[OptimizerUpdate]) -> Measure:
    """The squares of `clipped`, and whether those and `checked` are finite."""
    updates = [*clipped, *checked]
    if not updates:
        return Measure(True, np.empty(0))
    if not on_host(updates[0].data):
        sums = _device_squares(updates)
        return Measure(bool(np.isfinite(sums).all()), sums[: len(clipped)])
    finite = all(cpu.is_finite(_for_numba(update), update.count) for update in checked)
    if not clipped:
        return Measure(finite, np.empty(0))
    sums = np.concatenate(
        [
            cpu.squares([part[span] for part in _for_numba(update)], update.count, _block(update))
            for update in clipped
            for span in update.spans
        ]
    )
    return Measure(finite and bool(np.isfinite(sums).all()), sums)


def _block(update: OptimizerUpdate) -> int:
    return BLOCK if update.ids is None else max(1, math.prod(update.data.shape[1:]))


def _for_numba(update: OptimizerUpdate) -> list[Array]:
    """The parts in a type that Numba has, which float16 is not."""
    if update.data.dtype.char in "fd":
        return update.parts
    return [sum(update.parts[1:], update.parts[0]).astype(np.float32)]


def _device_squares(updates: list[OptimizerUpdate]) -> NDArray[np.float64]:
    """One sum of squares for each weight, all fetched in one download."""
    module = array_module(updates[0].data)
    sums = module.zeros(len(updates), np.float64)
    for index, update in enumerate(updates):
        if is_cupy(sums) and update.data.dtype.char in "fd":
            cuda.add_squares(update.parts, sums, index)
        else:
            total = sum(update.parts[1:], update.parts[0]).astype(np.float64).reshape(-1)
            sums[index] = module.dot(total, total)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(to_host(sums) / [update.count**2 for update in updates])
