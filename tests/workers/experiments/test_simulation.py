"""Modes and compressors against independent answers, and through faults."""

import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import tapes
from parameter_server import Async, LocalSGD, Sync, optim
from parameter_server.compression import Half, LowRank, TopK
from parameter_server.protocol.server import Server
from tapes import nn
from tests.workers.jobs import small_job
from workers import Job, simulate, train
from workers.plan import Plan
from workers.runs import RunDirectory

LR = 0.05
X = np.random.default_rng(0).standard_normal((34, 5))  # batches of 12, 12 and 10 rows
Y = X @ np.arange(5.0)
FAULTS = {
    "stragglers": {0: 5},
    "worker_failures": 0.03,
    "server_failures": 0.002,
    "restart_seconds": 0.05,
    "drops": 0.01,
    "repeats": 0.05,
    "checkpoint_every": 4,
}
DILOCO = LocalSGD(4, optim.SGD(0.7, momentum=0.9, nesterov=True))


class Vector(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.w = tapes.Weight(np.zeros(size))


def regression(**changes):
    job = Job(
        model=Vector(5),
        loss=lambda model, batch: np.square(batch["x"] @ model.w - batch["y"]).mean(),
        optimizer=optim.SGD(LR),
        train={"x": X, "y": Y},
        batch_size=12,
        micro_batches=3,
        epochs=2,
        shuffle=False,
    )
    return replace(job, **changes)


def slots_by_step():
    batches = np.split(np.arange(len(X)), [12, 24]) * 2
    return [np.array_split(rows, 3) for rows in batches]


def gradient(w, rows):
    return 2 * X[rows].T @ (X[rows] @ w - Y[rows]) / len(rows)


def here(job, **arguments):
    return train(job, workers=0, progress=False, **arguments)


def recoveries(result):
    return RunDirectory(result.run_dir).status()["recoveries"]


def test_async_without_staleness_is_serial_sgd_over_the_slots():
    w = np.zeros(5)
    for rows in (rows for slots in slots_by_step() for rows in slots):
        w -= LR * gradient(w, rows)
    result = simulate(regression(mode=Async(max_staleness=0)), workers=3, servers=2)
    np.testing.assert_allclose(result.weights["w"], w, rtol=1e-12)


def test_async_applies_each_delta_from_the_version_that_it_records():
    result = simulate(regression(mode=Async()), workers=3, stragglers={1: 3})
    updates = [update for row in result.history for update in row["updates"]]
    versions = [np.zeros(5)]
    for step, slot, staleness in updates:
        delta = gradient(versions[-1 - staleness], slots_by_step()[step - 1][slot])
        versions.append(versions[-1] - LR * delta)
    assert max(staleness for *_, staleness in updates) > 2
    np.testing.assert_allclose(result.weights["w"], versions[-1], rtol=1e-12)


def test_damping_shortens_a_stale_step_and_weighs_a_short_slot_by_its_rows():
    result = simulate(regression(mode=Async(damping=0.5)), workers=3, stragglers={1: 3})
    versions = [np.zeros(5)]
    for step, slot, staleness in (each for row in result.history for each in row["updates"]):
        rows = slots_by_step()[step - 1][slot]
        delta = gradient(versions[-1 - staleness], rows) * len(rows) / 4
        versions.append(versions[-1] - LR * delta / (1 + 0.5 * staleness))
    np.testing.assert_allclose(result.weights["w"], versions[-1], rtol=1e-12)


def test_a_straggler_does_not_make_the_others_wait_at_the_bound():
    bounded, free = (
        simulate(regression(mode=mode, epochs=20), workers=4, stragglers={0: 6}).history
        for mode in (Async(max_staleness=8), Async())
    )
    assert max(row["staleness"] for row in bounded) <= 8 < max(row["staleness"] for row in free)
    assert bounded[-1]["seconds"] < 1.2 * free[-1]["seconds"]  # simulated


@pytest.mark.parametrize("changes", [{}, {"mode": LocalSGD(1)}, {"compression": TopK(1.0)}])
def test_one_local_step_and_the_whole_top_k_are_sgd_on_the_whole_batch(changes):
    w = np.zeros(5)
    for slots in slots_by_step():
        w -= LR * gradient(w, np.concatenate(slots))
    result = simulate(regression(**changes), workers=2, servers=2)
    np.testing.assert_allclose(result.weights["w"], w, rtol=1e-12)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_local_sgd_averages_by_count_and_takes_an_outer_step(momentum):
    w, velocity = np.zeros(5), 0
    for steps in slots_by_step()[:4], slots_by_step()[4:]:
        ends, counts = [], []
        for slot in range(3):
            local = w.copy()
            for slots in steps:
                local -= LR * gradient(local, slots[slot])
            ends.append(local)
            counts.append(sum(len(slots[slot]) for slots in steps))
        velocity = momentum * velocity + w - np.average(ends, axis=0, weights=counts)
        w = w - velocity
    result = here(regression(mode=LocalSGD(4, optim.SGD(1.0, momentum=momentum))))
    np.testing.assert_allclose(result.weights["w"], w, rtol=1e-12)


@pytest.mark.parametrize("bound", [0, 1, 4])
def test_the_staleness_bound_is_reached_and_never_exceeded(bound):
    result = simulate(regression(mode=Async(bound), epochs=12), workers=3 + bound, **FAULTS)
    assert recoveries(result)
    assert max(each[2] for row in result.history for each in row["updates"]) == bound
    assert max(row["staleness"] for row in result.history) == bound


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mode", [Sync(), Async(), Async(2), LocalSGD(3)], ids=repr)
def test_every_row_is_applied_once_an_epoch_through_faults(mode, seed):
    """Each row has a weight of its own, which falls by a fixed amount whenever it is applied."""
    job = Job(
        model=Vector(48),
        loss=lambda model, batch: model.w[batch["row"]].mean(),
        optimizer=optim.SGD(4.0 if isinstance(mode, Async) else 12.0),
        train={"row": np.arange(48)},
        batch_size=12,
        micro_batches=3,
        epochs=15,
        mode=mode,
    )
    result = simulate(job, workers=3, servers=2, seed=seed, **FAULTS)
    assert recoveries(result)
    np.testing.assert_allclose(result.weights["w"], -15, rtol=1e-12)
    rows = Counter()
    for row in result.history:
        rows[row["epoch"]] += row["samples"]
    assert rows == dict.fromkeys(range(1, 16), 48)


@pytest.mark.parametrize(
    "changes",
    [
        {"compression": Half("bfloat16")},
        {"compression": TopK(0.1)},
        {"compression": LowRank(1, half=True)},
        {"mode": DILOCO},
        {"mode": LocalSGD(3), "compression": TopK(0.2)},
    ],
    ids=["half", "top-k", "low rank", "DiLoCo", "both"],
)
@pytest.mark.slow
def test_one_fingerprint_across_workers_deaths_and_a_resume(changes, tmp_path):
    job = small_job(steps=18, validation=None, **changes)
    expected = here(job).fingerprint
    assert simulate(job, workers=5, servers=2).fingerprint == expected

    killed = simulate(job, workers=3, worker_failures=0.2, checkpoint_every=1)
    assert recoveries(killed)
    assert killed.fingerprint == expected

    first = simulate(replace(job, steps=7), workers=2, run_dir=tmp_path)
    assert first.fingerprint != expected
    assert simulate(job, workers=4, run_dir=tmp_path, resume=True).fingerprint == expected


def test_fifty_steps_and_fifty_more_are_a_hundred_though_a_round_is_cut(tmp_path):
    job = small_job(steps=100, mode=DILOCO, micro_batches=2, validation=None)
    here(replace(job, steps=50), run_dir=tmp_path)
    resumed = here(job, run_dir=tmp_path, resume=True)
    assert resumed.fingerprint == here(job).fingerprint
    assert [row["step"] for row in resumed.history] == list(range(1, 101))


def with_a_table():
    model = nn.Sequential(nn.Embedding(100, 4, sparse=True), nn.Linear(4, 3))
    return {
        "model": model,
        "loss": lambda model, batch: nn.cross_entropy(model(batch["row"]), batch["y"]),
        "optimizer": optim.SGD(0.1),
        "validation": None,
    }


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"mode": Async(), "compression": TopK(0.1)}, "cannot be used with Async"),
        ({"mode": Async(2), "compression": LowRank(1)}, "cannot be used with Async"),
        ({"mode": Async(), **with_a_table()}, "needs mode=Sync"),
        ({"mode": LocalSGD(2), **with_a_table()}, "needs mode=Sync"),
    ],
)
def test_a_senseless_combination_is_refused_before_anything_is_written(changes, reason, tmp_path):
    with pytest.raises(ValueError, match=reason):
        here(small_job(**changes), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"lag": 1}, "simulate has no 'lag'"),
        ({"stragglers": {2: 5}}, "workers 0 to 1"),
        ({"drops": 1}, "a chance, below 1"),
        ({"bandwidth": 0}, "more than 0"),
    ],
)
def test_impossible_conditions_are_refused(conditions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        simulate(regression(), workers=2, **conditions)


def test_simulated_time_follows_the_conditions_and_is_labelled():
    steady = {"workers": 3, "jitter": 0, "slot_seconds": 1, "latency": 0}
    even = simulate(regression(), **steady)
    assert all(row["simulated"] for row in even.history)
    assert even.history[-1]["seconds"] == pytest.approx(6, rel=0.01)
    slow = simulate(regression(), stragglers={1: 2}, **steady)
    assert slow.history[-1]["seconds"] == pytest.approx(12, rel=0.01)
    far = simulate(regression(), **steady | {"latency": 0.1})
    assert far.history[-1]["seconds"] - far.history[0]["seconds"] == pytest.approx(6, rel=0.01)


def test_a_simulation_repeats_with_its_seed():
    job = regression(mode=Async(), epochs=5)
    first, again, other = (simulate(job, workers=3, seed=seed, jitter=1) for seed in (1, 1, 2))
    assert first.history == again.history
    assert first.fingerprint == again.fingerprint != other.fingerprint


PUSHES = 512


@pytest.mark.parametrize("mode", [Sync(), Async()], ids=repr)
def test_a_push_costs_the_server_as_much_among_256_workers_as_among_16(mode, monkeypatch):
    """The cost is counted in calls, which unlike seconds are the same on every machine."""
    step, calls = Server.step, []

    def count(frame, event, argument):
        calls[-1] += event in ("call", "c_call")

    def counted(*arguments):
        sys.setprofile(count)
        try:
            return step(*arguments)
        finally:
            sys.setprofile(None)

    simulate(regression(mode=mode), workers=3)  # whatever is compiled or imported once
    monkeypatch.setattr(Server, "step", counted)
    for workers in 16, 256:
        calls.append(0)
        rows = {name: column.repeat(8, axis=0) for name, column in regression().train.items()}
        sizes = {"batch_size": workers, "micro_batches": workers, "steps": PUSHES // workers}
        simulate(regression(mode=mode, train=rows, epochs=None, **sizes), workers=workers)
    assert PUSHES < calls[1] < 1.2 * calls[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_shares_one_large_weight_among_the_shards(dtype):
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 4096), nn.Linear(4096, 3))
    job = small_job(model=model, compression=Half(dtype), steps=2)
    one, three = (simulate(job, workers=2, servers=n) for n in (1, 3))
    assert one.fingerprint == three.fingerprint
    layout = Plan(job, 2, 3, 2).layout
    assert sum(any(x.name == "1.weight" for x in pieces) for pieces in layout.pieces) > 1
