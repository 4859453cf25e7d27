"""Gradient checkpointing: activations are dropped, and recomputed for the backward pass.

The graph is built as usual, but its nodes save no arrays. The primitives that ran are listed, and
the first node that needs its arrays runs the list again. No Python of the user's runs twice, so
random draws are the same, and statistics are emitted once.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from tapes.core.array_tape import ArrayTape
from tapes.core.nodes import Node
from tapes.core.primitive import Application, Primitive
from tapes.core.scope import Scope, active
from tapes.core.transformed import Transformed
from tapes.devices import Array
from tapes.devices.recording import recorder

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def checkpoint(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function` with the same results and gradients, but keeping only its inputs in memory."""
    if not callable(function):
        raise TypeError(f"checkpoint takes a function, not {type(function).__name__}.")
    return Checkpointed(function)


class Checkpointed(Transformed):
    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        scope = active.get()
        if scope is None or not scope.is_recording or scope.segment is not None:
            return self.function(*arguments, **options)
        scope.segment = Segment(scope)
        try:
            return self.function(*arguments, **options)
        finally:
            scope.segment = None


def _checksum(array: Array) -> int:
    return zlib.crc32(array.ravel("K"))


class _Step(NamedTuple):
    primitive: Primitive
    parameters: dict[str, Any]
    constants: list[Array]  # the inputs, with None for those in `sources`
    sources: dict[int, int]  # from an input's position to the step that computes it
    nodes: list[Application]
    checksums: dict[int, int]  # of the inputs that the user could write to, by position


class Segment:
    """The primitives that one checkpointed call ran.

    State: the steps that have yet to be recomputed, and the step behind each of their nodes.
    """

    def __init__(self, scope: Scope) -> None:
        self._levels = scope.levels
        self._steps: list[_Step] = []
        self._step_of: dict[Node, int] = {}

    def record(
        self, first: Application, operands: Sequence[Any], values: list[Array], outputs: Any
    ) -> None:
        nodes, node = [], first
        while node._scope not in self._levels:  # A gradient inside the call needs its arrays now.
            node.save(values, outputs)
            if node.outer is None:
                return
            node = node.outer
        sources = {
            position: step
            for position, (x, value) in enumerate(zip(operands, values, strict=True))
            if isinstance(x, ArrayTape) and x.value is value
            if (step := self._source(x._node)) is not None
        }
        constants = [None if i in sources else value for i, value in enumerate(values)]
        level: Application | None = node
        while level is not None:
            nodes.append(level)
            level.segment, self._step_of[level] = self, len(self._steps)
            level = level.outer
        sums = {
            i: _checksum(values[i])
            for i, x in enumerate(operands)
            if type(x) is np.ndarray is type(values[i])
        }
        self._steps.append(_Step(node.primitive, node.parameters, constants, sources, nodes, sums))

    def _source(self, node: Node | None) -> int | None:
        while node is not None and node not in self._step_of:
            node = node.outer
        return None if node is None else self._step_of[node]

    def recompute(self) -> None:
        steps, self._steps, self._step_of = self._steps, [], {}
        last_use = {source: i for i, step in enumerate(steps) for source in step.sources.values()}
        results: dict[int, Array] = {}
        for index, (primitive, parameters, constants, sources, nodes, sums) in enumerate(steps):
            if any(_checksum(constants[i]) != before for i, before in sums.items()):
                raise RuntimeError(
                    f"An array that went into {primitive.name} inside a checkpoint was overwritten "
                    "afterwards, so that op cannot be recomputed. Make a new array instead."
                )
            values = [results[sources[i]] if i in sources else x for i, x in enumerate(constants)]
            if (trace := recorder.get()) is None:
                outputs = primitive.forward(*values, **parameters)
            else:
                outputs = trace.apply(primitive, primitive.forward, *values, **parameters)
            for node in nodes:
                if node.segment is not None:  # or else it is closed already
                    node.segment = None
                    node.save(values, outputs)
            if index in last_use:
                results[index] = outputs[0] if primitive.residuals else outputs
            for source in set(sources.values()):
                if last_use[source] == index:
                    del results[source]
