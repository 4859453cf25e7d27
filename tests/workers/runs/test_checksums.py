"""Checksums of arrays."""

import tracemalloc
import zlib

import numpy as np

from workers.runs import checksums


def test_a_checksum_copies_no_whole_array():
    array = np.arange(6_000_000, dtype=np.float32).reshape(-1, 3).T
    tracemalloc.start()
    found = checksums.checksum(array)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == zlib.crc32(array.tobytes())
    assert peak < array.nbytes / 8
