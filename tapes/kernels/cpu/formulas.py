"""The elementwise routines, each in one pass. Operands broadcast, and may be numbers.

One whose first operand is named `delta` keeps zero deltas zero. Results are laid out in memory as
the first other operand of full size is, so feature maps stay channels-last.
"""

import functools
import inspect
import math
import typing
from typing import Any, NamedTuple

import numpy as np

from tapes.devices import Array
from tapes.kernels import distances, exponentials, rectifiers
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.cpu.operands import aligned_empty
from tapes.kernels.layout import dense
from tapes.kernels.routine import FLOAT32, Routine

Sizes = tuple[int, ...]

_RANK = 3  # of the kernel's loops
_loop = LateModule("formula_loop")


class Compiled:
    """A routine's formula, and what its signature says."""

    def __init__(self, routine: Routine[..., Any]) -> None:
        signature = inspect.signature(routine.plain)
        self.name, self.formula = routine.plain.__name__, routine.plain
        self.takes_delta = "delta" in signature.parameters
        self.results = len(typing.get_args(signature.return_annotation)) or 1

    def __call__(self, *operands: Any) -> Any:
        arrays, plan = self._arranged(operands)
        results = [aligned_empty(*plan.in_order) for _ in range(self.results)]
        _loop.fill(self.name, results, arrays, plan)
        if self.results == 1:
            return results[0].transpose(plan.way_back)
        return tuple(each.transpose(plan.way_back) for each in results)

    def total(self, *operands: Any) -> Array:
        return _loop.total(self.name, *self._arranged(operands))

    def _arranged(self, operands: tuple[Any, ...]) -> tuple[list[Array], "Plan"]:
        arrays = [np.asarray(each, FLOAT32) for each in operands]
        while (plan := _plan(self.takes_delta, *[(x.shape, x.strides) for x in arrays])).unfit:
            for place in plan.unfit:
                whole = np.broadcast_to(arrays[place], plan.shape)
                arrays[place] = dense(whole.transpose(plan.order)).transpose(plan.way_back)
        return arrays, plan


class Plan(NamedTuple):
    """How the kernel walks through some operands."""

    shape: Sizes  # of the results
    order: Sizes  # their axes, outermost in memory first
    in_order: Sizes  # their shape in that order
    way_back: Sizes
    sizes: Sizes  # of the loops, each of which stands for some neighbouring axes
    strides: tuple[Sizes, ...]  # of each operand in those loops
    kinds: tuple[tuple[int, bool], ...]  # each operand's rank, and whether a row shares one value
    unfit: Sizes  # the operands that must be copied first


@functools.lru_cache(1024)
def _plan(takes_delta: bool, *layouts: tuple[Sizes, Sizes]) -> Plan:
    shape = np.broadcast_shapes(*(sizes for sizes, _ in layouts))
    if 0 in shape:  # strides mean nothing then, and no copy would change them
        layouts = tuple((sizes, (0,) * len(sizes)) for sizes, _ in layouts)
    steps = [_steps(*layout, len(shape)) for layout in layouts]
    long = [axis for axis, size in enumerate(shape) if size != 1]
    full = (each for each in steps[takes_delta:] + steps if all(each[axis] for axis in long))
    lead = next(full, [0] * len(shape))
    by_step = iter(sorted(long, key=lambda axis: -abs(lead[axis])))
    order = tuple(next(by_step) if axis in long else axis for axis in range(len(shape)))

    loops: list[tuple[int, list[int]]] = []  # each one's size, and the operands' strides
    for axis in (axis for axis in order if axis in long):
        size, along = shape[axis], [each[axis] for each in steps]
        if loops and loops[-1][1] == [step * size for step in along]:
            size *= loops.pop()[0]
        loops.append((size, along))
    is_deep = len(loops) > _RANK
    loops = [(1, [0] * len(steps))] * (_RANK - len(loops)) + loops
    sizes, strides = zip(*loops, strict=True)
    strides = tuple(zip(*strides, strict=True))

    packed = tuple(math.prod(sizes[n + 1 :]) * FLOAT32.itemsize for n in range(len(sizes)))
    unfit = tuple(
        place
        for place, each in enumerate(strides)
        if each[-1] not in (0, FLOAT32.itemsize) or (is_deep and any(each) and each != packed)
    )
    kinds = tuple((len(own), not each[-1]) for (own, _), each in zip(layouts, strides, strict=True))
    in_order, way_back = tuple(shape[axis] for axis in order), tuple(np.argsort(order).tolist())
    return Plan(shape, order, in_order, way_back, sizes, strides, kinds, unfit)


def _steps(shape: Sizes, strides: Sizes, rank: int) -> list[int]:
    """The strides of an array that is broadcast."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return [0] * (rank - len(own)) + own


COMPILED: dict[str, Compiled] = {}
for _routine in (*exponentials.FORMULAS, *rectifiers.FORMULAS, *distances.FORMULAS):
    _version = Compiled(_routine)
    COMPILED[_version.name] = _version
    _routine.register_cpu(_version)
    _routine.least_size = 1 << 10  # these compile in milliseconds
distances.total.least_size = 1 << 10


@distances.total.register_cpu
def total(x: Array, loss: Routine[..., Array], *others: Any) -> Array:
    return COMPILED[loss.plain.__name__].total(x, *others)
