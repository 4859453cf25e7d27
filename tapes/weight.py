"""The trainable leaf."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np

from tapes.core.array_tape import ArrayTape, require_floating
from tapes.core.methods import ArrayMethods
from tapes.core.nodes import Leaf, Node, SparseLeaf
from tapes.core.recording import Scope, active
from tapes.core.tape import Duplicate
from tapes.devices import Array, array_module, to_host
from tapes.semigroups import ARRAYS, SPARSE_ROWS

Initialiser: TypeAlias = Callable[[np.random.Generator, tuple[int, ...], np.dtype[Any]], Array]
"""`(rng, shape, dtype)` to a new array of that shape and dtype."""


def seed_for(seed: int, name: str) -> int:
    """128 bits that depend on nothing but the seed and a weight's name."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:16], "little")


def _digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


class Weight(ArrayMethods):
    """A trainable array, usable in expressions. Outside a gradient scope it acts as its `data`."""

    is_trainable = True
    is_sparse = False
    """Whether the delta is `SparseRows` instead of an array."""
    name = ""
    """What the default draw goes by; the module that holds the weight sets it."""
    delta: Any = None
    """The sum of what `backward` has been given."""

    _data: Array | None = None
    _initialiser: Initialiser | None = None
    _default_digest: bytes | None = None
    _open_leaf: Node | None = None

    def __init__(self, data: Array) -> None:
        # Optimizers update in place, and the caller's array must not change.
        array = array_module(data).asarray(data).copy(order="C")
        self._declare(array.shape, array.dtype)
        self._data = array

    @classmethod
    def lazy(
        cls, shape: tuple[int, ...], initialiser: Initialiser, dtype: Any = np.float32
    ) -> Self:
        """A weight whose values are drawn from `(seed, name)` when they are first needed."""
        weight = cls.__new__(cls)
        weight._declare(shape, dtype)
        weight._initialiser = initialiser
        return weight

    def _declare(self, shape: tuple[int, ...], dtype: Any) -> None:
        require_floating(np.dtype(dtype), "A weight")
        self._shape = tuple(shape)
        self._dtype: np.dtype[Any] = np.dtype(dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def data(self) -> Array:
        if self._data is None:
            self._data = self._draw(0, self.name)
            self._default_digest = _digest(self._data)
        return self._data

    @data.setter
    def data(self, array: Array) -> None:
        if type(array) is not np.ndarray:
            array = array_module(array).asarray(array)
        if array.shape != self._shape:
            raise ValueError(f"A weight of shape {self._shape} cannot take shape {array.shape}.")
        if array.dtype != self._dtype:
            self._declare(array.shape, array.dtype)
        self._data, self._default_digest = array, None

    @property
    def value(self) -> Array:
        return self.data

    @property
    def is_given(self) -> bool:
        """Whether the values were given, loaded or changed, rather than left to the seed."""
        if self._data is None:
            return False
        return self._default_digest is None or self._default_digest != _digest(self._data)

    def initial(self, seed: int, name: str) -> np.ndarray[Any, Any]:
        """The values that a run starts from. Given ones are not copied, so do not write to them."""
        return to_host(self._data if self.is_given else self._draw(seed, name))

    def _draw(self, seed: int, name: str) -> Array:
        assert self._initialiser is not None
        rng = np.random.default_rng(seed_for(seed, name))
        values = np.asarray(self._initialiser(rng, self._shape, self._dtype), self._dtype, "C")
        if values.shape != self._shape:
            raise ValueError(f"The initialiser of {name!r} gave {values.shape}, not {self._shape}.")
        return values

    def forward(self) -> ArrayTape:
        """A tape on the weight. All that are open at once share one sum, so it steps once."""
        scope = active.get()
        if not self.is_trainable or (scope is not None and not scope.is_recording):
            return ArrayTape(self.data)
        if scope is not None:
            handle = Duplicate(self._graph_node(scope))
            scope.handles.append(handle)
            return ArrayTape._on(self.data, handle)
        if self._open_leaf is not None:
            return ArrayTape._on(self.data, Duplicate(self._open_leaf))
        leaf = self._open_leaf = self._new_leaf(self.backward, None)
        leaf._on_last_close = (functools.partial(delattr, self, "_open_leaf"),)
        return ArrayTape._on(self.data, leaf)

    def backward(self, delta: Any) -> None:
        """Take the whole delta of one pass. Subclasses update `data` here."""
        semigroup = SPARSE_ROWS if self.is_sparse else ARRAYS
        self.delta = delta if self.delta is None else semigroup.combine(self.delta, delta)

    def _needs_delta(self, scope: Scope | None) -> bool:
        return scope is not None and scope.is_recording and self.is_trainable

    def _graph_node(self, scope: Scope | None) -> Node:
        assert scope is not None
        leaf = scope.leaves.get(self)
        if leaf is None:
            sink = functools.partial(scope.deltas.__setitem__, self)
            leaf = scope.leaves[self] = self._new_leaf(sink, scope.into.get(self))
        return leaf

    def _new_leaf(self, sink: Callable[[Any], object], buffer: Array | None) -> Node:
        kind = SparseLeaf if self.is_sparse else Leaf
        return kind(self._shape, self._dtype, sink, buffer)

    def __iadd__(self, other: Any) -> NoReturn:
        raise TypeError(
            "A weight cannot be changed by an in-place operator. Write h = weight + x for a new "
            "value, or change weight.data."
        )

    __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = __iadd__

    def __repr__(self) -> str:
        frozen = "" if self.is_trainable else ", frozen"
        return f"{type(self).__name__}(shape={self._shape}, dtype={self._dtype}{frozen})"
