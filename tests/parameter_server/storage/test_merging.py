"""Merging sorted streams of rows gives what applying them in turn to a dict does."""

import numpy as np
import pytest

from parameter_server.storage.merging import RowBatch, merged

IDS = np.array([-(2**63), *range(-20, 20), 2**63 - 1])


@pytest.mark.parametrize("seed", range(30))
def test_the_last_stream_with_an_id_decides(seed):
    rng, streams, expected = np.random.default_rng(seed), [], {}
    for _ in range(rng.integers(1, 6)):
        ids = IDS[rng.random(len(IDS)) < rng.random()]
        rows, removes = rng.random((len(ids), 2)), rng.random() < 0.4
        whole = RowBatch(ids, None if removes else [rows])
        cuts = [0, *np.sort(rng.integers(len(ids) + 1, size=3)), len(ids)]
        streams.append([whole.select(slice(*cuts[n : n + 2])) for n in range(4)])
        expected |= {
            id: None if removes else row
            for id, row in zip(ids.tolist(), rows.tolist(), strict=True)
        }
    found = [
        pair
        for ids, (rows,) in merged(streams)
        for pair in zip(ids.tolist(), rows.tolist(), strict=True)
    ]
    assert found == sorted((id, row) for id, row in expected.items() if row)
