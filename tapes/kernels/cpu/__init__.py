"""The routines' Numba versions, in a file for each family. Importing these imports no Numba.

The other files use `tapes.devices.simd`, which does, so each is imported at its first use.
"""

from tapes.kernels.cpu import exponentials, maps, masks, moments, products, rows, windows

__all__ = ["exponentials", "maps", "masks", "moments", "products", "rows", "windows"]
