"""NumPy's functions on tapes, a file per family. Importing a file registers its ops."""

from tapes.ops import (  # noqa: F401
    constants,
    elementwise,
    indexing,
    joins,
    products,
    reductions,
    shapes,
    windows,
)
