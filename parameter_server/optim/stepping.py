"""A step over many weights: check that deltas are finite, sum their norms, then write."""

import math
from collections.abc import Generator, Sequence
from contextlib import suppress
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


class DeltaStats(NamedTuple):
    """What one shard has found of its deltas in one round."""

    finite: bool
    squares: NDArray[np.float64]  # their terms of a clip's squared norm
    squared_norm: float  # to rounding; in the first round, of all of them as they arrived


Stepping: TypeAlias = Generator[DeltaStats, float, None]

_NO_SQUARES = np.empty(0)


def step_together(updates: Sequence[OptimizerUpdate], rounds: Sequence[Place | None]) -> Stepping:
    """In each round, yield statistics and receive the global norm. Then commit."""
    for index, place in enumerate(rounds):
        clipped: list[OptimizerUpdate] = []
        others: list[OptimizerUpdate] = []
        for update in updates:
            (clipped if update.advance_to(place) else others).append(update)
        stats = _stats(clipped, checked=others if index == 0 else [])
        norm = yield stats
        if not stats.finite:
            raise FloatingPointError("a delta holds NaN or infinity, so no weight was updated")
        for update in clipped:
            update.clip(norm)
    traces: dict[Any, Any] = {}
    for update in updates:
        update.prepare(traces)
    for update in updates:
        update.commit()


def step_alone(stepping: Stepping) -> None:
    """Drive a step of a single shard."""
    with suppress(StopIteration):
        stats = next(stepping)
        while True:
            stats = stepping.send(math.sqrt(math.fsum(stats.squares.tolist())))


def _stats(clipped: list[OptimizerUpdate], checked: list[OptimizerUpdate]) -> DeltaStats:
    """The squares of `clipped`, and whether those and `checked` are finite."""
    updates = [*clipped, *checked]
    if elsewhere := [update for update in updates if not on_host(update.data)]:
        # A dynamic table is on the host, wherever the other weights are.
        here = [[each for each in some if on_host(each.data)] for some in (clipped, checked)]
        sums, rest = _device_squares(elsewhere), _stats(*here)
        squares = np.concatenate([sums[: len(clipped) - len(here[0])], rest.squares])
        is_finite = bool(np.isfinite(sums).all()) and rest.finite
        return DeltaStats(is_finite, squares, float(sums.sum()) + rest.squared_norm)
    total = 0.0
    for update in checked:
        is_finite, squared_norm = cpu.measure(_for_numba(update), update.count)
        if not is_finite:
            return DeltaStats(False, _NO_SQUARES, math.nan)
        total += squared_norm
    if not clipped:
        return DeltaStats(True, _NO_SQUARES, total)
    blocks: list[Array] = []
    for update in clipped:
        parts = _for_numba(update)
        size = BLOCK if update.ids is None else max(1, math.prod(update.data.shape[1:]))
        blocks += [cpu.squares([x[at] for x in parts], update.count, size) for at in update.spans]
    sums = np.concatenate(blocks)
    return DeltaStats(bool(np.isfinite(sums).all()), sums, sum(sums.tolist(), total))


def _for_numba(update: OptimizerUpdate) -> list[Array]:
    """The parts in a dtype that Numba supports. It lacks float16."""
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
