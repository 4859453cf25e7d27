"""The optimizer state of one weight."""

from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np

from parameter_server.optim.base import State
from parameter_server.optim.combining import Link, is_elementwise, route
from parameter_server.optim.fusion.tracing import is_traceable
from tapes.devices import Array, array_module, read_only, to_device


@dataclass
class Stage:
    """A link with its state for one weight.

    State: `arrays`, on the weight's device, and `numbers`. Those are 0-d host arrays, so that they
    are saved and restored like the rest, but `init` and `update` see them as plain numbers.
    """

    link: Link
    arrays: dict[str, Array]
    numbers: dict[str, Array]
    traceable: bool

    def read_numbers(self) -> State:
        return {key: number.item(0) for key, number in self.numbers.items()}

    def entries(self) -> dict[str, Array]:
        return self.arrays | self.numbers


def start_stages(optimizer: Any, name: str, data: Array) -> list[Stage]:
    """The stages on the route of the weight `name`, in their initial state."""
    return [_start(link, data) for link in route(optimizer, name)]


def _start(link: Link, data: Array) -> Stage:
    kind = type(link.optimizer).__name__
    given = link.optimizer.init(read_only(data))
    given = {} if given is None else given
    if not isinstance(given, dict) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"{kind}.init must return a dict of name to array, not {given!r}")
    stage = Stage(link, {}, {}, is_traceable(link.optimizer))
    for key, value in given.items():
        if isinstance(value, Number | np.generic):
            stage.numbers[key] = np.array(value)
            continue
        if not hasattr(value, "dtype"):
            raise TypeError(
                f"{kind}'s state {key!r} must be an array or a number, so that it can be "
                f"checkpointed, not a {type(value).__name__}"
            )
        if is_elementwise(link.optimizer) and value.shape not in ((), data.shape):
            raise ValueError(
                f"{kind} says it is elementwise, so its state {key!r} must be a scalar or have "
                f"the weight's shape {data.shape}, not {value.shape}"
            )
        if value.ndim:
            value = to_device(value, array_module(data))
        # State is written in place, so it may share memory with nothing else. A built-in
        # rule's views, from `aligned_zeros`, share none.
        is_view = not stage.traceable and getattr(value, "base", None) is not None
        is_taken = any(value is other for other in (data, *stage.arrays.values()))
        stage.arrays[key] = value.copy() if is_view or is_taken else value
    return stage
