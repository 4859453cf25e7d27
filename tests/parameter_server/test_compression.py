"""Compressors against independent answers."""

import ml_dtypes
import numpy as np
import pytest

from parameter_server.compression import Half, LowRank, TopK

COMPRESSORS = [Half(), Half("bfloat16"), TopK(0.1), TopK(1.0), LowRank(2), LowRank(2, True)]


def round_trip(compressor, delta, state=None):
    delta = np.array(delta)
    delta.setflags(write=False)
    payload = compressor.encode(delta, compressor.init(delta) if state is None else state)
    assert all(type(array) is np.ndarray and array.dtype.kind in "fu" for array in payload.values())
    decoded = compressor.decode(payload, delta.shape, delta.dtype)
    assert (decoded.shape, decoded.dtype) == (delta.shape, delta.dtype)
    return decoded


@pytest.mark.parametrize(("name", "dtype"), [("float16", "f2"), ("bfloat16", ml_dtypes.bfloat16)])
def test_half_rounds_as_a_cast_does(name, dtype):
    rng = np.random.default_rng(0)
    spread = rng.standard_normal(5000) * 10.0 ** rng.uniform(-9, 4, 5000)
    delta = np.concatenate([spread, 1 + np.arange(64) / 2048]).astype(np.float32)  # with ties
    assert np.array_equal(round_trip(Half(name), delta), delta.astype(dtype).astype(np.float32))
    largest = float(ml_dtypes.finfo(np.dtype(dtype)).max)
    assert round_trip(Half(name), np.float32([3.4e38, -3.4e38])).tolist() == [largest, -largest]


@pytest.mark.parametrize("seed", range(5))
def test_top_k_keeps_the_largest_and_breaks_ties_by_index(seed):
    delta = np.random.default_rng(seed).integers(-5, 6, 100).astype(np.float32)
    kept = np.argsort(-abs(delta), kind="stable")[:30]
    expected = np.zeros_like(delta)
    expected[kept] = delta[kept]
    assert np.array_equal(round_trip(TopK(0.3), delta), expected)


def test_top_k_of_everything_is_exact():
    delta = np.array([[1e-300, -0.0], [np.pi, 1e300]])
    assert round_trip(TopK(1.0), delta).tobytes() == delta.tobytes()


@pytest.mark.parametrize("compressor", [TopK(0.05), LowRank(2), LowRank(2, half=True)])
def test_what_is_not_sent_stays_in_the_residual(compressor):
    deltas = np.random.default_rng(0).standard_normal((20, 12, 3, 4))
    state = compressor.init(deltas[0])
    sent = sum(round_trip(compressor, delta, state) for delta in deltas)
    assert state["residual"].any()
    np.testing.assert_allclose(sent + state["residual"], deltas.sum(axis=0), atol=1e-12)


def test_low_rank_is_exact_within_its_rank_even_after_a_zero_delta():
    rng = np.random.default_rng(0)
    delta = rng.standard_normal((20, 2)) @ rng.standard_normal((2, 30))
    state = LowRank(2).init(delta)
    assert not round_trip(LowRank(2), 0 * delta, state).any()
    np.testing.assert_allclose(round_trip(LowRank(2), delta, state), delta, atol=1e-12)


@pytest.mark.parametrize("rank", [0, 1, 3, 5])
def test_low_rank_in_float32_projects_on_an_orthonormal_basis(rank):
    rng = np.random.default_rng(0)
    delta = np.float32(rng.standard_normal((37, rank)) @ rng.standard_normal((rank, 29)))
    compressor = LowRank(5)
    left = compressor.encode(delta, compressor.init(delta))["p"]
    np.testing.assert_allclose(left.T @ left, np.eye(5), atol=1e-6)
    np.testing.assert_allclose(round_trip(compressor, delta), delta, atol=1e-4)


def test_low_ranks_warm_start_finds_the_leading_singular_vectors():
    delta = np.random.default_rng(0).standard_normal((9, 14))
    state = LowRank(1).init(delta)
    for _ in range(200):
        state["residual"][...] = 0
        sent = round_trip(LowRank(1), delta, state)
    left, values, right = np.linalg.svd(delta)
    np.testing.assert_allclose(sent, values[0] * np.outer(left[:, 0], right[0]), atol=1e-6)


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize("spoiler", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_non_finite_delta_stays_so(compressor, spoiler):
    for delta in (np.ones((10, 12), np.float32), np.zeros((10, 12)), np.ones(7, np.float32)):
        delta.flat[5] = spoiler
        assert not np.isfinite(round_trip(compressor, delta)).all()


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (1, 1)])
def test_the_smallest_weights_arrive_whole(compressor, shape):
    assert (round_trip(compressor, np.full(shape, 0.5, np.float32)) == 0.5).all()


@pytest.mark.parametrize(
    ("compressor", "shape", "expected"),
    [
        (Half("bfloat16"), (50, 20), 1000 * 2),
        (TopK(0.25), (256,), 64 * (1 + 4)),
        (TopK(0.01), (50, 20), 10 * (2 + 4)),
        (LowRank(3), (50, 4, 5), 3 * (50 + 20) * 4),
        (LowRank(3, half=True), (50, 20), 3 * (50 + 20) * 2),
        (LowRank(3), (4, 5), 20 * 4),
    ],
)
def test_payload_bytes(compressor, shape, expected):
    delta = np.ones(shape, np.float32)
    payload = compressor.encode(delta, compressor.init(delta))
    assert sum(array.nbytes for array in payload.values()) == expected


@pytest.mark.parametrize(
    ("kind", "setting"), [(Half, "int8"), (TopK, 0), (TopK, 10), (LowRank, 0), (LowRank, 1.5)]
)
def test_bad_settings_are_refused(kind, setting):
    with pytest.raises((TypeError, ValueError), match=f"{kind.__name__}'s .* must be"):
        kind(setting)
