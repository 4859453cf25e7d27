"""The modules that cannot be trained, each refused by name before a run starts."""

from collections.abc import Mapping

import torch
from torch import nn

_UNWRAP = "Give the Job the module inside it: the workers share out each batch themselves."
_CLASSES = {
    "DataParallel": _UNWRAP,
    "DistributedDataParallel": _UNWRAP,
    "FullyShardedDataParallel": _UNWRAP,
    "FSDPModule": "Give the Job the module as it was before fully_shard.",
    "OptimizedModule": "Give the Job the module as it was before torch.compile.",
    "ScriptModule": "Give the Job the module as it was before torch.jit.",
    "SyncBatchNorm": "Use a plain batch norm, which normalises the rows of each slot.",
}
_TRAINED = torch.float16, torch.float32, torch.float64
_INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_STORED = *_TRAINED, *_INTEGERS, torch.bool, torch.bfloat16, torch.complex64


def check_layers(module: nn.Module) -> None:
    for path, layer in module.named_modules():
        subject = f"The model's {path!r}" if path else "The model"
        for kind in type(layer).__mro__:
            if kind.__module__.startswith("torch.") and (advice := _CLASSES.get(kind.__name__)):
                raise TypeError(f"{subject} is of class {kind.__name__}. {advice}")
        if layer._compiled_call_impl is not None:
            raise TypeError(f"{subject} is compiled in place. {_CLASSES['OptimizedModule']}")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise ValueError(
                f"{subject} has max_norm, with which forward writes to its weight. Only the "
                "optimizer may. Normalise the rows that it returns instead."
            )


def check_callers_modes() -> None:
    """They reach no worker, and autocast would keep its casts of the first step's weights."""
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
        raise ValueError(
            "The run was started inside torch.autocast, which would not reach its workers. "
            "Put `with torch.autocast(...)` inside the loss instead."
        )
    if torch.is_inference_mode_enabled():
        raise ValueError("The run was started inside torch.inference_mode. Start it outside.")


def check_tensors(tensors: Mapping[str, torch.Tensor]) -> None:
    """`tensors` has each parameter and buffer once."""
    owners: dict[int, str] = {}
    for name, tensor in tensors.items():
        if fault := _fault_of(tensor):
            kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
            raise ValueError(f"The {kind} {name!r} {fault}")
        other = owners.setdefault(tensor.data_ptr(), name) if tensor.numel() else name
        if other != name and (is_trained(tensor) or is_trained(tensors[other])):
            raise ValueError(
                f"{other!r} and {name!r} are two tensors over the same memory, and would come "
                "apart. Tie weights by giving both layers one Parameter, or clone one of them."
            )


def is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def _fault_of(tensor: torch.Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "is lazy, and has no shape yet. Call the model once before you give it to the Job."
    if tensor.is_meta:
        return "is on the meta device, and has no values. Load or initialise it first."
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return f"is a {type(tensor).__name__}. Only plain tensors and Parameters can be sent."
    if tensor.layout != torch.strided:
        return f"has the layout {tensor.layout}. Make it dense, or keep it as a plain attribute."
    if is_trained(tensor) and tensor.dtype not in _TRAINED:
        return (
            f"is {tensor.dtype}, which the servers cannot train. Freeze it, or keep it in float32: "
            "as pairs of reals if it is complex, and with torch.autocast in the loss for bfloat16."
        )
    if tensor.dtype not in _STORED:
        return f"is {tensor.dtype}, which a weights file cannot hold. Convert it."
    if is_trained(tensor) and (tensor._backward_hooks or tensor._post_accumulate_grad_hooks):
        return "has a gradient hook, which no copy of it keeps. Do that in an optimizer instead."
    return None
