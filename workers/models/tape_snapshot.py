"""A `tapes.nn.Module` as the driver sees it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from tapes import Weight, nn
from tapes.devices import to_host
from tapes.nn.buffers import fold_statistics
from tapes.nn.keyed_tables import KeyedTable, keys_name
from workers.models.model import Arrays
from workers.models.snapshot import MismatchError, ModelSnapshot, copy_with

_SHARED_BYTES = 1 << 16  # a snapshot copies only the arrays smaller than this


class TapeSnapshot(ModelSnapshot):
    """A copy that later changes to the module do not reach, except writes into its large arrays."""

    draws_alike_on_devices = trains_on_one_row = True

    def __init__(self, module: nn.Module) -> None:
        arrays = _arrays_of(*module.named_modules().values(), *module.named_weights().values())
        large = {key: each for key, each in arrays.items() if each.nbytes >= _SHARED_BYTES}
        self._module: nn.Module = copy_with(module, large)

    def copy(self) -> Self:
        return type(self)(self._module)

    def weights(self) -> dict[str, Weight]:
        return self._module.named_weights()

    def buffers(self) -> dict[str, np.ndarray]:
        return {name: to_host(array) for name, array in self._module.named_buffers().items()}

    def saved_names(self) -> dict[str, str]:
        module = self._module
        # The names of `state_dict`, without the copies that it would make of every table.
        persistent = set(module.load_state_dict({}, strict=False).missing_keys)
        names = *module.named_weights(), *persistent.intersection(module.named_buffers())
        return {name: name for name in names} | module.weight_aliases()

    def layers(self) -> dict[str, str]:
        return {name: type(each).__name__ for name, each in self._module.named_modules().items()}

    def embeddings(self) -> set[str]:
        layers = self._module.named_modules().values()
        tables = {id(each.weight) for each in layers if isinstance(each, nn.Embedding)}
        return {name for name, weight in self.weights().items() if id(weight) in tables}

    def libraries(self) -> dict[str, str]:
        return {}

    def statistics_folder(self) -> Callable[[Arrays, Arrays], Arrays]:
        """Its module has no weights: the servers have no use for frozen ones, however large."""
        weights = self.weights().values()
        blanks = {id(weight): Weight.lazy(weight.shape, _zeros, weight.dtype) for weight in weights}
        arrays = _arrays_of(*self._module.named_modules().values())
        return partial(fold_statistics, copy_with(self._module, arrays | blanks))

    def working_model(self, seed: int) -> nn.Module:
        """A private copy to bind weights to. It shares their arrays."""
        # Any other array is copied: `forward` may write to it, and an actor's arrives read-only.
        module: nn.Module = copy_with(self._module, _arrays_of(*self.weights().values()))
        for name, weight in module.named_weights().items():
            if not weight.is_trainable:
                weight.data = weight.initial(seed, name)
        return module

    def module(self) -> nn.Module:
        return copy.deepcopy(self._module)

    @staticmethod
    def trainable(module: nn.Module) -> dict[str, bool]:
        weights = module.named_weights().items()
        keys = {keys_name(n): x.is_trainable for n, x in weights if isinstance(x, KeyedTable)}
        return {name: weight.is_trainable for name, weight in weights} | keys

    @staticmethod
    def restore(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
        """Tables stay on the disk."""
        weights = module.named_weights()
        tables = {name for name, weight in weights.items() if weight.is_sparse and name in arrays}
        keyed = {name for name in tables if isinstance(weights[name], KeyedTable)}
        for name in tables:
            table, rows = weights[name], arrays[name]
            if not isinstance(table, KeyedTable):
                table.data = rows
            elif keys_name(name) in arrays and rows.shape[1:] == table.shape[1:]:
                table.assign(arrays[keys_name(name)], rows)
            else:
                raise MismatchError(f"{name!r} is no dynamic table of that width there.")
        names = {name: name for name in weights} | module.weight_aliases()
        placed = {alias for alias, name in names.items() if name in tables}
        placed |= {keys_name(alias) for alias, name in names.items() if name in keyed}
        rest = {name: array for name, array in arrays.items() if name not in placed}
        try:
            report = module.load_state_dict(rest, strict=False)
        except ValueError as error:
            raise MismatchError(str(error).partition(" To keep")[0]) from None
        MismatchError.check(set(report.missing_keys) - placed, list(report.unexpected_keys))


def _zeros(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.zeros(shape, dtype)


def _arrays_of(*parts: object) -> dict[int, Any]:
    """The arrays among the attributes of those modules or weights, by id."""
    return {id(each): each for each in _arrays_in([vars(part) for part in parts], set())}


def _arrays_in(holder: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(holder, dict | list | tuple):
        if id(holder) not in seen:
            seen.add(id(holder))
            for each in holder.values() if isinstance(holder, dict) else holder:
                yield from _arrays_in(each, seen)
    elif hasattr(type(holder), "nbytes") and hasattr(holder, "strides"):
        yield holder
