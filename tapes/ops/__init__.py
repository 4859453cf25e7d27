"""NumPy's functions on tapes, a file per family. Importing a file registers its ops."""

from tapes.ops import (  # noqa: F401
    choices,
    complex_parts,
    constants,
    elementwise,
    factorizations,
    fourier,
    indexing,
    joins,
    linalg,
    norms,
    padding,
    products,
    reductions,
    samples,
    shapes,
    special,
    statistics,
    windows,
)
