"""The routines' CUDA versions. Importing these imports no CuPy.

Each file holds one source text, `KERNELS`, whose kernels share their device functions.
"""

from tapes.kernels.cuda import elementwise, products, rowwise, windows

__all__ = ["elementwise", "products", "rowwise", "windows"]
