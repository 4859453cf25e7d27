"""Compressors: fewer bytes for the deltas that workers push, and the updates that they pull."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from parameter_server.checks import check_count, check_floats
from tapes.devices import Array, array_module, read_only, to_device
from tapes.kernels import (
    add_product,
    from_bfloat16,
    orthonormal,
    product,
    saturate,
    scale_columns,
    to_bfloat16,
)

__all__ = ["Compressor", "Half", "LowRank", "TopK"]

Arrays: TypeAlias = dict[str, Array]

_LARGEST_FLOAT16 = 65504.0


class Compressor(ABC):
    """Encodes one weight's delta in one slot. Any object with these three methods will do."""

    def init(self, weight: Array) -> Arrays:
        """The state with which a slot starts for `weight`; the same at every call."""
        return {}

    @abstractmethod
    def encode(self, delta: Array, state: Arrays) -> Arrays:
        """The arrays to send. Entries of `state` may be changed or replaced; `delta` may not."""

    @abstractmethod
    def decode(self, payload: Arrays, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """The delta that `payload` stands for, non-finite if the encoded one was."""


def encoded(compressor: Any, delta: Array, state: Arrays) -> Arrays:
    """What a compressor, which may be the user's, makes of `delta`.

    It gives `state` new arrays, and leaves the old ones as they were.
    """
    if type(compressor) not in (Half, TopK, LowRank):  # which only replace entries
        state.update({key: array.copy() for key, array in state.items()})
    payload = compressor.encode(delta, state)
    if not isinstance(payload, Mapping):
        raise TypeError(
            f"{type(compressor).__name__}.encode must return its arrays by name, as in "
            f"{{'values': array}}, not a {type(payload).__name__}."
        )
    return {key: array_module(each).asarray(each) for key, each in payload.items()}


def decoded(compressor: Any, payload: Arrays, like: Array) -> Array:
    """What a compressor makes of `payload`, with the shape, dtype and device of `like`."""
    protected = {key: read_only(array) for key, array in payload.items()}
    delta = to_device(compressor.decode(protected, like.shape, like.dtype), array_module(like))
    if delta.shape != like.shape:
        raise ValueError(
            f"{type(compressor).__name__}.decode returned an array of shape {delta.shape}, but the "
            f"weight needs {like.shape}."
        )
    return delta.astype(like.dtype, copy=False)


@dataclass
class Half(Compressor):
    """Round to 16 bits. A finite value beyond the format's range becomes its largest."""

    dtype: str = "float16"

    def __post_init__(self) -> None:
        self.dtype = getattr(self.dtype, "__name__", str(self.dtype))
        if self.dtype not in ("float16", "bfloat16"):
            raise ValueError(f"Half's dtype must be 'float16' or 'bfloat16', not {self.dtype!r}")

    def encode(self, delta: Array, state: Arrays) -> Arrays:
        if self.dtype == "bfloat16":
            return {"v": to_bfloat16(delta.reshape(-1))}
        return {"v": saturate(delta.reshape(-1), _LARGEST_FLOAT16).astype(np.float16)}

    def decode(self, payload: Arrays, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        values = from_bfloat16(payload["v"]) if self.dtype == "bfloat16" else payload["v"]
        return values.astype(dtype).reshape(shape)


@dataclass
class TopK(Compressor):
    """Send the largest `fraction` of each delta, and add the rest to the next (error feedback)."""

    fraction: float

    def __post_init__(self) -> None:
        check_floats(self, "fraction", positive=True, most=1)

    def _kept(self, size: int) -> int:
        return min(size, max(1, round(self.fraction * size)))

    def init(self, weight: Array) -> Arrays:
        if self._kept(weight.size) == weight.size:
            return {}
        return {"residual": array_module(weight).zeros(weight.shape, weight.dtype)}

    def encode(self, delta: Array, state: Arrays) -> Arrays:
        kept = self._kept(delta.size)
        if kept == delta.size:
            return {"v": delta.copy()}
        corrected = (state["residual"] + delta).reshape(-1)
        indices = _largest(corrected, kept)
        values = corrected[indices]
        corrected[indices] = 0
        state["residual"] = corrected.reshape(delta.shape)
        return {"i": indices.astype(np.min_scalar_type(delta.size - 1)), "v": values}

    def decode(self, payload: Arrays, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if "i" not in payload:
            return payload["v"].astype(dtype).reshape(shape)
        flat = array_module(payload["v"]).zeros(math.prod(shape), dtype)
        flat[payload["i"]] = payload["v"]
        return flat.reshape(shape)


def _largest(values: Array, count: int) -> Array:
    """Where the `count` largest magnitudes are. NaN is largest; a tie goes to the lower index."""
    module = array_module(values)
    # Without their sign bit, floats sort as integers do, with NaN above infinity.
    integer = np.dtype(f"i{values.dtype.itemsize}")
    magnitudes = values.view(integer) & np.iinfo(integer).max
    threshold = module.partition(magnitudes, values.size - count)[values.size - count]
    candidates = module.flatnonzero(magnitudes >= threshold)
    if candidates.size == count:
        return candidates
    tied = magnitudes[candidates] == threshold
    ties_kept = count - (~tied).sum()
    return candidates[~tied | (tied.cumsum() <= ties_kept)]


@dataclass
class LowRank(Compressor):
    """Send each matrix as two thin factors, with error feedback (Vogels et al., PowerSGD).

    The factors come from one power iteration that starts where the slot's last one ended.
    A vector, or a matrix no larger than its factors, is sent whole. With `half`, the factors go
    as bfloat16, which buys twice the rank for the same bytes.
    """

    rank: int
    half: bool = False

    def __post_init__(self) -> None:
        check_count(self, "rank")

    def init(self, weight: Array) -> Arrays:
        rows, columns = math.prod(weight.shape[:1]), math.prod(weight.shape[1:])
        if self.rank * (rows + columns) >= rows * columns:
            return {}
        module = array_module(weight)
        basis = np.random.default_rng(0).standard_normal((columns, self.rank)).astype(weight.dtype)
        residual = module.zeros(weight.shape, weight.dtype)
        return {"residual": residual, "basis": to_device(basis, module)}

    def encode(self, delta: Array, state: Arrays) -> Arrays:
        if not state:
            return {"v": delta.copy()}
        corrected = (state["residual"] + delta).reshape(delta.shape[0], -1)
        with np.errstate(invalid="ignore"):  # a non-finite delta is for the servers to report
            # Both products are taken transposed, which reads the large matrix in its own order.
            left = orthonormal(product(state["basis"].T, corrected.T).T)
            right = product(left.T, corrected).T
            payload = {"p": self._pack(left), "q": self._pack(right)}
            sent_left, sent_right = self._unpack(payload, corrected.dtype)
            add_product(-sent_left, sent_right.T, corrected)
        # A column of zeros would stay zero for ever, so it keeps its old direction.
        state["basis"] = scale_columns(right, state["basis"])
        state["residual"] = corrected.reshape(delta.shape)
        return payload

    def decode(self, payload: Arrays, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if "v" in payload:
            return payload["v"].astype(dtype).reshape(shape)
        left, right = self._unpack(payload, dtype)
        with np.errstate(invalid="ignore"):
            return product(left, right.T).astype(dtype, copy=False).reshape(shape)

    def _pack(self, factor: Array) -> Array:
        return to_bfloat16(factor) if self.half else array_module(factor).ascontiguousarray(factor)

    def _unpack(self, payload: Arrays, dtype: DTypeLike) -> list[Array]:
        factors = [payload["p"], payload["q"]]
        if self.half:
            return [from_bfloat16(each).astype(dtype, copy=False) for each in factors]
        return factors
