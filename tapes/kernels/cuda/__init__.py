"""Fused versions of the `Routine` routines for float32 CuPy arrays, each under its routine's name.

This package is imported when the first such array reaches a routine.
"""

from tapes.kernels.cuda import elementwise, products, rowwise, windows

FAMILIES = elementwise, products, rowwise, windows
ROUTINES = {name: getattr(family, name) for family in FAMILIES for name in family.__all__}
