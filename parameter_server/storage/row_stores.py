"""What a shard, a worker and a checkpoint need of a sparse table, whatever its kind."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from parameter_server.storage.regions import Region
from parameter_server.storage.row_sets import RowSet
from parameter_server.storage.sharding import Allocate, Spread
from parameter_server.storage.weights import INDArrayWeight
from tapes.core.semigroups import SparseRows
from tapes.devices import Array


class TableChange(NamedTuple):
    """What a step will do to one shard of a table, if it commits."""

    delta: SparseRows | None  # for the optimizer, by place in `rows`
    sizes: list[int] | None = None  # a dynamic table's rows, before and after
    finish: Callable[[], None] = lambda: None  # to call once the optimizer has written


class RowStore(Protocol):
    """One sparse table. A server opens its shard, a worker may attach one, and all spread ids.

    `spread` gives the shard of an id, and its place: what that shard knows it by. Nothing changes
    what `look_up` returns until a step commits, or a recomputed slot would see another table. No
    value may depend on the number of shards.
    """

    @property
    def rows(self) -> Array:
        """Once open: what the shard's optimizer updates in place."""

    def spread(self, ids: np.ndarray) -> Spread: ...

    def row_sets(self) -> list[RowSet]:
        """What a checkpoint holds of the table. The first set has `rows`."""

    def open(self, shard: int, allocate: Allocate) -> None: ...

    def bind(self, weight: INDArrayWeight) -> None:
        """Meet the optimizer's weight that was made of `rows`."""

    def initialise(self, weight: Any, seed: int) -> None:
        """Give the rows their values at step 0, from the model's weight."""

    def share(self, new_region: Callable[[], Region]) -> list[Array]:
        """The arrays that `look_up` reads. Those that grow are first moved to such regions."""

    def attach(self, segments: Callable[[], list[np.ndarray]]) -> None:
        """Look rows up in the arrays that a shard has shared. `segments` maps their bytes anew."""

    def look_up(self, places: np.ndarray, training: bool = False) -> Array:
        """A copy of the rows at `places`."""

    def delta(self, places: np.ndarray, rows: Array) -> SparseRows:
        """A pushed delta, on the table's device."""

    def plan(self, delta: SparseRows | None, step: int) -> TableChange:
        """Prepare a step, from the sum of its deltas."""
