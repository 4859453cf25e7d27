"""The loop around an elementwise formula. This module imports llvmlite, so import it late."""

import math
from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.devices.emitter import (
    Float,
    Int,
    Mutable,
    Vector,
    current_builder,
    divide_up,
    loop,
    minimum,
    prefix_mask,
    select,
)
from tapes.devices.lanes import Lanes, keep_zeros
from tapes.kernels.cpu.formulas import COMPILED, Compiled, Plan
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share
from tapes.kernels.cpu.maps.vectors import FLOAT, LANES, LINE, Count, constant, load, vectors

_GRAIN, _BLOCK = 1 << 14, 1 << 10  # elements that are worth a thread; and in an item, at most


def fill(name: str, results: list[Array], operands: list[Array], plan: Plan) -> None:
    """Write what the formula of that name gives to the C-ordered `results`."""
    _run(name, *results, *operands, plan=plan, is_summed=False)


def total(name: str, operands: list[Array], plan: Plan) -> Array:
    """The sum of what it gives. Each lane of each item is summed apart, whatever the threads."""
    sums = np.empty(_items(plan) * LANES, np.float32)
    _run(name, sums, *operands, plan=plan, is_summed=True)
    return sums.sum()


def _items(plan: Plan) -> int:
    count, height, width = plan.sizes
    return count * height * -(-width // _BLOCK)


def _run(name: str, *arrays: Array, plan: Plan, is_summed: bool) -> None:
    _map(
        arrays,
        (plan.sizes, plan.strides),
        items=_items(plan),
        worth=math.prod(plan.sizes) // _GRAIN,
        name=name,
        kinds=plan.kinds,
        is_summed=is_summed,
    )


@EmittedKernel
def _map(share: Share, *given: Any, name: str, kinds: tuple[Any, ...], is_summed: bool) -> None:
    """An item is one block of a row."""
    compiled = COMPILED[name]
    *arrays, (_, height, width), strides = given
    results, operands = arrays[: compiled.results], arrays[compiled.results :]
    across = divide_up(width, _BLOCK)
    for item in loop(share.first, share.last):
        row, start = item // across, item % across * _BLOCK
        targets = [each.data + (row * width + start) * FLOAT for each in results]
        sources = [
            each.data + row // height * outer + row % height * down + start * along
            for each, (outer, down, along) in zip(operands, strides, strict=True)
        ]
        shared = [
            Float.load(source).splat(LANES) if is_shared else None
            for source, (_, is_shared) in zip(sources, kinds, strict=True)
        ]
        sums = Mutable(constant(0))
        for at, count in vectors(minimum(width - start, _BLOCK)):
            pairs = zip(sources, shared, strict=True)
            found = _apply(compiled, [value or load(source + at, count) for source, value in pairs])
            if is_summed:
                sums.value += _first(found[0], count)
            else:
                for target, part in zip(targets, found, strict=True):
                    part.store(target + at, count)
        if is_summed:
            sums.value.store(results[0].data + item * LINE)


def _apply(compiled: Compiled, operands: list[Vector]) -> list[Vector]:
    lanes = [Lanes(current_builder.get(), each.llvm) for each in operands]
    found = compiled.formula(*lanes)
    parts = found if compiled.results > 1 else [found]
    return [Vector((keep_zeros(x, lanes[0]) if compiled.takes_delta else x).value) for x in parts]


def _first(values: Vector, count: Count) -> Vector:
    """With zeros in the lanes that are not in use."""
    return values if count is None else select(Int(prefix_mask(LANES, count)), values, constant(0))
