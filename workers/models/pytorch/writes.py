"""Stops a pass before it writes to a parameter. It is slow, so only dry runs use it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


def written_error(name: str) -> ValueError:
    return ValueError(
        f"The job's forward pass writes to the parameter {name!r}, which only the optimizer may "
        "change. Compute a new tensor from it, as with clamp in place of clamp_; or, if it is not "
        "trained, make it a buffer."
    )


class WriteWatcher(TorchDispatchMode):
    """Sees every op, even one through `.data`, which no version counter does.

    It refuses a write to a parameter, and adds the name of a written buffer to `written`.
    """

    supports_higher_order_operators = True

    def __init__(self, tensors: Mapping[str, torch.Tensor], written: set[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tensors, self._written = tensors, written
        self._names = {_memory_of(x): name for name, x in tensors.items() if x.numel()}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import the compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for place, formal in enumerate(op._schema.arguments if hasattr(op, "_schema") else ()):
            if formal.alias_info and formal.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(formal.name)
                for each in given if isinstance(given, list | tuple) else [given]:
                    self._note(each)
        return op(*args, **kwargs)

    def _note(self, target: Any) -> None:
        is_dense = type(target) in (torch.Tensor, nn.Parameter) and target.layout == torch.strided
        if is_dense and (name := self._names.get(_memory_of(target))):
            if isinstance(self._tensors[name], nn.Parameter):
                raise written_error(name)
            self._written.add(name)


def _memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
