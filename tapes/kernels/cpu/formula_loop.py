"""The loop around an elementwise formula. This module imports llvmlite, so import it late."""

from typing import Any

from tapes.devices import Array
from tapes.devices.emitter import Float, Vector, current_builder, divide_up, loop, maximum, minimum
from tapes.devices.lanes import Lanes, keep_zeros
from tapes.kernels.cpu.formulas import COMPILED, Plan
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share
from tapes.kernels.cpu.maps.vectors import FLOAT, LANES, load, vectors

_GRAIN = 1 << 14  # elements


def run(name: str, results: list[Array], operands: list[Array], plan: Plan) -> None:
    """Fill the C-ordered `results` with the formula of that name."""
    count, height, width = plan.sizes
    if size := results[0].size:
        items, numbers = count * height * -(-width // LANES), (plan.sizes, plan.strides)
        arrays = *results, *operands
        _map(arrays, numbers, items=items, worth=size // _GRAIN, name=name, kinds=plan.kinds)


@EmittedKernel
def _map(share: Share, *given: Any, name: str, kinds: tuple[tuple[int, bool], ...]) -> None:
    """An item is one vector of a row."""
    compiled, builder = COMPILED[name], current_builder.get()
    *arrays, (_, height, width), strides = given
    results, operands = arrays[: compiled.results], arrays[compiled.results :]
    across = divide_up(width, LANES)
    for row in loop(share.first // across, divide_up(share.last, across)):
        start = maximum(share.first - row * across, 0) * LANES
        stop = minimum((share.last - row * across) * LANES, width)
        targets = [each.data + (row * width + start) * FLOAT for each in results]
        sources = [
            each.data + row // height * outer + row % height * down + start * along
            for each, (outer, down, along) in zip(operands, strides, strict=True)
        ]
        shared = [
            Float.load(source).splat(LANES) if is_shared else None
            for source, (_, is_shared) in zip(sources, kinds, strict=True)
        ]
        for at, count in vectors(stop - start):
            values = [
                Lanes(builder, (value or load(source + at, count)).llvm)
                for source, value in zip(sources, shared, strict=True)
            ]
            found = compiled.formula(*values)
            for target, part in zip(targets, found if len(targets) > 1 else [found], strict=True):
                part = keep_zeros(part, values[0]) if compiled.takes_delta else part
                Vector(part.value).store(target + at, count)
