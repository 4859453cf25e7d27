"""A PyTorch module as the driver sees it: NumPy arrays, and the module with empty tensors."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrize

from parameter_server.storage.sharding import WeightSpec
from tapes import Weight
from tapes.devices import Array
from workers.models.model import Arrays
from workers.models.pytorch import refusals, settings, statistics
from workers.models.pytorch.copies import copy_module
from workers.models.pytorch.tensors import as_tensor, copy_of
from workers.models.snapshot import MismatchError, ModelSnapshot

_SMALL_BYTES = 1 << 14  # a larger buffer stays with the workers until a step changes it


class Constant(Weight):
    """A frozen parameter or a large buffer, of any dtype. Its values come from the job."""

    is_trainable = False

    def __init__(self, data: np.ndarray, is_buffer: bool) -> None:
        self.data, self.is_buffer = data, is_buffer

    @property
    def data(self) -> Array:
        return self._data

    @data.setter
    def data(self, array: Array) -> None:
        self._data, self._shape, self._dtype = array, array.shape, array.dtype


class TorchSnapshot(ModelSnapshot):
    """It shares no memory with the user's module, and its arrays are shared by a node's workers.

    `strides` has the layout of each parameter, and `settings` PyTorch's own. `compared` has the
    buffers that stay with the workers and are checked after every pass: small ones that the leader
    cannot keep, and those that the dry run sees written.
    """

    draws_alike_on_devices = trains_on_one_row = False

    def __init__(self, module: nn.Module) -> None:
        refusals.check_layers(module)
        parameters, tensors = dict(module.named_parameters()), tensors_of(module)
        refusals.check_tensors(tensors)
        self._saved_names = _saved_names(module, tensors)
        self._weights: dict[str, Weight] = {}
        self._buffers: dict[str, np.ndarray] = {}
        self.compared: set[str] = set()
        for name, tensor in tensors.items():
            array = copy_of(tensor)
            is_small_buffer = name not in parameters and _is_small(name, array)
            if refusals.is_trained(tensor):
                self._weights[name] = Weight(array)
            elif is_small_buffer and can_change(array):
                self._buffers[name] = array
            else:
                self._weights[name] = Constant(array, is_buffer=name not in parameters)
                if is_small_buffer:
                    self.compared.add(name)
        self.strides = {name: torch.empty_like(x).stride() for name, x in parameters.items()}
        self.settings = settings.current()
        self._skeleton, self._parametrized = _skeleton_of(module)

    def copy(self) -> Self:
        other = copy.copy(self)
        other._weights = {name: copy.copy(weight) for name, weight in self._weights.items()}
        return other

    def weights(self) -> dict[str, Weight]:
        return self._weights

    def buffers(self) -> dict[str, np.ndarray]:
        return self._buffers

    def initial(self, name: str) -> Array:
        """A parameter's or buffer's values, which must not be written to."""
        return self._buffers[name] if name in self._buffers else self._weights[name].data

    def saved_names(self) -> dict[str, str]:
        return self._saved_names

    def layers(self) -> dict[str, str]:
        return {name: type(each).__name__ for name, each in self._skeleton.named_modules()}

    def embeddings(self) -> set[str]:
        layers = (
            x for x in self._skeleton.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)
        )
        tables = {id(weight) for each in layers for weight in each.parameters(recurse=False)}
        return {name for name, x in self._skeleton.named_parameters() if id(x) in tables}

    def libraries(self) -> dict[str, str]:
        return {"torch": f"{torch.__version__} for {torch.backends.cpu.get_cpu_capability()}"}

    def statistics_folder(self) -> Callable[[Arrays, Arrays], Arrays]:
        arrays = {name: self.initial(name) for name, _ in self._skeleton.named_buffers()}
        return partial(
            statistics.fold, {k: WeightSpec(x.shape, x.dtype) for k, x in arrays.items()}
        )

    def working_model(self, seed: int) -> Self:
        return self

    def empty_module(self) -> nn.Module:
        """A new module whose parameters and buffers have no elements yet."""
        module = copy_module(self._skeleton, {})
        for layer in map(module.get_submodule, self._parametrized):
            parametrize._inject_new_class(layer)
            for name in layer.get_submodule("parametrizations")._modules:
                parametrize._inject_property(layer, name)
        return module

    def module(self) -> nn.Module:
        """It is on the CPU."""
        module = self.empty_module()
        for name, tensor in tensors_of(module).items():
            values = as_tensor(self.initial(name))
            strides = self.strides.get(name, values.stride())
            tensor.data = values.new_empty_strided(values.shape, strides).copy_(values)
        return module

    @staticmethod
    def trainable(module: nn.Module) -> dict[str, bool]:
        return {name: each.requires_grad for name, each in module.named_parameters()}

    @staticmethod
    def restore(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
        own = module.state_dict()
        MismatchError.check(own.keys() - arrays.keys(), sorted(arrays.keys() - own.keys()))
        for name, array in arrays.items():
            if (shape := tuple(own[name].shape)) != array.shape:
                raise MismatchError(f"{name!r} has shape {shape}, and {array.shape} in the run.")
        own.update((name, as_tensor(array)) for name, array in arrays.items())  # keeps its versions
        module.load_state_dict(own)


def tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Each parameter and buffer once, under its first name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def can_change(buffer: np.ndarray) -> bool:
    """Whether the slots' values of it can be averaged and sent."""
    return buffer.dtype.kind in "biuf"


def _is_small(name: str, buffer: np.ndarray) -> bool:
    return buffer.size > 0 and (buffer.nbytes <= _SMALL_BYTES or name.endswith(statistics.RUNNING))


def _saved_names(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    names, saved = {id(tensor): name for name, tensor in tensors.items()}, {}
    for key, value in module.state_dict(keep_vars=True).items():
        if id(value) not in names:
            raise ValueError(
                f"The model's state_dict has {key!r}, which is neither a parameter nor a buffer, "
                "so the weights file could not hold it. Register it as a buffer."
            )
        saved[key] = names[id(value)]
    if lost := {name for name, x in tensors.items() if refusals.is_trained(x)} - {*saved.values()}:
        raise ValueError(
            f"The model's state_dict leaves out the parameter {min(lost)!r}, so what it learns "
            "would be lost. Freeze it, or let state_dict have it."
        )
    return saved


def _skeleton_of(module: nn.Module) -> tuple[nn.Module, list[str]]:
    """A copy that can be pickled, and the layers that had to lose their parametrized classes."""
    blanks: dict[int, Any] = {}
    for tensor in tensors_of(module).values():
        blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
        if isinstance(tensor, nn.Parameter):
            blank = nn.Parameter(blank, tensor.requires_grad)
        vars(blank).update(vars(tensor))
        blanks[id(tensor)] = blank
    skeleton = copy_module(module, blanks)
    layers = {path: x for path, x in skeleton.named_modules() if parametrize.is_parametrized(x)}
    for layer in layers.values():
        layer.__class__ = parametrize.type_before_parametrizations(layer)
    return skeleton, list(layers)
