"""ReLU and its delta, on flat arrays."""

from tapes.devices import Array
from tapes.devices.emitter import minimum, select
from tapes.kernels.cpu.maps.emitted import EmittedKernel, Share, Tensor
from tapes.kernels.cpu.maps.layout import GRAIN
from tapes.kernels.cpu.maps.vectors import LANES, LINE, constant, greater, load, vectors


def gate(out: Array, x: Array, *delta: Array) -> None:
    """The ReLU of `x`; or, given a delta, that where `x` is positive."""
    lines, worth = -(-len(x) // LANES), len(x) // GRAIN
    _gate((out, x, *delta), items=lines, worth=worth, is_delta=bool(delta))


@EmittedKernel
def _gate(share: Share, out: Tensor, x: Tensor, *delta: Tensor, is_delta: bool) -> None:
    start, zero = share.first * LINE, constant(0)
    for offset, count in vectors(minimum(share.last * LANES, x.shape[0]) - share.first * LANES):
        value = load(x.data + start + offset, count)
        if is_delta:
            value = select(greater(value, zero), load(delta[0].data + start + offset, count), zero)
        else:
            value = value.at_least(zero)
        value.store(out.data + start + offset, count)
