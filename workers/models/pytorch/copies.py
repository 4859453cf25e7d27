"""Deep copies of a module whose functions belong to the copy.

`deepcopy` shares functions, so a hook or lambda that captured `self` would go on using the
original's layers, modes and buffers.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workers.models.snapshot import copy_with


def copy_module(module: nn.Module, replacements: Mapping[int, Any]) -> nn.Module:
    """Each object with one of those ids is replaced."""
    copies = dict(replacements)  # deepcopy adds all that it makes
    with _DetachingCopies():
        copied: nn.Module = copy_with(module, copies)
    made = [vars(x) if isinstance(x, nn.Module) else x for x in copies.values()]
    originals = copies[id(copies)]  # deepcopy's list of what must live for its id to stay unique
    holders: list[Any] = [x for x in made if isinstance(x, dict | list) and x is not originals]
    for holder in holders:
        for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
            if isinstance(value, FunctionType) and (own := _counterpart(value, copies)) != value:
                originals.append(value)
                holder[key] = own
    return copied


class _DetachingCopies(TorchFunctionMode):
    """A module may hold results of an earlier pass, which PyTorch refuses to copy."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def _counterpart(value: Any, copies: dict[int, Any]) -> Any:
    """`value` in the copy: itself, unless it is a part of the module or captures one."""
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if isinstance(value, FunctionType) and id(value) not in copies:
        copies[id(value)] = value  # it may capture itself
        copies[id(value)] = _rebound(value, copies)
    return copies.get(id(value), value)


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    new_cells = tuple(_cell_for(each, copies) for each in cells)
    new_defaults = tuple(_counterpart(each, copies) for each in defaults)
    if list(map(id, cells + defaults)) == list(map(id, new_cells + new_defaults)):
        return function
    rebound = FunctionType(function.__code__, function.__globals__, None, new_defaults, new_cells)
    rebound.__kwdefaults__ = function.__kwdefaults__
    vars(rebound).update({name: _counterpart(x, copies) for name, x in vars(function).items()})
    return rebound


def _cell_for(cell: CellType, copies: dict[int, Any]) -> CellType:
    with suppress(ValueError):  # the variable has no value
        if (value := _counterpart(cell.cell_contents, copies)) is not cell.cell_contents:
            return CellType(value)
    return cell
