"""The trainable leaf."""

from __future__ import annotations

import functools
import hashlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn, Self, TypeAlias

import numpy as np

from tapes.core.array_tape import ArrayTape, require_floating
from tapes.core.methods import ArrayMethods
from tapes.core.nodes import Leaf, Node, SparseLeaf
from tapes.core.recording import Scope, active
from tapes.core.tape import Duplicate
from tapes.devices import Array, as_array, to_host
from tapes.semigroups import ARRAYS, SPARSE_ROWS

Initialiser: TypeAlias = Callable[[np.random.Generator, tuple[int, ...], np.dtype[Any]], Array]
"""`(rng, shape, dtype)` to a new array of that shape and dtype."""

_PLACES = np.unique(np.geomspace(1, 1 << 40, 160).astype(np.int64)) - 1


def seed_for(seed: int, name: str) -> int:
    """128 bits that depend on nothing but the seed and a weight's name."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:16], "little")


def _digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


def sampled_places(size: int) -> Array:
    """A few flat positions, dense at the start and the same for arrays of any size."""
    return _PLACES[: _PLACES.searchsorted(size)]


def sample_of(array: Array) -> bytes:
    """Enough of a host array to recognise random values by, as float32."""
    with np.errstate(over="ignore"):
        return bytes(array.flat[sampled_places(array.size)].astype(np.float32).data)


class Reading(NamedTuple):
    """A lazy weight's values as they were seen outside a run: those of seed 0 and `name`."""

    name: str
    sample: bytes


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
    _was_changed = False  # in place, as `is_given` found
    _open_leaf: Node | None = None

    # A lazy weight's history, from which `tapes.nn.naming` tells copies from coincidences.
    _origin: int | None = None  # shared with its clones
    _drawn_as: Mapping[
        str, str
    ] = {}  # for a name of its own, the name of the clone that it follows
    _readings: tuple[Reading, ...] = ()
    _reading: Reading | None = None  # the one that holds outside a run
    _is_pinned = False  # whether that one holds in a run too
    _was_exposed = False  # through `data`, which can be written to
    _was_reported = False
    _compared_as: object = None

    def __init__(self, data: Array) -> None:
        # Optimizers update in place, and the caller's array must not change.
        array = as_array(data).copy(order="C")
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
            name = self._local_name
            self._data = self._draw(0, name)
            self._default_digest = _digest(self._data)
            self._note(Reading(name, sample_of(self._data)))
        self._was_exposed = True
        return self._data

    @data.setter
    def data(self, array: Array) -> None:
        if type(array) is not np.ndarray or array.dtype != self._dtype:
            array = as_array(array)
        if array.shape != self._shape:
            raise ValueError(f"A weight of shape {self._shape} cannot take shape {array.shape}.")
        if array.dtype != self._dtype:
            self._declare(array.shape, array.dtype)
        self._data, self._default_digest = array, None

    @property
    def value(self) -> Array:
        if self._was_exposed:
            return self.data
        data, self._was_exposed = self.data, False  # ops only read
        return data

    @property
    def is_given(self) -> bool:
        """Whether the values were given, loaded or changed, rather than left to the seed."""
        if self._data is None:
            return False
        if self._is_lazy and not self._was_changed:
            self._was_changed = self._default_digest != _digest(self._data)
        return self._was_changed or not self._is_lazy

    def initial(self, seed: int, name: str) -> np.ndarray[Any, Any]:
        """The values that a run starts from. Given ones are not copied, so do not write to them."""
        return to_host(self._data if self.is_given else self._draw(*self._stream(seed, name)))

    @property
    def _is_lazy(self) -> bool:
        """Whether `data` was never assigned. It may have been changed in place."""
        return self._data is None or self._default_digest is not None

    @property
    def _local_name(self) -> str:
        """The name that it is drawn under outside a run."""
        return self._reading.name if self._reading else self._drawn_as.get(self.name, self.name)

    def _stream(self, seed: int, name: str) -> tuple[int, str]:
        """The seed and name that it is drawn under in a run."""
        return (0, self._local_name) if self._is_pinned else (seed, self._drawn_as.get(name, name))

    def _note(self, reading: Reading) -> None:
        self._reading = reading
        if reading not in self._readings:
            self._readings += (reading,)

    def _read_as(self, reading: Reading | None) -> None:
        """Have the values of `reading` from now on or, with None, those of the weight's name."""
        if reading != self._reading:
            self._data = self._default_digest = self._reading = None
        if reading:
            self._note(reading)

    def __getstate__(self) -> object:
        """Every way of copying or pickling comes here, and gives both sides one origin."""
        if self._initialiser is not None and self._origin is None:
            self._origin = uuid.uuid4().int
        return super().__getstate__()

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
            return ArrayTape(self.value)
        if scope is not None:
            handle = Duplicate(self._graph_node(scope))
            scope.handles.append(handle)
            return ArrayTape._on(self.value, handle)
        if self._open_leaf is not None:
            return ArrayTape._on(self.value, Duplicate(self._open_leaf))
        leaf = self._open_leaf = self._new_leaf(self.backward, None)
        leaf._on_last_close = (functools.partial(delattr, self, "_open_leaf"),)
        return ArrayTape._on(self.value, leaf)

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
