"""A working module's buffers. Each pass starts from the step's values, and reports its changes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from tapes.devices import Array
from tapes.nn.buffers import join
from workers.data.gaps import FLOATS_EXACT_TO
from workers.models.model import Arrays
from workers.models.pytorch import statistics
from workers.models.pytorch.snapshot import TorchSnapshot, can_change
from workers.models.pytorch.tensors import as_tensor, fetch, has_same_bits

_PASSES_PER_AUDIT = 16  # reading every large buffer after each pass would slow the step


class _Call(NamedTuple):
    """One call of a batch norm, with its running statistics before and after."""

    path: str
    size: int  # the values in a channel
    momentum: float | None
    tensors: list[torch.Tensor]


class Buffers:
    """Forward has private tensors, which it may write to or replace.

    State: each buffer's tensor, the places that hold it, and its values at the start of the step;
    those that are made anew for each pass; each tensor's version and address when the pass began;
    the pass's calls of batch norms; and the number of passes.
    """

    def __init__(self, module: nn.Module, snapshot: TorchSnapshot, device: torch.device) -> None:
        self._snapshot, self._device = snapshot, device
        self._own = dict(module.named_buffers())
        self._start = {name: as_tensor(snapshot.initial(name)) for name in self._own}
        self._places: dict[str, list[tuple[dict[str, Any], str]]] = defaultdict(list)
        self._changing = set(snapshot.buffers())
        self._marks: dict[str, tuple[int, int]] = {}
        self._calls: list[_Call] = []
        self._layers, self._passes = dict(module.named_modules()), 0
        self._held = self._count_held()
        names = {id(tensor): name for name, tensor in self._own.items()}
        for path, layer in self._layers.items():
            for key, tensor in layer._buffers.items():
                if tensor is not None:
                    self._places[names[id(tensor)]].append((layer._buffers, key))
            running = {join(path, each) for each in statistics.RUNNING}
            if isinstance(layer, _BatchNorm) and running <= self._changing:
                layer.register_forward_pre_hook(partial(self._before, path), with_kwargs=True)
                layer.register_forward_hook(self._after)

    def bind(self, arrays: Mapping[str, Array]) -> None:
        self._start |= {name: as_tensor(array) for name, array in arrays.items()}
        self._changing.update(arrays)

    def begin_pass(self) -> None:
        self._changing |= self._snapshot.compared
        self._calls = []
        for name, own in self._own.items():
            if name in self._changing or name not in self._marks or self._is_touched(name):
                own.detach_().data = self._start[name].to(self._device, copy=True)
                for holder, key in self._places[name]:
                    holder[key] = own
                self._marks[name] = own._version, own.data_ptr()

    def check_pass(self) -> None:
        for name, start in self._start.items():
            if (shape := getattr(self._current(name), "shape", None)) != start.shape:
                raise ValueError(
                    f"The buffer {name!r} has shape {tuple(start.shape)}, and the job gives it "
                    f"{'None' if shape is None else tuple(shape)}. Register it at its full size."
                )
        if (held := self._count_held()) != self._held:
            self._refuse_new()
            self._held = held
        self._passes += 1
        if self._passes % _PASSES_PER_AUDIT == 0 and self._device.type == "cpu":
            self._refuse_unseen_writes()

    def statistics(self) -> Arrays:
        """What the pass has changed so far, as sums for the leader."""
        calls = [each for each in self._calls if each.size > 1]
        running = {join(each.path, name) for each in self._calls for name in statistics.RUNNING}
        changed = [name for name in self._own if name not in running and self._has_changed(name)]
        tensors = [*map(self._current, changed), *(x for each in calls for x in each.tensors)]
        values, seen = iter(fetch(tensors)), Counter[str]()
        sums: Arrays = {}
        for name in changed:
            sums |= statistics.assignment(name, self._checked(name, next(values)))
        for path, count, momentum, parts in calls:
            old_mean, old_variance, mean, variance, steps = (next(values) for _ in parts)
            # Undoing the update gives the slot's own moments, without another pass over its rows.
            rate = 1 / steps if momentum is None else momentum or 1
            mean = old_mean + (mean - old_mean) / rate
            variance = old_variance + (variance - old_variance) / rate
            sums |= statistics.moments(path, seen[path], count, momentum, mean, variance)
            seen[path] += 1
        return sums

    def _count_held(self) -> int:
        return sum(x is not None for each in self._layers.values() for x in each._buffers.values())

    def _refuse_new(self) -> None:
        known = {(id(holder), key) for each in self._places.values() for holder, key in each}
        for path, layer in self._layers.items():
            for key in layer._buffers.keys() - layer._non_persistent_buffers_set:
                if layer._buffers[key] is not None and (id(layer._buffers), key) not in known:
                    raise ValueError(
                        f"The job makes the buffer {join(path, key)!r} in a pass, so each worker "
                        "would have its own, and the weights file none. Register it with a tensor "
                        "beforehand or, if it is only a cache, with persistent=False."
                    )

    def _refuse_unseen_writes(self) -> None:
        for name in self._own.keys() - self._changing - self._snapshot.compared:
            own, start = self._own[name], self._start[name]
            if own.numel() and not self._is_touched(name) and not has_same_bits(own, start):
                raise ValueError(
                    f"The job has written to the large buffer {name!r} through .data or NumPy, "
                    "which only the first step is watched for, so the change stayed on one "
                    "worker. Write to the buffer itself, under torch.no_grad()."
                )

    def _before(self, path: str, layer: Any, args: Any, kwargs: Any) -> None:
        if layer.training and layer.track_running_stats:
            count = (*args, *kwargs.values())[0].numel() // layer.num_features
            old = [layer.running_mean.clone(), layer.running_var.clone()]
            self._calls.append(_Call(path, count, layer.momentum, old))

    def _after(self, layer: Any, *_: object) -> None:
        if layer.training and layer.track_running_stats:
            self._calls[-1].tensors.extend(getattr(layer, x).clone() for x in statistics.RUNNING)

    def _current(self, name: str) -> torch.Tensor:
        own = self._own[name]
        held = (holder.get(key) for holder, key in self._places[name])
        return next((each for each in held if each is not own), own)  # type: ignore[return-value]

    def _is_touched(self, name: str) -> bool:
        own = self._own[name]
        return self._current(name) is not own or self._marks[name] != (own._version, own.data_ptr())

    def _has_changed(self, name: str) -> bool:
        """A write through `.data`, or by a normalisation, leaves the version as it was."""
        is_touched = self._is_touched(name)
        if is_touched and can_change(self._snapshot.initial(name)):
            return True
        if not is_touched and name not in self._changing and name not in self._snapshot.compared:
            return False
        return not has_same_bits(self._current(name), self._start[name].to(self._device))

    def _checked(self, name: str, values: np.ndarray) -> np.ndarray:
        initial = self._snapshot.initial(name)
        if not can_change(initial):
            raise ValueError(
                f"The job changes the buffer {name!r}, which is {initial.dtype} and so cannot be "
                "averaged over the slots. Keep it in float32, or leave its layer in eval mode."
            )
        if initial.dtype.kind in "iu" and np.abs(values).max(initial=0) >= FLOATS_EXACT_TO:
            raise ValueError(
                f"The job changes the buffer {name!r}, whose integers are too large to be averaged "
                "over the slots exactly. Keep them below 2**53."
            )
        return values
