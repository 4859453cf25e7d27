"""Batches of sequences that differ in length.

A `PackedSequence` keeps its padding, so no shape follows the lengths, and one trace or one
exported file serves them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np

from tapes.core.dispatch import array_of, value_of
from tapes.devices import Array, array_module, check_range, from_tensor, to_device, to_host
from tapes.kernels.packing import packed_order

__all__ = [
    "PackedSequence",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]

_PYTORCHS_FIELDS = "data", "batch_sizes", "sorted_indices", "unsorted_indices"


@dataclass(eq=False)
class PackedSequence:
    """Sequences for a recurrent layer: `padded`, of shape `(L, N, ...)`, and their `lengths`.

    What lies past a sequence's end is never read. The constructor's arguments and the properties
    are PyTorch's four fields; their shapes follow the lengths, so they cannot be compiled.
    """

    padded: Any
    lengths: Array

    def __init__(
        self, data: Any, batch_sizes: Any, sorted_indices: Any = None, unsorted_indices: Any = None
    ) -> None:
        data, sizes = from_tensor(data), to_host(batch_sizes)
        if (
            sizes.ndim != 1
            or not sizes.all()
            or (np.diff(sizes) > 0).any()
            or sizes.sum() != len(data)
        ):
            raise ValueError(
                f"PackedSequence: batch_sizes must never rise, and add up to the {len(data)} rows "
                f"of data, but are {sizes}. To pack a padded batch, use pack_padded_sequence."
            )
        if unsorted_indices is None and sorted_indices is not None:
            unsorted_indices = np.argsort(to_host(sorted_indices))
        places = np.arange(sizes[0]) if unsorted_indices is None else to_host(unsorted_indices)
        is_running = places < sizes[:, None]
        self.padded = data[np.where(is_running, (sizes.cumsum() - sizes)[:, None] + places, 0)]
        self.lengths = to_device(is_running.sum(0), array_module(value_of(data)))

    @classmethod
    def _of(cls, padded: Any, lengths: Array) -> Self:
        sequence = cls.__new__(cls)
        sequence.padded, sequence.lengths = padded, lengths
        return sequence

    @property
    def data(self) -> Any:
        """The elements of the first step, longest sequence first; then those of the next."""
        order, steps, places = packed_order(to_host(self.lengths))
        return self.padded[steps, order[places]]

    @property
    def batch_sizes(self) -> Array:
        """How many sequences reach each step."""
        return np.bincount(packed_order(to_host(self.lengths))[1])

    @property
    def sorted_indices(self) -> Array:
        return packed_order(to_host(self.lengths))[0]

    @property
    def unsorted_indices(self) -> Array:
        return np.argsort(self.sorted_indices)

    def __array__(self, *details: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "Only a recurrent layer takes a PackedSequence. Unpack it with pad_packed_sequence."
        )

    def __getitem__(self, index: int) -> Any:
        return getattr(self, _PYTORCHS_FIELDS[index])


def is_within(lengths: Array, padded: Any) -> Array:
    """A mask for `padded`, which is True up to each sequence's end."""
    mask = array_module(lengths).arange(len(padded))[:, None] < lengths
    return mask[(..., *[None] * (padded.ndim - 2))]


def pack_padded_sequence(
    input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pair a batch `(L, N, ...)`, or `(N, L, ...)` with `batch_first`, with its lengths.

    No order is needed. `enforce_sorted` refuses lengths that rise, as PyTorch does.
    """
    padded, lengths = from_tensor(input), array_of(lengths)
    if padded.ndim < 2 or lengths.shape != (padded.shape[0 if batch_first else 1],):
        raise ValueError(
            f"pack_padded_sequence: lengths of shape {lengths.shape} do not fit an input of shape "
            f"{padded.shape} with batch_first={batch_first}. Give one for each sequence."
        )
    if lengths.dtype.kind not in "iu":
        raise TypeError(f"pack_padded_sequence: lengths must be integers, not {lengths.dtype}.")
    padded, lengths = np.swapaxes(padded, 0, 1) if batch_first else padded, lengths.astype(np.int64)
    check_range(lengths, 1, len(padded) + 1, "pack_padded_sequence: the length")
    if enforce_sorted:
        advice = "pack_padded_sequence: put the longest first, or pass enforce_sorted=False."
        check_range(lengths[:-1] - lengths[1:], 0, len(padded), f"{advice} A fall in length of")
    return PackedSequence._of(padded, to_device(lengths, array_module(value_of(padded), lengths)))


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Any, Array]:
    """The padded batch and its lengths. It is as long as it was packed, or `total_length`."""
    if not isinstance(sequence, PackedSequence):
        raise TypeError(
            f"pad_packed_sequence needs a PackedSequence, not {type(sequence).__name__}."
        )
    padded, lengths = sequence.padded, sequence.lengths
    if total_length is not None and total_length < len(padded):
        check_range(lengths, 1, total_length + 1, f"With total_length={total_length}, the length")
        padded = padded[:total_length]
    elif total_length is not None and total_length > len(padded):
        padded = _extended(padded, (0, total_length - len(padded)), 0)
    padded = np.where(is_within(lengths, padded), padded, _as_element(padding_value, padded))
    return np.swapaxes(padded, 0, 1) if batch_first else padded, lengths


def pad_sequence(
    sequences: Sequence[Any],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Any:
    """Stack sequences of shape `(length, ...)`, each padded to the longest."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}.")
    arrays = [array_of(each) if value_of(each) is each else each for each in sequences]
    if len({each.shape[1:] for each in arrays}) != 1 or not all(each.ndim for each in arrays):
        raise ValueError(
            "pad_sequence needs one or more sequences that differ only in their first axis, not "
            f"shapes {sorted({each.shape for each in arrays})}."
        )
    longest, side = max(map(len, arrays)), 1 if padding_side == "right" else -1
    padded = [_extended(each, (0, longest - len(each))[::side], padding_value) for each in arrays]
    return np.stack(padded, 0 if batch_first else 1)


def unpad_sequence(padded_sequences: Any, lengths: Any, batch_first: bool = False) -> list[Any]:
    """The opposite of `pad_sequence`."""
    return unpack_sequence(pack_padded_sequence(padded_sequences, lengths, batch_first, False))


def pack_sequence(sequences: Sequence[Any], enforce_sorted: bool = True) -> PackedSequence:
    """Pack sequences of shape `(length, ...)`."""
    lengths = [len(each) for each in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Any]:
    """The opposite of `pack_sequence`."""
    lengths = to_host(packed_sequences.lengths).tolist()
    return [packed_sequences.padded[:length, n] for n, length in enumerate(lengths)]


def _extended(x: Any, margins: tuple[int, ...], value: float) -> Any:
    return np.pad(x, [margins, *[(0, 0)] * (x.ndim - 1)], constant_values=_as_element(value, x))


def _as_element(value: float, x: Any) -> Any:
    """A Python number that leaves the dtype as it is, so that ids stay integers."""
    return x.dtype.type(value).item()
