"""The arithmetic under the layers: arrays in, arrays out, and no tapes.

Each family's file defines `Routine`s by their plain versions. Importing `cpu` and `cuda` registers
the faster ones, but loads neither Numba nor CuPy: a kernel is compiled at its first call.

Other packages use only the names that this module exports.
"""

from tapes.kernels import cpu, cuda  # noqa: F401
from tapes.kernels.compression import (
    from_bfloat16,
    orthonormal,
    saturate,
    scale_columns,
    to_bfloat16,
)
from tapes.kernels.cpu.products import HAS_OWN_PRODUCT
from tapes.kernels.keys import draw_rows, mix
from tapes.kernels.products import add_product, product
from tapes.kernels.routine import plain_only
from tapes.kernels.rows import ALL, move_rows, take_rows

__all__ = [
    "ALL",
    "HAS_OWN_PRODUCT",
    "add_product",
    "draw_rows",
    "from_bfloat16",
    "mix",
    "move_rows",
    "orthonormal",
    "plain_only",
    "product",
    "saturate",
    "scale_columns",
    "take_rows",
    "to_bfloat16",
]
