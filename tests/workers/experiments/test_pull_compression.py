"""Compressed updates on the way back: against NumPy, on any cluster, and through faults."""

from dataclasses import replace

import numpy as np
import pytest

from parameter_server import Async, LocalSGD
from parameter_server.compression import Compressor, Half, LowRank, TopK
from tapes import nn
from tests.workers.experiments.test_simulation import (
    FAULTS,
    LR,
    gradient,
    regression,
    slots_by_step,
)
from tests.workers.jobs import recoveries, small_job, train_here
from workers import simulate, train
from workers.experiments.replay import replay


class Signs(Compressor):
    """It keeps no residual of its own."""

    def encode(self, delta, state):
        return {"signs": np.sign(delta).astype(np.int8), "scale": abs(delta).mean().reshape(1)}

    def decode(self, payload, shape, dtype):
        return payload["signs"] * payload["scale"]


def largest_two(owed):
    return np.where(abs(owed) >= np.sort(abs(owed))[-2], owed, 0)


def wider(**changes):
    model = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 64), nn.Linear(64, 3))
    return small_job(model=model, **changes)


@pytest.mark.parametrize(
    ("compressor", "sent"),
    [(TopK(0.4), largest_two), (Signs(), lambda owed: np.sign(owed) * abs(owed).mean())],
)
def test_the_weights_move_by_what_was_sent_and_the_rest_is_owed(compressor, sent):
    w, owed = np.zeros(5), np.zeros(5)
    for slots in slots_by_step():
        owed -= LR * gradient(w, np.concatenate(slots))
        w, owed = w + sent(owed), owed - sent(owed)
    result = simulate(regression(pull_compression=compressor), workers=3)
    np.testing.assert_allclose(result.weights["w"], w, rtol=1e-10)


@pytest.mark.parametrize(
    "changes",
    [
        {"pull_compression": LowRank(2, half=True), "compression": LowRank(1)},
        {"pull_compression": Half("bfloat16"), "mode": LocalSGD(2)},
        {"pull_compression": TopK(0.1)},
    ],
    ids=["both ways", "local", "top k"],
)
def test_the_bits_are_the_same_on_any_cluster_and_through_faults(changes):
    job = wider(epochs=8, **changes)
    faults = FAULTS | {"drops": 0.03, "delays": 0.01, "server_failures": 0.003}
    faulty = simulate(job, workers=4, servers=3, nodes=2, **faults)
    assert recoveries(faulty)
    assert faulty.fingerprint == train_here(job).fingerprint


def test_a_resume_on_other_shards_carries_the_residuals(tmp_path):
    job = wider(pull_compression=LowRank(1), steps=9)
    simulate(replace(job, steps=4), workers=2, servers=3, run_dir=tmp_path / "run")
    resumed = simulate(job, workers=3, run_dir=tmp_path / "run", resume=True)
    assert resumed.fingerprint == train_here(job).fingerprint
    with pytest.raises(ValueError, match=r"pull_compression was LowRank\(rank=1\)"):
        simulate(
            replace(job, pull_compression=None), workers=1, run_dir=tmp_path / "run", resume=True
        )


@pytest.mark.parametrize("mode", [None, Async()], ids=["sync", "async"])
def test_only_the_first_pull_is_whole(mode):
    job = wider(steps=12, **{"mode": mode} if mode else {})
    plain, small = (
        [row["bytes_pulled"] for row in simulate(each, workers=3).history]
        for each in (job, replace(job, pull_compression=TopK(0.01)))
    )
    assert sum(small[2:]) < sum(plain[2:]) / 4


def test_a_damped_asynchronous_run_with_lost_frames_replays():
    job = wider(pull_compression=TopK(0.05), mode=Async(damping=1), validation=None, metrics=None)
    result = simulate(job, workers=4, servers=2, **FAULTS | {"drops": 0.03})
    assert replay(result.run_dir, job) == result.fingerprint


def test_state_that_changes_its_shape_is_named():
    class Growing(TopK):
        def encode(self, delta, state):
            state["calls"] = np.ones(1)
            return super().encode(delta, state)

    with pytest.raises(ValueError, match="init must create every entry"):
        train_here(regression(pull_compression=Growing(0.4)))
    with pytest.raises(TypeError, match="pull_compression must be an object with init"):
        regression(pull_compression=TopK)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["auto", "tcp", "ray"])
def test_real_workers_decode_to_the_same_bits(transport):
    job = wider(pull_compression=LowRank(2, half=True), compression=LowRank(1))
    result = train(job, workers=2, servers=2, transport=transport, progress=False)
    assert result.fingerprint == train_here(job).fingerprint
