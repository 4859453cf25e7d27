"""`einsum` of float32 arrays on the host, with our matrix product where NumPy's would use BLAS."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapes.devices import Array
from tapes.kernels.products import product

Factor = tuple[str, Array]
"""An array, after the letters of its axes."""


def contract(terms: Sequence[str], output: str, arrays: Sequence[Array], optimize: Any) -> Array:
    """`np.einsum`, given each array's letters and the output's, with no ellipsis."""
    formula, factors = f"{','.join(terms)}->{output}", list(zip(terms, arrays, strict=True))
    find_path = _path.__wrapped__ if isinstance(optimize, list) else _path  # a list has no hash
    for positions in find_path(formula, tuple(array.shape for array in arrays), optimize):
        taken = [factors.pop(position) for position in sorted(positions, reverse=True)][::-1]
        needed = output + "".join(letters for letters, _ in factors)
        is_pair = len(taken) == 2
        factors.append(_pair(taken[0], taken[1], needed) if is_pair else _directly(taken, needed))
    return _directly(factors, output)[1]


@functools.lru_cache(1024)
def _path(formula: str, shapes: tuple[tuple[int, ...], ...], optimize: Any) -> list[Any]:
    """Which factors to join at each step. NumPy also checks the formula here."""
    blanks = [np.broadcast_to(0.0, shape) for shape in shapes]
    return np.einsum_path(formula, *blanks, optimize=optimize)[0][1:]


def _directly(factors: Sequence[Factor], needed: str) -> Factor:
    """By NumPy's own loops, which are the same on every processor."""
    inputs = ",".join(letters for letters, _ in factors)
    kept = "".join(letter for letter in dict.fromkeys(needed) if letter in inputs)
    return kept, np.einsum(f"{inputs}->{kept}", *(array for _, array in factors))


def _pair(left: Factor, right: Factor, needed: str) -> Factor:
    """As a stack of matrix products, if there is a sum and it is more than a dot product."""
    left_sizes, right_sizes = (dict(zip(x[0], x[1].shape, strict=True)) for x in (left, right))
    shared = [letter for letter in left_sizes if letter in right_sizes]
    stack = "".join(letter for letter in shared if letter in needed)
    # An axis that one side broadcasts along is summed on the other alone.
    summed = "".join(x for x in shared if x not in needed and left_sizes[x] == right_sizes[x])
    rows = "".join(x for x in left_sizes if x in needed and x not in shared)
    columns = "".join(x for x in right_sizes if x in needed and x not in shared)
    if not summed or not rows + columns:
        return _directly([left, right], needed)
    result = product(_matrices(left, stack, rows, summed), _matrices(right, stack, summed, columns))
    sizes = *(left_sizes[x] for x in rows), *(right_sizes[x] for x in columns)
    return stack + rows + columns, result.reshape((*result.shape[:-2], *sizes))


def _matrices(factor: Factor, stack: str, rows: str, columns: str) -> Array:
    array = _directly([factor], stack + rows + columns)[1]
    shape, start, middle = array.shape, len(stack), len(stack + rows)
    return array.reshape(*shape[:start], math.prod(shape[start:middle]), math.prod(shape[middle:]))
