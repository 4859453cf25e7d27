"""Buffer updates. A pass only emits sums, which are added over the slots and then applied once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from tapes.core.dispatch import value_of
from tapes.core.scope import active
from tapes.devices import Array, array_module, on_host, read_only, to_device, to_host
from tapes.devices.recording import recorded, recorder, store

Module: TypeAlias = Any  # `nn.Module`, which is built on this file

READ_ONLY = (
    "While gradients are taken, the buffers of {} cannot be written in place. Assign instead, "
    "as in self.total = self.total + x, and the slots' values are averaged."
)


class Statistic(NamedTuple):
    """The key of a pass's sums: the module that folds them into its buffers, and their name."""

    module: Module
    name: str

    def absorb_statistics(self, sums: Array) -> None:
        current = self.module._buffers
        self.module._buffers = {**current, **self.module._fold(self.name, current, sums)}


def name_statistics(model: Module, statistics: Mapping[Statistic, Array]) -> dict[str, Array]:
    """A pass's statistics by dotted name: flat float64 sums, to be added across slots."""
    if not statistics:
        return {}
    paths = {id(module): path for path, module in model.named_modules().items()}
    for module, _ in statistics:
        if id(module) not in paths:
            raise ValueError(
                f"A {type(module).__name__} that is not part of the model changes its buffers, "
                "which would be lost. Make it an attribute of the model, or call its eval()."
            )
    return {join(paths[id(module)], name): sums for (module, name), sums in statistics.items()}


def fold_statistics(
    model: Module, buffers: Mapping[str, Array], sums: Mapping[str, Array]
) -> dict[str, Array]:
    """All the buffers after a step whose slots emitted `sums`. No argument is changed."""
    folded = dict(buffers)
    modules = model.named_modules() if sums else {}
    for full_name in sorted(sums):
        path, _, name = full_name.rpartition(".")
        module = modules[path]
        current = {buffer: folded[join(path, buffer)] for buffer in module._buffers}
        for buffer, array in module._fold(name, current, sums[full_name]).items():
            folded[join(path, buffer)] = array
    return folded


def read(module: Module, name: str) -> Array:
    """A buffer as `forward` sees it: with this pass's assignment, and safe from its writes."""
    trace, emitted = recorder.get(), _emitted()
    array = module._buffers[name] if trace is None else trace.load(module, _stored, module, name)
    if emitted is None:
        return array
    if (sums := emitted.get(Statistic(module, name))) is not None:
        array = average(sums, array)
    if not on_host(array):
        return array.copy()  # a device's array cannot be made read-only
    return read_only(to_host(array))


def assign(module: Module, name: str, value: Any) -> None:
    """Replace a buffer or, while gradients are taken, emit its new value."""
    current, emitted = module._buffers[name], _emitted()
    value = value_of(value)
    xp = array_module(value, current)
    array = to_device(value, xp)
    if emitted is None:
        store(module, _replace, module, name, array.astype(current.dtype, order="C"))
    elif array.shape != current.shape:
        raise ValueError(
            f"The buffer {type(module).__name__}.{name} has shape {current.shape}, and cannot take "
            f"shape {array.shape} in training. Register it at its full size."
        )
    else:
        emitted[Statistic(module, name)] = xp.concatenate([xp.ones(1), array.ravel()])


def _stored(module: Module, name: str) -> Array:
    return module._buffers[name]


def _replace(module: Module, name: str, array: Array) -> None:
    module._buffers = {**module._buffers, name: array}


@recorded
def average(sums: Array, like: Array) -> Array:
    """The mean of the assigned values, from their count followed by their sum."""
    xp = array_module(like)
    mean = to_device(sums[1:] / sums[0], xp).reshape(like.shape)
    return xp.asarray(mean if like.dtype.kind == "f" else xp.rint(mean)).astype(like.dtype)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _emitted() -> dict[Any, Array] | None:
    scope = active.get()
    return None if scope is None else scope.statistics
