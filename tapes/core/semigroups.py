"""How two partial results become one: deltas in a tape, across slots, and metrics."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from tapes.devices import Array, array_module, to_device, to_host
from tapes.devices.recording import conversion, recorded

T = TypeVar("T")


class Semigroup(Generic[T]):
    """An associative `combine`, which changes neither of its arguments."""

    def combine(self, left: T, right: T) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define combine(left, right).")


class Monoid(Semigroup[T]):
    """A semigroup with an `empty()` that `combine` ignores."""

    def empty(self) -> T:
        raise NotImplementedError(f"{type(self).__name__} must define empty().")


@dataclass(frozen=True, slots=True, eq=False)
class SparseRows:
    """Some rows of an otherwise zero array. `ids` are sorted, unique int64, on the host."""

    ids: Array
    rows: Array

    def to_dense(self, length: int) -> Array:
        return _spread(self.rows, self.ids, length)


def _spread(rows: Array, places: Array, length: int) -> Array:
    """`length` rows, all zero but those at `places`. Nothing is assigned, so tapes will do."""
    module = array_module(getattr(rows, "value", rows))
    sources = np.full(length, len(places))
    sources[places] = np.arange(len(places))
    padded = np.concatenate([rows, module.zeros((1, *rows.shape[1:]), rows.dtype)])
    return padded[to_device(sources, module)]


@conversion
def as_number(scalar: Any) -> Any:
    """A host scalar as Python's. A NumPy int64 would turn float32 into float64; an int does not."""
    return scalar.item() if isinstance(scalar, np.generic | np.ndarray) else scalar


class Mean:
    """`total / count`, kept apart so that parts of unequal size combine exactly."""

    __slots__ = ("count", "total")
    __array_ufunc__ = None  # Arrays and tapes then leave `penalty + mean` to us.

    def __init__(self, total: Any, count: Any) -> None:
        for name, part in ("total", total), ("count", count):
            if getattr(part, "shape", ()) != ():
                raise ValueError(f"A Mean's {name} must be a scalar, not of shape {part.shape}.")
        if getattr(count, "is_trainable", False):
            raise ValueError("A Mean's count gets no gradient: pass tapes.stop_gradient(count).")
        self.total = total
        self.count: Any = as_number(getattr(count, "value", count))

    def __float__(self) -> float:
        count = float(self.count)
        return float(getattr(self.total, "value", self.total)) / count if count else math.nan

    def __add__(self, penalty: Any) -> Mean:
        if isinstance(penalty, Mean):
            raise TypeError(
                "Two Means cannot be added, as each has its own count. If they count the same "
                "thing, write Mean(a.total + b.total, a.count)."
            )
        return Mean(self.total + penalty * self.count, self.count)

    def __sub__(self, penalty: Any) -> Mean:
        return self.__add__(-penalty)

    def __rsub__(self, other: Any) -> Mean:
        return (-self).__add__(other)

    def __mul__(self, factor: Any) -> Mean:
        if isinstance(factor, Mean):
            return NotImplemented
        return Mean(self.total * factor, self.count)

    def __truediv__(self, divisor: Any) -> Mean:
        if isinstance(divisor, Mean):
            return NotImplemented
        return Mean(self.total / divisor, self.count)

    def __neg__(self) -> Mean:
        return Mean(-self.total, self.count)

    __radd__ = __add__
    __rmul__ = __mul__

    def __format__(self, specification: str) -> str:
        return format(float(self), specification) if specification else repr(self)

    def __repr__(self) -> str:
        return f"Mean(total={self.total!r}, count={self.count!r})"


class Collect:
    """A metric of all rows at once: `arrays` are joined in row order, then given to `function`."""

    __slots__ = ("arrays", "function")

    def __init__(self, function: Callable[..., Any], *arrays: Array) -> None:
        if not callable(function) or not arrays:
            raise TypeError("Collect takes a function, then its arrays: Collect(auc, y, scores).")
        if any(np.ndim(array) == 0 for array in arrays):
            raise ValueError("Collect joins arrays along their rows, so none can be a scalar.")
        self.function = function
        self.arrays = arrays

    def __float__(self) -> float:
        return float(self.function(*map(to_host, self.arrays)))

    def __format__(self, specification: str) -> str:
        return format(float(self), specification) if specification else repr(self)

    def __repr__(self) -> str:
        return f"<Collect of {len(self.arrays[0])} rows: float() gives its value>"


class _Arrays(Monoid[Array]):
    def empty(self) -> Array:
        return 0  # It broadcasts to any shape and takes on any dtype.

    def combine(self, left: Array, right: Array) -> Array:
        return left + right


class SparseRowsMonoid(Monoid[SparseRows]):
    """Adds rows that have the same id. `tapes.SPARSE_ROWS` does so with a kernel."""

    def empty(self) -> SparseRows:
        return SparseRows(np.empty(0, np.int64), np.empty(0, np.float32))

    @recorded
    def combine(self, left: SparseRows, right: SparseRows) -> SparseRows:
        if not len(right.ids):
            return left
        if not len(left.ids):
            return right
        return self._merge(left, right)

    def _merge(self, left: SparseRows, right: SparseRows) -> SparseRows:
        # A stable sort merges two sorted runs in linear time.
        ids = np.sort(np.concatenate([left.ids, right.ids]), kind="stable")
        ids = ids[np.concatenate([[True], ids[1:] != ids[:-1]])]
        first, second = (_spread(x.rows, ids.searchsorted(x.ids), len(ids)) for x in (left, right))
        return SparseRows(ids, first + second)


class _Means(Monoid[Mean]):
    def empty(self) -> Mean:
        return Mean(0, 0)

    def combine(self, left: Mean, right: Mean) -> Mean:
        return Mean(left.total + right.total, left.count + right.count)


class Named(Monoid[Mapping[str, T]]):
    """Mappings, combined name by name. A name on one side only passes through."""

    def __init__(self, semigroup: Semigroup[T]) -> None:
        self.semigroup = semigroup

    def empty(self) -> dict[str, T]:
        return {}

    def combine(self, left: Mapping[str, T], right: Mapping[str, T]) -> dict[str, T]:
        combined = dict(left)
        for name, part in right.items():
            combined[name] = self.semigroup.combine(left[name], part) if name in left else part
        return combined


ARRAYS: Monoid[Array] = _Arrays()
MEANS: Monoid[Mean] = _Means()
