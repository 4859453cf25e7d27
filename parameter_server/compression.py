"""Compressors: fewer bytes for the deltas that workers push, and the updates that they pull."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from parameter_server.checks import check_count, check_floats
from tapes.devices import Array, array_module, to_device
from tapes.kernels import product

__all__ = ["Compressor", "Half", "LowRank", "TopK"]

Arrays: TypeAlias = dict[str, Array]

_LARGEST = {"float16": 65504.0, "bfloat16": (2 - 2**-7) * 2.0**127}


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
    """What a compressor, which may be the user's, makes of `delta`."""
    payload = compressor.encode(delta, state)
    if not isinstance(payload, Mapping):
        raise TypeError(
            f"{type(compressor).__name__}.encode must return its arrays by name, as in "
            f"{{'values': array}}, not a {type(payload).__name__}."
        )
    return {key: array_module(each).asarray(each) for key, each in payload.items()}


@dataclass
class Half(Compressor):
    """Round to 16 bits. A finite value beyond the format's range becomes its largest."""

    dtype: str = "float16"

    def __post_init__(self) -> None:
        self.dtype = getattr(self.dtype, "__name__", str(self.dtype))
        if self.dtype not in _LARGEST:
            raise ValueError(f"Half's dtype must be 'float16' or 'bfloat16', not {self.dtype!r}")

    def encode(self, delta: Array, state: Arrays) -> Arrays:
        module, largest = array_module(delta), _LARGEST[self.dtype]
        flat = delta.reshape(-1).astype(np.promote_types(delta.dtype, np.float32), copy=False)
        flat = module.where(module.isinf(flat), flat, flat.clip(-largest, largest))
        if self.dtype == "float16":
            return {"v": flat.astype(np.float16)}
        # A bfloat16 is the upper half of a float32; integers round it on any device, ties to even.
        bits = flat.astype(np.float32, copy=False).view(np.uint32)
        upper = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return {"v": module.where(module.isnan(flat), 0x7FC0, upper).astype(np.uint16)}

    def decode(self, payload: Arrays, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        values = payload["v"]
        if self.dtype == "bfloat16":
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(dtype).reshape(shape)


_BFLOAT16 = Half("bfloat16")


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
        module = array_module(delta)
        corrected = (state["residual"] + delta).reshape(delta.shape[0], -1)
        with np.errstate(invalid="ignore"):  # a non-finite delta is for the servers to report
            left = _orthonormal(product(corrected, state["basis"]))
            right = product(corrected.T, left)
            payload = {"p": self._pack(left), "q": self._pack(right)}
            corrected -= self.decode(payload, corrected.shape, corrected.dtype)
            # A column of zeros would stay zero for ever, so it keeps its old direction.
            peaks = abs(right).max(axis=0)
            state["basis"] = module.where(peaks > 0, right / peaks, state["basis"])
        state["residual"] = corrected.reshape(delta.shape)
        return payload

    def _pack(self, factor: Array) -> Array:
        return _BFLOAT16.encode(factor, {})["v"].reshape(factor.shape) if self.half else factor

    def decode(self, payload: Arrays, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        if "v" in payload:
            return payload["v"].astype(dtype).reshape(shape)
        left, right = payload["p"], payload["q"]
        if self.half:
            left, right = (_BFLOAT16.decode({"v": x}, x.shape, dtype) for x in (left, right))
        with np.errstate(invalid="ignore"):
            return product(left, right.T).astype(dtype, copy=False).reshape(shape)


def _orthonormal(sketch: Array) -> Array:
    """The Q of a tall matrix's QR decomposition.

    LAPACK's last bits follow the processor, so float32 gets Householder's reflections from here.
    """
    module = array_module(sketch)
    if module is not np or sketch.dtype != np.float32:
        found = module.linalg.qr(sketch.astype(np.float64))[0]
        return module.ascontiguousarray(found, dtype=sketch.dtype)
    columns, normals = sketch.T.astype(np.float64, order="C"), []
    for k, column in enumerate(columns):
        normal = column[k:]
        normal[0] += math.copysign(_length(normal), normal[0])
        normals.append(normal / (_length(normal) or 1.0))
        _reflect(columns[k + 1 :, k:], normals[k])
    basis = np.eye(*columns.shape)
    for k in reversed(range(len(basis))):
        _reflect(basis[k:, k:], normals[k])
    return basis.T.astype(np.float32, order="C")


def _length(vector: Array) -> float:
    return math.sqrt(np.square(vector).sum())


def _reflect(vectors: Array, normal: Array) -> None:
    vectors -= 2 * (vectors * normal).sum(axis=1, keepdims=True) * normal
