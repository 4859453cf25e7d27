"""Tensors and arrays over the same memory, and a job's batches and results as either."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from tapes import Collect, Mean
from tapes.devices import Array, dtype_named
from workers.data.ragged import Ragged
from workers.data.rows import Records

_ALIGNMENT = 64  # PyTorch's own. The last bits of a BLAS can follow the addresses that it is given


def as_tensor(array: Array) -> torch.Tensor:
    """A NumPy or CuPy array, without a copy. The tensor of a read-only one does not know that."""
    if not array.size:  # it may have no address
        array = np.empty(array.shape, array.dtype)
    if array.dtype.kind == "V":  # only bfloat16 comes here as that
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    is_plain = isinstance(array, np.ndarray) and array.flags.writeable
    return torch.from_numpy(array) if is_plain else torch.from_dlpack(array)  # type: ignore[attr-defined]


def copy_of(tensor: torch.Tensor) -> np.ndarray:
    """A new, aligned array on the host, in C order."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    is_bfloat16 = copy.dtype == torch.bfloat16
    array: np.ndarray = copy.view(torch.int16 if is_bfloat16 else copy.dtype).numpy()
    return array.view(dtype_named("bfloat16")) if is_bfloat16 else array


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % _ALIGNMENT == 0


def has_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike `torch.equal`, it holds for NaNs."""
    return torch.equal(
        *(x.detach().reshape(-1).contiguous().view(torch.uint8) for x in (first, second))
    )


def fetch(tensors: Sequence[torch.Tensor]) -> list[np.ndarray]:
    """Their flat values, as float64 on the host. A GPU sends each dtype in one transfer."""
    found: dict[int, np.ndarray] = {}
    for kind in {(each.dtype, each.device) for each in tensors}:
        alike = {n: x.detach() for n, x in enumerate(tensors) if (x.dtype, x.device) == kind}
        values = torch.cat([x.reshape(-1) for x in alike.values()]).cpu().double().numpy()
        ends = np.cumsum([x.numel() for x in alike.values()])
        found.update(zip(alike, np.split(values, ends[:-1]), strict=True))
    return [found[place] for place in range(len(tensors))]


def column_on(device: torch.device, column: Any) -> Any:
    """A batch's numbers as tensors. Text, times and other objects stay as they are."""
    if isinstance(column, Ragged):
        return Ragged(*(column_on(device, part) for part in column))
    if isinstance(column, Records | dict):
        return {name: column_on(device, part) for name, part in column.items()}
    if isinstance(column, PackedSequence):
        return column.to(device)  # type: ignore[arg-type]
    if isinstance(column, np.ndarray):
        if column.dtype == object and not column.ndim:  # one object, as `collate` returned it
            return column_on(device, column.item())
        if column.dtype.kind not in "biufc":
            return column
        column = as_tensor(np.require(column, column.dtype.newbyteorder("="), ("C", "A", "W")))
    elif not isinstance(column, torch.Tensor):
        if not hasattr(column, "__cuda_array_interface__"):
            return column
        column = as_tensor(column)
    column = column.to(device)
    return column if is_aligned(column) else column.clone()


def plain(value: Any) -> Any:
    """A metric or a prediction, with arrays on the host in place of its tensors."""
    if isinstance(value, Mean):
        return Mean(plain(value.total), plain(value.count))
    if isinstance(value, Collect):
        return Collect(value.function, *map(plain, value.arrays))
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
