"""One weight's share of a step, from its delta to the write."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from parameter_server.optim.base import State
from parameter_server.optim.combining import Place, require_rowwise
from parameter_server.optim.fusion import cpu, cuda
from parameter_server.optim.fusion.tracing import Trace, trace
from parameter_server.optim.state import Stage, beside
from tapes.core.semigroups import SparseRows
from tapes.devices import Array, on_host, read_only
from tapes.devices.cuda import is_cupy

Delta: TypeAlias = Array | Sequence[Array] | SparseRows
Kernel: TypeAlias = Callable[[Trace, Sequence[Array], list[Array], Array | None], None]


class OptimizerUpdate:
    """A delta on its way through a weight's links. Only `commit` changes the weight or its state.

    The delta that the next link would see is always `sum(parts) / count`. Links run one at a time
    on arrays when they must: a user's, and any before a clip. The rest run in one kernel.
    """

    def __init__(
        self, name: str, data: Array, stages: list[Stage], delta: Delta, count: float, step: int
    ) -> None:
        self.name, self.data, self.count, self.step = name, data, float(count), step
        self.ids: Array | None = None
        self.spans: list[Any] = [...]  # the weights in it, if it is several end to end
        self._ahead = [(stage, stage.link.optimizer) for stage in stages]
        self._writes: list[tuple[Array, Any]] = []
        self._fused: tuple[Kernel, Trace] | None = None
        self._shape = data.shape
        if isinstance(delta, SparseRows):
            self._take_rows(delta.ids)
            delta = [delta.rows]
        elif not isinstance(delta, list | tuple):
            delta = [delta]
        elif len(delta) not in (1, 2):
            raise ValueError(f"a delta comes in one or two parts, not {len(delta)}")
        self.parts = [self._conform(part, "the delta") for part in delta]

    def _take_rows(self, ids: Array) -> None:
        # The kernels check no bounds.
        if ids.size and (ids[0] < 0 or ids[-1] >= len(self.data) or (ids[1:] <= ids[:-1]).any()):
            raise IndexError(
                f"sparse rows need sorted, distinct ids from 0 to {len(self.data) - 1}, not {ids}"
            )
        for index, (stage, optimizer) in enumerate(self._ahead):
            require_rowwise(stage.link, self.name)
            if stage.traceable:
                self._ahead[index] = stage, optimizer._for_rows()
        self.ids = beside(ids, self.data)
        self._shape = (ids.size, *self.data.shape[1:])

    def _conform(self, delta: Any, what: str) -> Array:
        if type(delta) is not type(self.data):
            delta = beside(delta, self.data)
        if delta.shape != self._shape:
            owner = f"the weight {self.name!r}" if self.name else "the weight"
            raise ValueError(f"{what} has shape {delta.shape}, but {owner} needs {self._shape}")
        return delta if delta.dtype == self.data.dtype else delta.astype(self.data.dtype)

    def advance_to(self, place: Place | None) -> bool:
        """Run the links before `place`, if it is on this weight's route, and say whether it is."""
        for index, (stage, _) in enumerate(self._ahead):
            if stage.link.place == place:
                self._run(index)
                return True
        return False

    def clip(self, norm: float) -> None:
        """Tell the next link, a clip, the norm that was agreed."""
        stage, clip = self._ahead[0]
        self._ahead[0] = stage, clip.given(norm)

    def prepare(self, traces: dict[Any, Trace]) -> None:
        """Do all that can fail. Weights with the same links and counters share one of `traces`."""
        if on_host(self.data) and not self.data.flags.writeable:
            raise ValueError("the weight's array is read-only: give a copy of it")
        plain = len(self._ahead)
        if kernel := _kernel_for(self.data):
            while plain and self._ahead[plain - 1][0].traceable:
                plain -= 1
        self._run(plain)
        if kernel and self._ahead:
            self._fused = kernel, self._trace(traces)

    def _trace(self, traces: dict[Any, Trace]) -> Trace:
        counters = [stage.read_numbers() for stage, _ in self._ahead]
        places = [stage.link.place for stage, _ in self._ahead]
        key = (self.count, self.ids is None, *places, *[tuple(c.values()) for c in counters])
        if key not in traces:
            links = zip(self._ahead, counters, strict=True)
            traces[key] = trace(
                [(optimizer, [*stage.arrays], own) for (stage, optimizer), own in links],
                self.count,
                self.step,
            )
        return traces[key]

    def commit(self) -> None:
        """Write the new weight and state."""
        for target, value in self._writes:
            target[self._touched(target)] = value
        if self._fused is None:
            self.data[self._touched(self.data)] -= self.parts[0]
            return
        kernel, traced = self._fused
        arrays = [self.data]
        for (stage, _), counters in zip(self._ahead, traced.counters, strict=True):
            arrays += stage.arrays.values()
            for key, value in counters.items():
                stage.numbers[key][()] = value
        kernel(traced, self.parts, arrays, self.ids)

    def _touched(self, array: Array) -> Any:
        """The index of what this step changes in the weight or in one of its state arrays."""
        return ... if self.ids is None or array.ndim == 0 else self.ids

    def _run(self, link_count: int) -> None:
        """The plain chain: pass the delta through the next links, holding back their new state."""
        if link_count == 0:
            return
        total = self.parts[0] if len(self.parts) == 1 else self.parts[0] + self.parts[1]
        delta = self._conform(total / self.count, "the delta")
        weight = read_only(self.data[self._touched(self.data)])
        for stage, optimizer in self._ahead[:link_count]:
            state = {key: array[self._touched(array)] for key, array in stage.arrays.items()}
            if not stage.traceable:  # it may write into its state and then fail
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
            self._hold_back(stage, state, kind)
            delta = self._conform(result, f"the result of {kind}.update")
            if not stage.traceable:  # it may be state too, and the next link may write into it
                delta = delta.copy()
        self.parts, self.count = [delta], 1.0
        del self._ahead[:link_count]

    def _hold_back(self, stage: Stage, state: State, kind: str) -> None:
        targets = stage.entries()
        if state.keys() != targets.keys():
            raise ValueError(
                f"{kind}.update left the state {sorted(state)}, but init gave {sorted(targets)}: "
                "create every entry in init"
            )
        for key, target in targets.items():
            value = beside(state[key], target)
            shape = target.shape if self._touched(target) is ... else self._shape
            if value.shape != shape or not np.can_cast(value.dtype, target.dtype, "same_kind"):
                raise ValueError(
                    f"{kind}.update turned the state {key!r} from {target.dtype} of shape {shape} "
                    f"into {value.dtype} of shape {value.shape}: create it that way in init"
                )
            self._writes.append((target, value))


def has_kernel(data: Array) -> bool:
    return _kernel_for(data) is not None


def _kernel_for(data: Array) -> Kernel | None:
    """What runs a trace on this array, if anything can."""
    if data.dtype.char not in "fd" or not data.flags.c_contiguous:
        return None
    if not on_host(data):
        return cuda.update if is_cupy(data) else None
    return cpu.update
