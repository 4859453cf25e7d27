"""The trainable leaf."""

from __future__ import annotations

import functools
import hashlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn, Self, TypeAlias

import numpy as np

from tapes.core.array_tape import ArrayTape, tape_on
from tapes.core.methods import ArrayMethods
from tapes.core.nodes import Leaf, Node, SparseLeaf, require_floating
from tapes.core.scope import Scope, active
from tapes.core.semigroups import ARRAYS, SparseRows
from tapes.core.tape import Duplicate
from tapes.devices import Array, as_array, to_host
from tapes.devices.recording import recorder, refuse

Initialiser: TypeAlias = Callable[[np.random.Generator, tuple[int, ...], np.dtype[Any]], Array]
"""`(rng, shape, dtype)` to a new array of that shape and dtype."""


def seed_for(seed: int, name: str) -> int:
    """128 bits that depend on nothing but the seed and a weight's name."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:16], "little")


def _digest(array: Array) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(array).data).digest()


class Weight(ArrayMethods):
    """A trainable array, usable in expressions. Outside a gradient scope it acts as its `data`.

    State: the values, or the initialiser that will draw them, or the function that waits for them;
    `delta`; the leaf that its tapes share outside a scope; and, for a lazy weight, how its values
    were drawn and read so far.
    """

    is_trainable = True
    is_sparse = False
    """Whether the delta is `SparseRows` instead of an array."""
    name = ""
    """The name that seeds its initial values. The module that holds the weight sets it."""
    delta: Any = None
    """The sum of what `backward` has been given."""

    _data: Array | None = None
    _initialiser: Initialiser | None = None
    _arrival: Callable[[], Array] | None = None
    _default_digest: bytes | None = None
    _open_leaf: Node | None = None

    # A lazy weight's history, for `tapes.nn.naming`.
    _origin: int | None = None  # shared with its clones
    _drawn_as: Mapping[str, str] = {}  # from each of its names to the name whose draw it shares
    _read_as: str | None = None  # the name under which random values were drawn outside a run
    _is_pinned = False  # whether a run keeps those values, because they were copied
    _handed_out: Literal["", "copy", "data"] = ""  # through `state_dict`, or the array itself
    _was_handed_out_here = False  # by this object, and not by the one that it was cloned from
    _was_reported = False
    _was_restarted = False  # so the model's layers do not say how it is drawn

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
        weight._initialiser, weight._origin = initialiser, uuid.uuid4().int
        return weight

    def _restart(self, initialiser: Initialiser) -> None:
        """Drop the values, their history and any tie to a clone; this will draw them instead."""
        self._redraw(None)
        self._initialiser, self._origin, self._drawn_as = initialiser, uuid.uuid4().int, {}
        self._arrival, self._is_pinned, self._was_reported = None, False, False
        self._was_restarted = True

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
    def requires_grad(self) -> bool:
        """PyTorch's name for `is_trainable`."""
        return self.is_trainable

    @requires_grad.setter
    def requires_grad(self, is_trainable: bool) -> None:
        self.is_trainable = is_trainable

    @property
    def data(self) -> Array:
        if (trace := recorder.get()) is not None:
            return trace.load(self, getattr, self, "data")
        self._arrive()
        if self._data is None:
            name = self._local_name
            rng = np.random.default_rng(seed_for(0, name))
            unused = rng.bit_generator.state
            self._data = self._draw_from(rng, name)
            self._default_digest = _digest(self._data)
            self._read_as = None if rng.bit_generator.state == unused else name
        self._handed_out, self._was_handed_out_here = "data", True
        return self._data

    @data.setter
    def data(self, array: Array) -> None:
        if recorder.get() is not None:
            refuse("assigns to a weight")
            array = np.asarray(array)
        if type(array) is not np.ndarray or array.dtype != self._dtype:
            array = as_array(array)
        if array.shape != self._shape:
            raise ValueError(f"A weight of shape {self._shape} cannot take shape {array.shape}.")
        if array.dtype != self._dtype:
            self._declare(array.shape, array.dtype)
        if not self._was_handed_out_here:  # so the array was not computed from the draw
            self._read_as = None
        self._data, self._default_digest, self._arrival = array, None, None

    def _await(self, arrival: Callable[[], Array]) -> None:
        """Drop the values. Whatever needs them first gets them from `arrival`, which may block."""
        self._data, self._arrival = None, arrival

    def _arrive(self) -> None:
        if (arrival := self._arrival) is not None:
            self._data, self._default_digest, self._arrival = arrival(), None, None

    @property
    def value(self) -> Array:
        if (trace := recorder.get()) is not None:
            return trace.load(self, getattr, self, "value")
        if self._data is not None and type(self) is Weight:
            return self._data
        before = self._handed_out, self._was_handed_out_here
        data = self.data
        self._handed_out, self._was_handed_out_here = before  # ops only read
        return data

    @property
    def is_given(self) -> bool:
        """Whether the values were given, loaded or changed, rather than left to the seed."""
        self._arrive()
        if self._data is None:
            return False
        return self._default_digest is None or self._default_digest != _digest(self._data)

    def initial(self, seed: int, name: str) -> np.ndarray[Any, Any]:
        """The values that a run starts from. Given ones are not copied, so do not write to them."""
        return to_host(self._data if self.is_given else self._draw(*self._stream(seed, name)))

    @property
    def _is_lazy(self) -> bool:
        """Whether `data` was never assigned. It may have been changed in place."""
        self._arrive()
        return self._data is None or self._default_digest is not None

    @property
    def _local_name(self) -> str:
        """The name that it is drawn under outside a run."""
        return self._read_as or self._drawn_as.get(self.name, self.name)

    def _stream(self, seed: int, name: str) -> tuple[int, str]:
        """The seed and name that it is drawn under in a run."""
        return (0, self._local_name) if self._is_pinned else (seed, self._drawn_as.get(name, name))

    def _follows_seed(self, seed: int, name: str) -> bool:
        """Whether a run starts it from its layer's draw for that seed and name, not a copy's."""
        if self.is_given or self._was_restarted:
            return False
        stream = self._stream(seed, name)
        return stream == (seed, name) or np.array_equal(self._draw(*stream), self._draw(seed, name))

    def _first_value(self) -> float:
        data = self.value if self._data is None else self._data
        return float(data.item(0)) if data.size else 0.0

    def _redraw(self, name: str | None) -> None:
        """Have the values of `name` from now on or, with None, those of the weight's own name."""
        self._data = self._default_digest = None
        self._read_as, self._handed_out, self._was_handed_out_here = name, "", False

    def __getstate__(self) -> object:
        """A run binds its own values to a copy of the model, and they are not made of the draw."""
        self._arrive()
        state = super().__getstate__()
        return state | {"_was_handed_out_here": False} if isinstance(state, dict) else state

    def _draw(self, seed: int, name: str) -> Array:
        return self._draw_from(np.random.default_rng(seed_for(seed, name)), name)

    def _draw_from(self, rng: np.random.Generator, name: str) -> Array:
        assert self._initialiser is not None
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
            node = self._graph_node(scope)
            return ArrayTape(self.value) if node is None else tape_on(self.value, node)
        refuse("opens a tape by hand")
        if self._open_leaf is not None:
            return ArrayTape._on(self.value, Duplicate(self._open_leaf))
        leaf = self._open_leaf = self._new_leaf(None, self.backward, None)
        leaf._on_last_close = (functools.partial(delattr, self, "_open_leaf"),)
        return ArrayTape._on(self.value, leaf)

    def backward(self, delta: Any) -> None:
        """Take the whole delta of one pass. Subclasses update `data` here."""
        semigroup = SparseLeaf.semigroup if self.is_sparse else ARRAYS
        self.delta = delta if self.delta is None else semigroup.combine(self.delta, delta)

    def _dense(self, delta: SparseRows) -> Array:
        """A sparse delta, in the shape of `data`."""
        return delta.to_dense(len(self))

    def _needs_delta(self, scope: Scope | None) -> bool:
        return scope is not None and scope.is_recording and self._graph_node(scope) is not None

    def _graph_node(self, scope: Scope | None) -> Node | None:
        if scope is None or not self.is_trainable or self in scope.held:
            return None
        leaf: Node | None = scope.leaves.get(self)
        if leaf is None:
            outer = None if scope.outer is None else self._outer_node(scope.outer)
            if scope.targets is not None and self not in scope.targets:
                return outer
            sink = functools.partial(scope.keep_delta, self)
            leaf = scope.leaves[self] = self._new_leaf(scope, sink, scope.into.get(self))
            leaf.outer = outer
        return leaf

    def _outer_node(self, outer: Scope) -> Node | None:
        return self._graph_node(outer)

    def _new_leaf(self, scope: Scope | None, sink: Callable[[Any], object], buffer: Array) -> Node:
        kind = SparseLeaf if self.is_sparse else Leaf
        return kind(self._shape, self._dtype, scope, sink, buffer)

    def __iadd__(self, other: Any) -> NoReturn:
        raise TypeError(
            "A weight cannot be changed by an in-place operator. Write h = weight + x for a new "
            "value, or change weight.data."
        )

    __isub__ = __imul__ = __itruediv__ = __ipow__ = __imatmul__ = __iadd__

    def __repr__(self) -> str:
        frozen = "" if self.is_trainable else ", frozen"
        return f"{type(self).__name__}(shape={self._shape}, dtype={self._dtype}{frozen})"
