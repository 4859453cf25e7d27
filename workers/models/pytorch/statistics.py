"""How the slots' changes to a module's buffers become one. The leader runs this, without PyTorch.

A statistic is a flat float64 array, and those with the same name are added over a step's slots.
"""

from collections.abc import Mapping

import numpy as np

from parameter_server.storage.sharding import WeightSpec
from tapes.nn.batch_norms import updated_running
from tapes.nn.buffers import average, join
from workers.models.model import Arrays

RUNNING = "running_mean", "running_var", "num_batches_tracked"


def assignment(name: str, values: np.ndarray) -> Arrays:
    """The statistic of a buffer that a slot left with those values."""
    return {name: np.concatenate([np.ones(1), values.ravel()])}


def moments(
    path: str, call: int, count: int, momentum: float | None, mean: np.ndarray, variance: np.ndarray
) -> Arrays:
    """The statistic of one call of a batch norm. `variance` is the unbiased one."""
    squares = variance * (count - 1) / count + mean * mean
    sums = np.concatenate([[1, np.nan if momentum is None else momentum], mean, squares])
    return {f"{path}.{call:06}.": count * sums}  # no buffer's name ends in a dot


def fold(specs: Mapping[str, WeightSpec], buffers: Arrays, sums: Arrays) -> Arrays:
    """The buffers after a step. One that changes for the first time is added to them."""
    folded = dict(buffers)
    for name in sorted(sums):
        if name in specs:
            folded[name] = average(sums[name], np.empty(*specs[name]))
        else:
            path = name.rsplit(".", 2)[0]
            current = {each: folded[join(path, each)] for each in RUNNING}
            folded |= {join(path, each): x for each, x in _running(current, sums[name]).items()}
    return folded


def _running(current: Arrays, sums: np.ndarray) -> Arrays:
    """A batch norm's buffers after one call on the rows of all the slots."""
    count, momentum, steps = sums[0], sums[1] / sums[0], current["num_batches_tracked"] + 1
    mean, squares = sums[2:].reshape(2, -1) / count
    variance = np.maximum(squares - mean * mean, 0) * count / (count - 1)
    rate = 1 / steps if np.isnan(momentum) else momentum
    return updated_running(current, mean, variance, rate) | {"num_batches_tracked": np.array(steps)}
