"""Kernels on channels-last feature maps, written with `tapes.devices.emitter`.

Vectors run along the channels, 16 lanes on any processor, and the shapes alone fix each sum's
order. `emitted` compiles and calls a kernel. `direct`, `winograd` and `depthwise` are the methods
of convolution, all built on the product in `panels`. Each file is imported at its first use.
"""

from typing import Any

from tapes.kernels import columns as _columns
from tapes.kernels import layout as _layout
from tapes.kernels import resampling as _resampling
from tapes.kernels import windows as _windows
from tapes.kernels.cpu.late import LateModule
from tapes.kernels.routine import Routine


def _register(file: str, routine: Routine[..., Any], least_size: int = 1 << 10) -> None:
    routine.least_size = least_size  # these kernels load and compile in milliseconds
    module, name = LateModule(f"maps.{file}"), routine.plain.__name__
    routine.register_cpu(lambda *arguments: getattr(module, name)(*arguments))


_register("columns", _columns.column_moments)
_register("columns", _columns.normalize_columns)
_register("columns", _columns.column_deltas)
_register("columns", _columns.map_columns)
_register("columns", _columns.mix_columns)
_register("layout", _layout.transposed)
_register("patches", _windows.unfold, least_size=1 << 11)
_register("patches", _windows.fold, least_size=1 << 14)  # the plain version sums in another order
_register("pooling", _windows.max_pool)
_register("pooling", _windows.max_pool_delta, least_size=1)  # a global pool's delta is small
_register("pooling", _windows.average_pool)
_register("pooling", _windows.average_pool_delta, least_size=1)
_register("resampling", _resampling.resample)
