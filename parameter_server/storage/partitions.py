"""The hash partitions of a dynamic table. Limits hold for each, so no shard's bounds matter."""

import zlib

import numpy as np

from parameter_server.storage.sharding import Spread
from tapes.kernels import mix

_MOST = 256
_LEAST_ROWS = 4096  # under a limit: with fewer, one would fill up long before the others


def hashes(keys: np.ndarray) -> np.ndarray:
    """The upper 32 bits are the key's *tag*, and a partition is a range of tags."""
    mixed: np.ndarray = mix(keys.view(np.uint64))
    return mixed


class Partitions:
    """Their number follows from the row limit alone. Each shard holds a run of them."""

    def __init__(self, name: str, max_rows: int | None, shards: int) -> None:
        self.count = _MOST if max_rows is None else min(max(max_rows // _LEAST_ROWS, 1), _MOST)
        first = zlib.crc32(name.encode())  # so that small tables do not all lie on one shard
        self._owners = (np.arange(self.count) * shards // self.count + first) % shards
        self._shards = shards

    def of(self, keys: np.ndarray) -> np.ndarray:
        partitions: np.ndarray = (hashes(keys) >> 32).view(np.int64) * self.count >> 32
        return partitions

    def tags(self, partition: int) -> range:
        return range(*(-(-(each << 32) // self.count) for each in (partition, partition + 1)))

    def tags_on(self, shard: int) -> range:
        held = np.flatnonzero(self._owners == shard).tolist() or [0]
        return range(self.tags(held[0]).start, self.tags(held[-1]).stop)

    def spread(self, keys: np.ndarray) -> Spread:
        """For each shard: which of `keys` it holds, and those keys."""
        if self._shards == 1:
            return [(slice(None), keys)]
        owners = self._owners[self.of(keys)]
        held = [np.flatnonzero(owners == shard) for shard in range(self._shards)]
        return [(which, keys[which]) for which in held]
