"""A working module's parameters: binding them to arrays, and taking their gradients."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from tapes.devices import Array, ArrayModule
from workers.models.model import Arrays
from workers.models.pytorch.snapshot import TorchSnapshot
from workers.models.pytorch.tensors import as_tensor, is_aligned
from workers.models.pytorch.writes import written_error


class Parameters:
    """A parameter is a view of its array, unless PyTorch needs other strides or another address.

    State: the memory that each parameter has, and its version at the start of the pass; the arrays
    that are copied there for each pass; and the tensors of the arrays that deltas were written to.
    """

    def __init__(
        self, module: nn.Module, snapshot: TorchSnapshot, xp: ArrayModule, device: torch.device
    ) -> None:
        self._snapshot, self._xp, self._device = snapshot, xp, device
        self._all = dict(module.named_parameters())
        self.trained: dict[str, Any] = {
            name: each for name, each in self._all.items() if each.requires_grad
        }
        self._bound: dict[str, torch.Tensor] = {}
        self._copied: dict[str, torch.Tensor] = {}
        self._versions: list[int] = []
        self._targets: dict[int, tuple[Array, torch.Tensor]] = {}

    def bind(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            values, strides = as_tensor(array), self._snapshot.strides[name]
            view = values.as_strided(values.shape, strides)
            if view.is_contiguous() and view.device == self._device and is_aligned(view):
                self._bound[name] = view
                self._copied.pop(name, None)
                continue
            if name not in self._copied:
                self._bound[name] = values.new_empty_strided(
                    view.shape, strides, device=self._device
                )
            self._copied[name] = values

    def begin_pass(self) -> None:
        for name in self._all.keys() - self._bound.keys():  # frozen, or not in training
            self.bind({name: self._snapshot.initial(name)})
            if (values := self._copied.pop(name, None)) is not None:
                self._bound[name].copy_(values)
        for name, values in self._copied.items():
            self._bound[name].copy_(values)
        for name, parameter in self._all.items():
            # Besides a new binding, cuDNN's flatten_parameters moves one.
            if parameter.data_ptr() != (bound := self._bound[name]).data_ptr() or not bound.numel():
                parameter.data = bound
        self._versions = [each._version for each in self._all.values()]

    def check_pass(self) -> None:
        """Refuse what the pass did to parameters, as it would be lost or depend on the workers."""
        for (name, parameter), version in zip(self._all.items(), self._versions, strict=True):
            has_moved = parameter.data_ptr() != self._bound[name].data_ptr()
            # On a GPU, cuDNN may move a parameter without changing it.
            if parameter.is_cpu if has_moved else parameter._version != version:
                raise written_error(name)
            if parameter.grad is not None:
                raise ValueError("The loss calls backward() itself. Return the loss instead.")
            if parameter.requires_grad and name not in self.trained:
                raise ValueError(
                    f"The job unfreezes {name!r}, which the servers do not hold. Leave it "
                    "trainable, and give its group a learning rate of 0 until it is to learn."
                )

    def refuse_foreign(self, loss: torch.Tensor) -> None:
        own = set(map(id, self.trained.values()))
        for leaf in (getattr(node, "variable", None) for node in _graph_of(loss)):
            if isinstance(leaf, nn.Parameter) and id(leaf) not in own:
                raise ValueError(
                    f"The loss uses a parameter of shape {tuple(leaf.shape)} that is not part of "
                    "the model it was given, so it would never be trained. Reach parameters "
                    "through loss's `model` argument, or freeze that one."
                )

    def backward(
        self,
        loss: torch.Tensor,
        scale: int,
        into: Arrays,
        on_delta: Callable[[str, Array], None] | None,
    ) -> Arrays:
        """The deltas of `scale * loss`. Each is copied out while it is still in the cache."""
        deltas: Arrays = {}
        if on_delta and any(
            isinstance(x, torch.autograd.function.BackwardCFunction) for x in _graph_of(loss)
        ):
            on_delta = None  # it may run a backward pass of its own, and add to a delta again

        def take(name: str, parameter: Any) -> None:
            gradient, parameter.grad = parameter.grad, None
            if gradient is None:
                return
            if name in deltas:
                as_tensor(deltas[name]).add_(gradient)
                return
            deltas[name], target = self._target(name, into)
            if gradient.is_sparse:
                target.zero_().add_(gradient)
            else:
                target.copy_(gradient)
            if on_delta:
                on_delta(name, deltas[name])

        with ExitStack() as hooks:
            for name, each in self.trained.items():
                if each.requires_grad:
                    hooks.enter_context(
                        each.register_post_accumulate_grad_hook(partial(take, name))
                    )
            torch.autograd.backward(loss, torch.full_like(loss, scale))
        return deltas

    def _target(self, name: str, into: Arrays) -> tuple[Array, torch.Tensor]:
        if (array := into.get(name)) is None:
            like = self._snapshot.weights()[name]
            array = self._xp.empty(like.shape, like.dtype)
            return array, as_tensor(array)
        if id(array) not in self._targets:
            self._targets[id(array)] = array, as_tensor(array)
        return self._targets[id(array)]


def _graph_of(loss: torch.Tensor) -> Iterator[Any]:
    seen: set[Any] = {None}
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += (each for each, _ in node.next_functions)
            yield node
