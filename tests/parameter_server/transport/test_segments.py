"""Shared memory, in sizes on both sides of a huge page."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from parameter_server.transport import segments

pytestmark = pytest.mark.skipif(bool(segments.shortage(16 << 20)), reason="needs shared memory")
each_size = pytest.mark.parametrize("nbytes", [1, 4097, 2 << 20, (5 << 20) + 3])


@each_size
def test_another_process_reads_and_writes_the_same_bytes(nbytes):
    segment = segments.allocate(nbytes)
    assert segment.shape == (nbytes,)
    assert not segment.any()
    segment[:] = values = np.random.default_rng(0).integers(200, size=nbytes, dtype=np.uint8)
    name, offset = segments.locate(segment[nbytes // 2 :])
    assert offset == nbytes // 2
    code = f"from {segments.__name__} import attach; attach({name}, writable=True)[:] += 1"
    subprocess.run([sys.executable, "-c", code], check=True)
    reader = segments.attach(name)
    assert not reader.flags.writeable
    assert np.array_equal(reader, values + 1)


@each_size
def test_a_segment_is_unmapped_with_its_last_view(nbytes):
    segment = segments.allocate(nbytes)
    name, _ = segments.locate(segment)
    view = segments.attach(name)[-1:]

    def mappings():
        return Path("/proc/self/maps").read_text().count(f"/dev/shm/#{name[-1]} ")

    assert mappings() == 2
    del segment
    assert (mappings(), view[0]) == (1, 0)
    del view
    assert mappings() == 0


def test_more_than_is_free_is_refused_before_any_is_taken():
    free = shutil.disk_usage("/dev/shm").free
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        with pytest.raises(OSError, match="No space"):
            segments._create(file.fileno(), 2 * free)
        assert os.fstat(file.fileno()).st_blocks == 0
