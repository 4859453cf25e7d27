"""The routines' compiled versions, in a file for each family, which imports no compiler.

The other files hold the kernels. They import Numba or llvmlite, so each is loaded at its first use.
"""

from tapes.kernels.cpu import (
    compression,
    exponentials,
    keys,
    layout,
    maps,
    masks,
    moments,
    products,
    rows,
)

__all__ = [
    "compression",
    "exponentials",
    "keys",
    "layout",
    "maps",
    "masks",
    "moments",
    "products",
    "rows",
]
