"""Taking rows from a table, and adding rows into one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tapes.core.dispatch import arrays_of, value_of
from tapes.core.nodes import Into
from tapes.core.primitive import defines
from tapes.core.semigroups import Monoid, SparseRows, SparseRowsMonoid
from tapes.core.tape import Tape
from tapes.devices import Array, array_module, to_device, to_host
from tapes.devices.recording import refuse
from tapes.kernels import rows as kernels
from tapes.ops.products import as_matrix

Fetch = Callable[[Array], tuple[Array, Array, Array]]
"""From ids to the sorted distinct ones, their rows, and each id's place among those."""
Cut = Callable[[Array, Array], tuple[Array, Array]]
"""From ids and offsets to each id's bag, and a column with each bag's divisor."""


@defines(arrays_of)
def take_rows(table: Array, ids: Array, *, frozen_row: int | None = None) -> Array:
    """`table[ids]`, for ids that are in range. The `frozen_row` gets no delta."""
    return kernels.take_rows(table, ids)


@defines(arrays_of)
def sum_by_id(rows: Array, ids: Array, *, count: int, zero_row: int | None = None) -> Array:
    """A table of `count` rows, each the sum of the `rows` that carry its id."""
    table = kernels.sum_by_id(as_matrix(rows), ids.ravel(), count)
    if zero_row is not None:
        table[zero_row] = 0
    return table


def _take_rows_rule(delta: Array, ids: Array, table_shape: Any, frozen_row: int | None) -> Any:
    table = sum_by_id(delta, ids, count=table_shape[0], zero_row=frozen_row)
    return table if isinstance(table, Tape) else Into(lambda _: table)  # for the node to add to


def _sum_by_id_rule(delta: Array, ids: Array, zero_row: int | None) -> Array:
    found = take_rows(delta, ids)
    return found if zero_row is None else np.where((ids != zero_row)[..., None], found, 0)


take_rows.backward(_take_rows_rule, None)
sum_by_id.backward(_sum_by_id_rule, None)


@defines(lambda table, rows: [None, rows])  # A table may never exist as one array.
def table_rows(
    table: None, rows: Array, *, ids: Array, frozen_row: int | None, counted: Array | None
) -> Array:
    """The `rows` that were fetched from a sparse table for these sorted, unique host ids.

    Given the places that were read as `counted`, each row's delta ends with how often it was.
    """
    return rows


def _table_rows_rule(
    delta: Array, ids: Array, frozen_row: int | None, counted: Array | None
) -> SparseRows:
    xp = array_module(value_of(delta))
    if counted is not None:
        counts = np.bincount(to_host(counted).ravel(), minlength=len(ids))
        delta = np.concatenate([delta, to_device(counts[:, None], xp, delta.dtype)], axis=1)
    if frozen_row is None:
        return SparseRows(ids, delta)
    kept = np.flatnonzero(ids != frozen_row)
    return SparseRows(ids[kept], delta[to_device(kept, xp)])


table_rows.backward(_table_rows_rule, None)


@defines(lambda table, ids: [None, ids], residuals=["distinct", "places"])
def look_up(
    table: None, ids: Array, *, fetch: Fetch, frozen_row: int | None, counts: bool = False
) -> tuple[Array, ...]:
    """`table[ids]` of a sparse table. One op, so that no tape's shape follows the ids' values."""
    distinct, rows, places = fetch(ids)
    return kernels.take_rows(rows, places), distinct, places


def _look_up_rule(
    delta: Array, distinct: Array, places: Array, frozen_row: int | None, counts: bool
) -> Any:
    rows = kernels.sum_by_id(as_matrix(delta), places.ravel(), len(distinct))
    return _table_rows_rule(rows, distinct, frozen_row, places if counts else None)


look_up.backward(_look_up_rule, None)


@look_up.decomposed
def _look_up_decomposed(
    table: Any, ids: Array, *, fetch: Fetch, frozen_row: int | None, counts: bool = False
) -> Any:
    refuse("looks up a sparse table under a nested gradient")
    distinct, rows, places = fetch(array_module(ids).asarray(ids))
    counted = places if counts else None
    rows = table_rows(table, rows, ids=distinct, frozen_row=frozen_row, counted=counted)
    return take_rows(rows, places)


@defines(
    lambda table, ids, offsets: [None, ids, offsets],
    residuals=["distinct", "places", "bags", "divisors"],
)
def look_up_bags(
    table: None, ids: Array, offsets: Array, *, fetch: Fetch, cut: Cut, counts: bool
) -> tuple[Array, ...]:
    """Each bag's sum of rows, over its divisor. No tape's shape follows the number of ids."""
    distinct, rows, places = fetch(ids)
    bags, divisors = (to_device(each, array_module(rows)) for each in cut(ids, offsets))
    sums = kernels.sum_by_id(kernels.take_rows(rows, places), bags, len(divisors))
    return sums / divisors, distinct, places, bags, divisors


def _look_up_bags_rule(
    delta: Array, distinct: Array, places: Array, bags: Array, divisors: Array, counts: bool
) -> Any:
    return _look_up_rule(kernels.take_rows(delta / divisors, bags), distinct, places, None, counts)


look_up_bags.backward(_look_up_bags_rule, None, None)


@look_up_bags.decomposed
def _look_up_bags_decomposed(
    table: Any, ids: Array, offsets: Array, *, fetch: Fetch, cut: Cut, counts: bool
) -> Any:
    rows = look_up(table, ids, fetch=fetch, frozen_row=None, counts=counts)
    bags, divisors = cut(ids, offsets)
    return sum_by_id(rows, bags, count=len(divisors)) / divisors


class _MergedRows(SparseRowsMonoid):
    def _merge(self, left: SparseRows, right: SparseRows) -> SparseRows:
        if isinstance(left.rows, Tape) or isinstance(right.rows, Tape):
            return super()._merge(left, right)
        return SparseRows(*kernels.merge_rows(left.ids, left.rows, right.ids, right.rows))


SPARSE_ROWS: Monoid[SparseRows] = _MergedRows()
