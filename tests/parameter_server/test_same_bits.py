"""Optimizers and compressors give the same bits on any number of threads, and on any x86-64."""

import hashlib

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

from parameter_server import INDArrayWeights, optim
from parameter_server.compression import Half, LowRank, TopK
from parameter_server.optim.fusion import cpu
from tapes import SPARSE_ROWS, SparseRows
from tapes.devices.threads import using_threads

SHAPE = 4099, 37


def noise(seed, shape=SHAPE):
    """From integers, which no processor rounds."""
    return np.float32(np.random.default_rng(seed).integers(-9999, 9999, shape)) / 7000


def optimized(optimizer):
    weights = INDArrayWeights({"dense": noise(0), "table": noise(1)}, optimizer)
    for step in range(3):
        halves = [np.arange(step, SHAPE[0], stride) for stride in (2, 3)]
        rows = [SparseRows(ids, noise(step)[ids]) for ids in halves]
        parts = [cpu.add(noise(step + 2), noise(step + 3)), noise(step + 4)]
        weights.apply({"dense": parts, "table": SPARSE_ROWS.combine(*rows)}, 3, step)
    return [weight.data for weight in weights.values()]


def compressed(compressor):
    state = compressor.init(noise(0))
    payloads = [compressor.encode(noise(step), state) for step in range(3)]
    return [compressor.decode(payload, SHAPE, np.float32) for payload in payloads]


@pytest.mark.parametrize(
    ("run", "subject", "expected"),
    [
        (optimized, optim.chain(optim.ClipByGlobalNorm(1.0), optim.AdamW(0.1)), "e9dcd9ba0e7f"),
        pytest.param(
            optimized, optim.Adagrad(optim.Cosine(0.1, 5)), "f7bc2c9d5f48", marks=pytest.mark.slow
        ),
        pytest.param(
            optimized, optim.RMSprop(centered=True), "2abea150d6e7", marks=pytest.mark.slow
        ),
        pytest.param(
            optimized, optim.SGD(0.1, 0.9, nesterov=True), "8cf5d3c569de", marks=pytest.mark.slow
        ),
        (compressed, LowRank(9), "a14e1c9a1e78"),
        (compressed, TopK(0.1), "bfafb3d9ca3a"),
        (compressed, Half(), "08a7912f0f38"),
    ],
)
def test_the_bits_are_fixed(run, subject, expected):
    found = set()
    for threads in 1, 2, 3:
        with using_threads(threads):
            found.add(hashlib.sha256(np.stack(run(subject))).hexdigest()[:12])
    assert len(found) == 1
    if __cpu_features__.get("AVX2"):
        assert found == {expected}


@pytest.mark.parametrize("place", [0, 70_000, -1])
def test_any_thread_finds_a_sum_that_overflows(place):
    parts = [noise(0), noise(1)]
    with using_threads(3):
        parts[0].flat[place] = 3e38
        assert cpu.measure(parts, 1)[0]
        parts[1].flat[place] = 3e38
        assert not cpu.measure(parts, 1)[0]


def test_threads_add_in_place_as_numpy_does():
    left = noise(0)
    with using_threads(3):
        assert cpu.add(left, noise(1), out=left) is left
    np.testing.assert_array_equal(left, noise(0) + noise(1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [9, 70_000])
def test_a_norm_that_overflows_does_not_make_its_delta_nonfinite(size):
    assert cpu.measure([np.full(size, 1e200)], 1) == (True, np.inf)
    assert cpu.measure([np.full(size, 3, np.float32)] * 2, 2) == (True, 9 * size)
