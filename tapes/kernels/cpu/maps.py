"""Registers the routines on feature maps, whose files import Numba and so load at first use."""

import functools
import importlib
from typing import Any

from tapes.kernels import columns, layout, windows
from tapes.kernels.routine import Routine


def _register(file: str, *routines: Routine[..., Any]) -> None:
    for routine in routines:
        routine.register_cpu(functools.partial(_load_and_run, file, routine))


def _load_and_run(file: str, routine: Routine[..., Any], *arguments: Any) -> Any:
    module = importlib.import_module(f"tapes.kernels.cpu.{file}")
    return routine.register_cpu(getattr(module, routine.plain.__name__))(*arguments)


_register("columns", columns.column_sums, columns.map_columns, columns.mix_columns)
_register("layout", layout.transposed)
_register("pooling", windows.max_pool, windows.max_pool_delta)
_register("pooling", windows.average_pool, windows.average_pool_delta)
