"""PyTorch's process-wide settings that decide results. A worker takes the driver's."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import backends


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _determinism() -> tuple[bool, bool]:
    is_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), is_lenient


def _set_determinism(flags: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(flags[0], warn_only=flags[1])


# Each one's getter and setter. Setting an older TF32 flag changes the newer, so those come last.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "determinism": (_determinism, _set_determinism),
    "mkldnn": _attribute(backends.mkldnn, "enabled"),
    "cudnn": _attribute(backends.cudnn, "enabled"),
    "cudnn benchmark": _attribute(backends.cudnn, "benchmark"),
    "cudnn determinism": _attribute(backends.cudnn, "deterministic"),
    "cudnn tf32": _attribute(backends.cudnn, "allow_tf32"),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "precision": _attribute(backends, "fp32_precision"),
    "cuda matmul precision": _attribute(backends.cuda.matmul, "fp32_precision"),
    "cudnn conv precision": _attribute(backends.cudnn.conv, "fp32_precision"),  # type: ignore[attr-defined]
    "cudnn rnn precision": _attribute(backends.cudnn.rnn, "fp32_precision"),
    "mkldnn matmul precision": _attribute(backends.mkldnn.matmul, "fp32_precision"),  # type: ignore[attr-defined]
}


def current() -> dict[str, Any]:
    found = {}
    for name, (read, _) in _SETTINGS.items():
        # An older TF32 flag cannot be read once a newer one is set, and versions differ in those.
        with suppress(RuntimeError, AttributeError):
            found[name] = read()
    return found


def adopt(wanted: Mapping[str, Any]) -> None:
    for name, value in wanted.items():
        if current().get(name) != value:
            _SETTINGS[name][1](value)
