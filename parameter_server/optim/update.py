"""One weight's optimizer state, and its part of a step, from its delta to the write."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeAlias

import numpy as np

from parameter_server.optim.base import State
from parameter_server.optim.combining import Link, Place, is_elementwise, require_rowwise, route
from parameter_server.optim.fusion import cpu, cuda
from parameter_server.optim.fusion.tracing import UpdateTrace, is_built_in, trace
from parameter_server.optim.rules import RowWiseAdagrad
from parameter_server.optim.schedules import rate_at
from tapes.core.semigroups import SparseRows
from tapes.devices import Array, array_module, on_host, read_only, to_device
from tapes.devices.cuda import is_cupy

Delta: TypeAlias = Array | Sequence[Array] | SparseRows


class DistinctRows(SparseRows):
    """A delta whose ids are known to be in range and distinct. They need not be sorted."""

    __slots__ = ()


@dataclass
class Stage:
    """A link with its state for one weight.

    State: `arrays`, on the weight's device, and `numbers`. Those are 0-d host arrays, so that they
    are saved and restored like the rest, but `init` and `update` see them as plain numbers.
    """

    link: Link
    arrays: dict[str, Array]
    numbers: dict[str, Array]
    is_built_in: bool
    traceable: bool

    def read_numbers(self) -> State:
        return {key: number.item(0) for key, number in self.numbers.items()}

    def entries(self) -> dict[str, Array]:
        return self.arrays | self.numbers

    def restart(self, data: Array, rows: Array) -> None:
        """Reset the state of some rows of the weight `data`. A built-in rule's starts at zero."""
        optimizer = self.link.optimizer
        given = None if self.is_built_in else optimizer.init(read_only(data[rows]))
        for key, array in self.arrays.items():
            if array.ndim:
                array[rows] = given[key] if given else 0


def start_stages(optimizer: Any, name: str, data: Array) -> list[Stage]:
    """The stages on the route of the weight `name`, in their initial state."""
    return [_start(link, data) for link in route(optimizer, name)]


def _start(link: Link, data: Array) -> Stage:
    kind = type(link.optimizer).__name__
    given = link.optimizer.init(read_only(data))
    given = {} if given is None else given
    if not isinstance(given, dict) or not all(isinstance(key, str) for key in given):
        raise TypeError(f"{kind}.init must return a dict of name to array, not {given!r}")
    is_ours = is_built_in(link.optimizer)
    stage = Stage(link, {}, {}, is_ours, is_ours and is_elementwise(link.optimizer))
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
        is_view = not stage.is_built_in and getattr(value, "base", None) is not None
        is_taken = any(value is other for other in (data, *stage.arrays.values()))
        stage.arrays[key] = value.copy() if is_view or is_taken else value
    return stage


class OptimizerUpdate:
    """A delta passing through a weight's links. Only `commit` changes the weight or its state.

    A user's links, and any before a clip, run one at a time on arrays. The rest run in one kernel.
    State: the next link's delta, which is `sum(parts) / count`; the links that remain; the writes
    to optimizer state that wait for `commit`; and, after `prepare`, the kernel's trace.
    """

    def __init__(
        self, name: str, data: Array, stages: list[Stage], delta: Delta, count: float, step: int
    ) -> None:
        self.name, self.data, self.count, self.step = name, data, float(count), step
        self.ids: Array | None = None
        self.spans: list[Any] = [...]  # for a flat array of several weights, the slice of each
        self._remaining = [(stage, stage.link.optimizer) for stage in stages]
        self._writes: list[tuple[Array, Any]] = []
        self._fused: UpdateTrace | None = None
        self._row_rate: float | None = None  # set if `RowWiseAdagrad`'s kernel is to run
        self._shape, self._module = data.shape, array_module(data)
        if isinstance(delta, SparseRows):
            if not isinstance(delta, DistinctRows):
                _require_rows(delta.ids, len(data))
            self._take_rows(delta.ids)
            delta = [delta.rows]
        elif not isinstance(delta, list | tuple):
            delta = [delta]
        elif len(delta) not in (1, 2):
            raise ValueError(f"a delta comes in one or two parts, not {len(delta)}")
        self.parts = [self._conform(part, "the delta") for part in delta]

    def _take_rows(self, ids: Array) -> None:
        for index, (stage, optimizer) in enumerate(self._remaining):
            require_rowwise(stage.link, self.name)
            if stage.traceable:
                self._remaining[index] = stage, optimizer._for_rows()
        self.ids = to_device(ids, self._module)
        self._shape = (ids.size, *self.data.shape[1:])

    def _conform(self, delta: Any, what: str) -> Array:
        if type(delta) is not type(self.data):
            delta = to_device(delta, self._module)
        if delta.shape != self._shape:
            owner = f"the weight {self.name!r}" if self.name else "the weight"
            raise ValueError(f"{what} has shape {delta.shape}, but {owner} needs {self._shape}")
        return delta if delta.dtype == self.data.dtype else delta.astype(self.data.dtype)

    def advance_to(self, place: Place | None) -> bool:
        """Run the links before `place`, if it is on this weight's route, and say whether it is."""
        for index, (stage, _) in enumerate(self._remaining):
            if stage.link.place == place:
                self._run(index)
                return True
        return False

    def clip(self, norm: float) -> None:
        """Give the global norm to the next link, which is a clip."""
        stage, clip = self._remaining[0]
        self._remaining[0] = stage, clip.for_norm(norm)

    def prepare(self, traces: dict[Any, UpdateTrace]) -> None:
        """Do all that can fail. Weights with the same links and counters share one of `traces`."""
        if self._module is np and not self.data.flags.writeable:
            raise ValueError("the weight's array is read-only: give a copy of it")
        unfused, can_fuse = len(self._remaining), has_kernel(self.data)
        if can_fuse and unfused and self._module is np and self._ends_row_wise():
            self._run(unfused - 1)
            self._row_rate = rate_at(self._remaining[0][1].lr, self.step)
            return
        while can_fuse and unfused and self._remaining[unfused - 1][0].traceable:
            unfused -= 1
        self._run(unfused)
        if self._remaining:
            self._fused = self._trace(traces)

    def _ends_row_wise(self) -> bool:
        """That rule is not elementwise, so it cannot be traced. It has a kernel of its own."""
        stage, optimizer = self._remaining[-1]
        return stage.is_built_in and isinstance(optimizer, RowWiseAdagrad)

    def _trace(self, traces: dict[Any, UpdateTrace]) -> UpdateTrace:
        links = []
        parts: list[object] = [self.count, self.ids is None]
        for stage, optimizer in self._remaining:
            counters = stage.read_numbers()
            links.append((optimizer, stage.arrays, counters))
            parts += stage.link.place, *counters.values()
        if (found := traces.get(key := tuple(parts))) is None:
            found = traces[key] = trace(links, self.count, self.step)
        return found

    def commit(self) -> None:
        """Write the new weight and state."""
        for target, value in self._writes:
            target[self._touched(target)] = value
        if self._row_rate is not None:
            ((stage, rule),) = self._remaining
            scalars, sums = (self.count, self._row_rate, rule.eps), stage.arrays["sum_square"]
            cpu.update_row_wise(self.parts, scalars, self.data, sums, self.ids)
            return
        if self._fused is None:
            self.data[self._touched(self.data)] -= self.parts[0]
            return
        arrays = [self.data]
        for (stage, _), counters in zip(self._remaining, self._fused.counters, strict=True):
            arrays += stage.arrays.values()
            for key, value in counters.items():
                stage.numbers[key][()] = value
        (cpu if self._module is np else cuda).update(self._fused, self.parts, arrays, self.ids)

    def _touched(self, array: Array) -> Any:
        """The index of what this step changes in the weight or in one of its state arrays."""
        return ... if self.ids is None or array.ndim == 0 else self.ids

    def _run(self, link_count: int) -> None:
        """Run the next links unfused. Their new state is not written until `commit`."""
        if link_count == 0:
            return
        total = self.parts[0] if len(self.parts) == 1 else self.parts[0] + self.parts[1]
        delta = self._conform(total / self.count, "the delta")
        weight = read_only(self.data[self._touched(self.data)])
        for stage, optimizer in self._remaining[:link_count]:
            state = {key: array[self._touched(array)] for key, array in stage.arrays.items()}
            if not stage.is_built_in:  # it may write into its state and then fail
                state = {key: array.copy() for key, array in state.items()}
            state |= stage.read_numbers()
            kind = type(optimizer).__name__
            try:
                result = optimizer.update(delta, state, weight, self.step)
            except ValueError as error:
                if "read-only" in str(error):
                    error.add_note(f"{kind}.update may not write to the weight: return the change.")
                raise
            if result is None:
                raise TypeError(f"{kind}.update returned None: it must return the next delta")
            self._defer_writes(stage, state, kind)
            delta = self._conform(result, f"the result of {kind}.update")
            if not stage.is_built_in:  # it may be state too, and the next link may write into it
                delta = delta.copy()
        self.parts, self.count = [delta], 1.0
        del self._remaining[:link_count]

    def _defer_writes(self, stage: Stage, state: State, kind: str) -> None:
        targets = stage.entries()
        if state.keys() != targets.keys():
            raise ValueError(
                f"{kind}.update left the state {sorted(state)}, but init gave {sorted(targets)}: "
                "create every entry in init"
            )
        for key, target in targets.items():
            value = to_device(state[key], array_module(target))
            is_whole = self._touched(target) is ...
            shape = target.shape if is_whole else (self._shape[0], *target.shape[1:])
            if value.shape != shape or not np.can_cast(value.dtype, target.dtype, "same_kind"):
                raise ValueError(
                    f"{kind}.update turned the state {key!r} from {target.dtype} of shape {shape} "
                    f"into {value.dtype} of shape {value.shape}: create it that way in init"
                )
            self._writes.append((target, value))


def _require_rows(ids: Array, length: int) -> None:
    """The kernels check no bounds."""
    if ids.size and (ids[0] < 0 or ids[-1] >= length or (ids[1:] <= ids[:-1]).any()):
        raise IndexError(f"sparse rows need sorted, distinct ids from 0 to {length - 1}, not {ids}")


def has_kernel(data: Array) -> bool:
    """Whether a fused kernel can update this array."""
    return data.dtype.char in "fd" and data.flags.c_contiguous and (on_host(data) or is_cupy(data))
