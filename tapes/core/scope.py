"""The scope that the running code is in: who owns new tapes, and where randomness comes from."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tapes.devices import Array

if TYPE_CHECKING:
    from tapes.core.nodes import Node
    from tapes.core.tape import ReferenceCount
    from tapes.core.weight import Weight


class Emitter(Protocol):
    """A layer that gathers statistics in its forward pass."""

    def absorb_statistics(self, sums: Array) -> None:
        """Fold the sums of one local pass into the layer's buffers."""


class Scope:
    """One forward pass. It owns the first handle of every tape made in it."""

    def __init__(
        self,
        make_rng: Callable[[], np.random.Generator],
        *,
        is_recording: bool,
        into: Mapping[Weight, Array] | None = None,
        keeps_tapes: bool = False,
    ) -> None:
        self.make_rng = make_rng
        self.is_recording = is_recording
        self.into = into or {}
        self.keeps_tapes = keeps_tapes
        self.handles: list[ReferenceCount[Any, Any]] = []
        self.leaves: dict[Weight, Node] = {}
        self.deltas: dict[Weight, Any] = {}
        self.statistics: dict[Any, Array] | None = {} if is_recording else None

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return self.make_rng()


active: ContextVar[Scope | None] = ContextVar("scope", default=None)


@contextlib.contextmanager
def inside(scope: Scope) -> Iterator[None]:
    token = active.set(scope)
    try:
        yield
    finally:
        active.reset(token)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """A block, or a decorated function, whose results are not trainable."""
    scope = active.get() or Scope(local_rng, is_recording=False)
    was_recording, scope.is_recording = scope.is_recording, False
    try:
        with inside(scope):
            yield
    finally:
        scope.is_recording = was_recording


@functools.cache
def local_rng() -> np.random.Generator:
    return np.random.default_rng(0)


def rng() -> np.random.Generator:
    """The slot's random stream; outside a run, one stream for the process, from seed 0."""
    scope = active.get()
    return local_rng() if scope is None else scope.rng


def emit_statistics(emitter: Emitter, sums: Array) -> None:
    """Add to the pass's statistics; outside a gradient scope they are absorbed at once."""
    scope = active.get()
    if scope is None or scope.statistics is None:
        emitter.absorb_statistics(sums)
    elif emitter in scope.statistics:
        scope.statistics[emitter] = scope.statistics[emitter] + sums
    else:
        scope.statistics[emitter] = sums
