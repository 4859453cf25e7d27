"""The scope that the running code is in: who owns new tapes, and where randomness comes from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from tapes.devices import Array
from tapes.devices.recording import recorder, store

MakeRng = Callable[[], np.random.Generator]


class Emitter(Protocol):
    """A layer that gathers statistics in its forward pass."""

    @property
    def module(self) -> Any: ...

    def absorb_statistics(self, sums: Array) -> None:
        """Fold the sums of one local pass into the layer's buffers."""


class Scope:
    """One forward pass, and one level of differentiation.

    A scope that is opened while another is recording is nested in it. An op then gets a node on
    each level that tracks one of its inputs, and the inner backward pass is recorded by the outer.

    Settings:
        parent: the scope that was active when this one was made.
        outer: the parent, if this scope is nested in it.
        targets: the weights that this level tracks; None for all that are trainable.
        into: for each weight, a buffer that its delta may be written to.
        on_delta: given each weight and its delta as soon as that is final.
        keeps_tapes: whether a result that needs no delta is a constant tape, and not an array.
        is_differentiable: whether the backward pass may itself be given tapes.
    State:
        is_recording: false under `no_grad`, and once the forward pass is over.
        forward_done: whether the forward pass is over.
        handles: the handles that the scope closes, oldest first.
        leaves, deltas: each tracked weight's leaf node, and then the sum that reached it.
        statistics: the sums that layers emitted; None if they are to be absorbed at once.
        segment: the running `checkpoint`, if any.
        held: the weights that `no_grad` hides from this level for now.
    """

    def __init__(
        self,
        make_rng: MakeRng,
        *,
        is_recording: bool,
        targets: Container[Any] | None = None,
        into: Mapping[Any, Array] | None = None,
        on_delta: Callable[[Any, Any], object] | None = None,
        keeps_tapes: bool = False,
        is_differentiable: bool = False,
    ) -> None:
        self.parent = parent = active.get()
        self.outer = outer = parent if is_recording and parent and parent.is_recording else None
        self.make_rng, self.targets, self.into = make_rng, targets, into or {}
        self.on_delta = on_delta
        self.keeps_tapes: bool = keeps_tapes or (parent is not None and parent.keeps_tapes)
        self.is_differentiable = is_differentiable or outer is not None
        self.is_recording: bool = is_recording
        self.forward_done = False
        self.handles: list[Any] = []
        self.leaves: dict[Any, Any] = {}
        self.deltas: dict[Any, Any] = {}
        self.statistics: dict[Any, Array] | None = {} if is_recording else None
        self.segment: Any = None
        self.held: frozenset[Any] = parent.held if parent else frozenset()
        if outer is not None:
            self.statistics, self.segment = outer.statistics, outer.segment

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return self.make_rng()

    @property
    def levels(self) -> list[Scope]:
        """This scope and those that it is nested in, innermost first."""
        return [self] if self.outer is None else [self, *self.outer.levels]

    def keep_delta(self, weight: Any, delta: Any) -> None:
        self.deltas[weight] = delta
        if self.on_delta is not None:
            self.on_delta(weight, delta)

    def is_within(self, other: Scope) -> bool:
        return self is other or (self.parent is not None and self.parent.is_within(other))


active: ContextVar[Scope | None] = ContextVar("scope", default=None)
running_primitive: ContextVar[str | None] = ContextVar("running_primitive", default=None)
"""The name of the user's primitive whose forward function is running."""


class inside:
    """A block in which this scope is active. A class is three times as quick as a generator."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = active.set(self._scope)

    def __exit__(self, *details: object) -> None:
        active.reset(self._token)


@contextlib.contextmanager
def no_grad(*modules: Any) -> Iterator[None]:
    """A block, or a decorated function, whose results are not trainable.

    Given modules, it only makes constants of their weights. Gradients still pass through them.
    """
    if others := [each for each in modules if not hasattr(each, "named_weights")]:
        raise TypeError(f"no_grad takes modules, not a {type(others[0]).__name__}.")
    scope = active.get() or Scope(local_rng, is_recording=False)
    weights = [weight for each in modules for weight in each.named_weights().values()]
    was_recording, held = scope.is_recording, {level: level.held for level in scope.levels}
    scope.is_recording = was_recording and bool(modules)
    for level in held:
        level.held = level.held.union(weights)
    try:
        with inside(scope):
            yield
    finally:
        scope.is_recording = was_recording
        for level in held:
            level.held = held[level]


@functools.cache
def local_rng() -> np.random.Generator:
    return np.random.default_rng(0)


def rng() -> np.random.Generator:
    """The slot's random stream; outside a run, one stream for the process, from seed 0."""
    if name := running_primitive.get():
        raise RuntimeError(
            f"The primitive {name} draws random numbers, but it may be computed again and must "
            "then give the same result. Draw outside it, and pass the numbers in."
        )
    scope, trace = active.get(), recorder.get()
    generator = local_rng() if scope is None else scope.rng
    return generator if trace is None else trace.generator(generator)


def emit_statistics(emitter: Emitter, sums: Array) -> None:
    """Add to the pass's statistics; outside a gradient scope they are absorbed at once."""
    scope = active.get()
    if scope is None or scope.statistics is None:
        store(emitter.module, emitter.absorb_statistics, sums)
    elif emitter in scope.statistics:
        scope.statistics[emitter] = scope.statistics[emitter] + sums
    else:
        scope.statistics[emitter] = sums
