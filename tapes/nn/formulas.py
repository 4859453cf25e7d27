"""What the ops that are one elementwise formula share."""

from typing import Any

from tapes.core.zero_deltas import keep_zeros
from tapes.kernels.cpu.late import suits_kernels
from tapes.kernels.routine import Routine
from tapes.nn.module import Module


def chain(routine: Routine[..., Any], delta: Any, *operands: Any) -> Any:
    """A formula's rule. Under a higher derivative, the routine's plain version gets tapes."""
    arrays = [each for each in operands if type(each) is not float]
    if suits_kernels(routine.least_size, delta, *arrays):  # that version keeps the zeros itself
        return routine.cpu(delta, *operands)
    found = routine.plain(delta, *operands)
    if isinstance(found, tuple):
        return tuple(keep_zeros(each, delta) for each in found)
    return keep_zeros(found, delta)


class WithoutSettings(Module):
    """An activation that takes only `inplace`, which is accepted for ported code, and unused."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace
