"""A pass's look-ups in the tables that the shards hold."""

import itertools

import numpy as np

from parameter_server.protocol.messages import PullRows, server_address
from parameter_server.storage.sharding import Layout
from parameter_server.storage.tables import row_stores
from tapes.devices import Array, array_module
from tapes.kernels import ALL, move_rows
from workers.worker.worker_io import Superseded, WorkerIO


class RowPuller:
    """State: the version that the pass reads, and the bytes pulled since they were last taken."""

    def __init__(self, layout: Layout, io: WorkerIO) -> None:
        self.version = self._nbytes = 0
        self._specs, self._tables, self._pull = layout.tables, row_stores(layout), io.pull
        self._requests = itertools.count()

    def pull(self, table: str, ids: np.ndarray, training: bool = False) -> Array:
        header = next(self._requests), self.version, table
        shares = enumerate(self._tables[table].spread(ids))
        spread = {server_address(n): x for n, x in shares if len(x[1]) or not (n or len(ids))}
        answers = self._pull(
            {to: PullRows(*header, places, training) for to, (_, places) in spread.items()}
        )
        (_, *width), dtype = self._specs[table]
        parts = {address: frame.messages[0].rows for address, (frame, _) in answers.items()}
        self._nbytes += sum(size for _, size in answers.values())
        if any(some is None for some in parts.values()):
            raise Superseded
        if len(parts) == 1:
            return parts.popitem()[1]
        rows = array_module(*parts.values()).empty((len(ids), *width), dtype)
        for address, some in parts.items():
            move_rows(some, ALL, rows, spread[address][0])
        return rows

    def take_bytes(self) -> int:
        nbytes, self._nbytes = self._nbytes, 0
        return nbytes
