"""A checkpoint writes the rows that changed, and reads as if it had written them all."""

import shutil
import threading
import tracemalloc

import numpy as np
import pytest

from parameter_server import optim
from parameter_server.storage import checkpoints, resharding
from parameter_server.storage.checkpoints import Checkpoint, Store
from parameter_server.storage.shard_state import ShardState
from scripts.benchmarks.checkpoints import WIDTH, sizes_on_disk
from tapes import nn
from tests.parameter_server.storage.test_checkpoints import assert_same
from tests.workers.jobs import simulate_crashes, small_job, train_here
from tests.workers.runs.files import alter, remove, snapshot
from workers import Best, train
from workers.backends.in_process import InProcessBackend
from workers.driver import increments

ROWS = 500
TABLES = {
    "fixed": lambda: nn.Embedding(ROWS + 1, 4, sparse=True),
    "dynamic": lambda: nn.DynamicEmbedding(4),
    "expiring": lambda: nn.DynamicEmbedding(4, min_count=2, steps_to_live=12),
    "limited": lambda: nn.DynamicEmbedding(4, max_rows=96),
}


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(checkpoints, "sync", lambda path: None)


def job_with(kind, steps, **changes):
    ids = np.random.default_rng(0).zipf(1.1, 640) % ROWS
    model, data = nn.Sequential(TABLES[kind](), nn.Linear(4, 3)), {"x": ids, "y": ids % 3}
    settings = {"model": model, "train": data, "validation": None, "batch_size": 16}
    return small_job(steps=steps, micro_batches=2, **settings | changes)


def saved(run):
    return [Checkpoint(path) for path in sorted(run.glob("checkpoints/step-?????????"))]


def bases(run):
    return {each.step: each.base_step for each in saved(run)}


def full_checkpoints(job, folder, monkeypatch, every=1):
    with monkeypatch.context() as patch:
        patch.setattr(increments, "MOST_INCREMENTS", 0)
        train_here(job, run_dir=folder, checkpoint_every=every)
    return saved(folder)


@pytest.mark.parametrize("kind", TABLES)
def test_each_increment_reads_as_a_full_checkpoint_of_its_step(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Store, "prune", lambda store, keep: None)
    expected = full_checkpoints(job_with(kind, 24), tmp_path / "full", monkeypatch)
    monkeypatch.setattr(checkpoints, "PART_BYTES", 4_000)
    monkeypatch.setattr(resharding, "_READ_BYTES", 1_000)
    for steps, servers in (18, 3), (24, 2):
        where = {"run_dir": tmp_path / "run", "resume": True, "checkpoint_every": 1}
        train_here(job_with(kind, steps), servers=servers, **where)
    found = saved(tmp_path / "run")
    assert sum(each.base_step is not None for each in found) > 8
    for checkpoint, full in zip(found, expected, strict=True):
        assert_same(checkpoint.read(""), full.read(""))


@pytest.mark.parametrize("kind", ["fixed", "expiring", "limited"])
def test_rows_that_change_during_a_write_are_saved_as_they_were(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(Store, "prune", lambda store, keep: None)
    expected = full_checkpoints(job_with(kind, 30), tmp_path / "full", monkeypatch, every=3)
    read, moved_on = ShardState.read_rows, threading.Event()

    def read_late(state, *arguments):
        assert threading.current_thread() is threading.main_thread() or moved_on.wait(60)
        return read(state, *arguments)

    def on_step(row):
        if row["step"] % 3 == 2:
            moved_on.set()

    def keep(state, *arguments, keep=ShardState.keep):
        moved_on.clear()
        return keep(state, *arguments)

    monkeypatch.setattr(ShardState, "read_rows", read_late)
    monkeypatch.setattr(ShardState, "keep", keep)
    monkeypatch.setattr(InProcessBackend, "is_concurrent", True)
    train_here(job_with(kind, 30), run_dir=tmp_path, checkpoint_every=3, servers=2, on_step=on_step)
    for checkpoint, full in zip(saved(tmp_path), expected, strict=True):
        assert_same(checkpoint.read(""), full.read(""))


@pytest.mark.slow
def test_a_write_during_training_makes_no_copy_of_the_table(tmp_path, monkeypatch):
    table, keep = nn.Embedding(250_000, 32, sparse=True), ShardState.keep
    job = job_with("fixed", 6, model=nn.Sequential(table, nn.Linear(32, 3)))
    train_here(job_with("fixed", 1))  # compiles the kernels

    def traced(*arguments):
        tracemalloc.start()
        return keep(*arguments)

    monkeypatch.setattr(ShardState, "keep", traced)
    monkeypatch.setattr(InProcessBackend, "is_concurrent", True)
    try:
        train_here(job, run_dir=tmp_path, checkpoint_every=3)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * 250_000 * 32 * 4 / 8  # Adam has two arrays of state


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fixed", "expiring"])
def test_rollbacks_to_increments_change_no_bit(kind):
    job = job_with(kind, 30)
    crashed = simulate_crashes(job, workers=2, servers=2, checkpoint_every=1)
    assert crashed.fingerprint == train_here(job).fingerprint


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hundredth_of_the_rows_takes_under_a_twentieth_of_the_bytes(dynamic):
    table = nn.DynamicEmbedding(WIDTH) if dynamic else nn.Embedding(5_000, WIDTH, sparse=True)
    full, *later = sizes_on_disk(table, 5_000, workers=0)
    assert len(later) == 3 and max(later) < full / 20


def test_frozen_weights_are_stored_once(tmp_path):
    model = nn.Sequential(
        nn.Linear(6, 500).freeze(), nn.Linear(500, 500).freeze(), nn.Linear(500, 3)
    )
    result = train_here(small_job(model=model), run_dir=tmp_path, checkpoint_every=1)
    assert sum(map(len, snapshot(tmp_path).values())) < 1.1 * 4 * 500 * 500
    np.testing.assert_array_equal(
        result.weights["1.weight"], model[1].weight.initial(0, "1.weight")
    )


def test_chains_are_bounded_and_pruning_keeps_what_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(increments, "MOST_INCREMENTS", 3)
    best = train_here(job_with("fixed", 4))

    def metrics(model, batch):
        return {"gap": np.abs(model[1].bias.value - best.weights["1.bias"]).sum()}

    job = job_with("fixed", 16, validation={"x": np.arange(2), "y": np.arange(2)})
    job.metrics, job.best, job.validate_every = metrics, Best("gap"), 1
    result = train_here(job, run_dir=tmp_path, checkpoint_every=1)
    assert bases(tmp_path) == {1: None, 2: 1, 3: 2, 4: 3, 9: None, 13: None, 14: 13, 15: 14, 16: 15}
    for each in saved(tmp_path):
        each.verify()
    assert result.fingerprint == best.fingerprint


def test_increments_add_up_to_at_most_one_full_checkpoint(tmp_path):
    train_here(job_with("fixed", 12, batch_size=256), run_dir=tmp_path, checkpoint_every=1)
    chains = [each.chain for each in saved(tmp_path)]
    assert max(map(len, chains)) > 2
    for full, *later in chains:
        assert sum(each.nbytes for each in later) <= full.nbytes


@pytest.fixture
def chain(tmp_path, monkeypatch):
    monkeypatch.setattr(increments, "MOST_INCREMENTS", 3)
    train_here(job_with("fixed", 8), run_dir=tmp_path / "run", checkpoint_every=1)
    assert bases(tmp_path / "run") == {1: None, 5: None, 6: 5, 7: 6, 8: 7}
    return tmp_path / "run"


def swap(folder):
    other = train_here(job_with("fixed", 6, seed=1), checkpoint_every=1)
    remove(folder)
    shutil.copytree(other.run_dir / "checkpoints" / folder.name, folder)


@pytest.mark.parametrize(
    ("damage", "name", "back_to"),
    [
        (alter, "step-000000007/part-00000.safetensors", 6),
        (remove, "step-000000006", 5),
        (swap, "step-000000005", None),
        (alter, "step-000000005/manifest.msgpack", 1),
        (remove, "step-000000005/part-00000.safetensors", 1),
    ],
)
def test_damage_in_a_chain_is_named_and_an_earlier_checkpoint_used(
    chain, caplog, damage, name, back_to
):
    damage(chain / "checkpoints" / name)
    if back_to is None:
        with pytest.raises(ValueError, match="step-000000005 was replaced by another"):
            saved(chain)[-1].verify()
        return
    heard, job = [], job_with("fixed", 10)
    result = train_here(job, run_dir=chain, resume=True, on_step=heard.append)
    assert name in caplog.text and "later checkpoints build on it" in caplog.text
    assert heard[0]["step"] == back_to + 1
    assert result.fingerprint == train_here(job).fingerprint


@pytest.mark.parametrize(("damage", "name"), [(remove, ""), (alter, "part-00000.safetensors")])
def test_damage_during_a_run_costs_only_a_full_checkpoint(chain, caplog, damage, name):
    def on_step(row):
        if row["step"] == 9:
            damage(chain / "checkpoints/step-000000005" / name)

    increments.MOST_INCREMENTS, job = 9, job_with("fixed", 12)
    result = train_here(job, run_dir=chain, resume=True, on_step=on_step, checkpoint_every=2)
    assert "the next checkpoint is a full one" in caplog.text
    assert result.fingerprint == train_here(job).fingerprint


def test_an_overflow_in_a_changed_row_is_named(tmp_path):
    job = job_with("fixed", 4, optimizer=optim.SGD(lambda step: 3e38 if step == 2 else 0.1))
    job.loss = lambda model, batch: model[0](batch["x"]).sum() * 1e3
    with pytest.raises(FloatingPointError, match=r"'0.weight' is not finite after step 3"):
        train_here(job, run_dir=tmp_path, checkpoint_every=1)
    assert bases(tmp_path) == {1: None, 2: 1}


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize("kind", ["fixed", "expiring"])
def test_on_ray_increments_and_a_warm_start_give_the_same_bits(tmp_path, kind):
    on_ray = {"workers": 2, "progress": False, "checkpoint_every": 2, "resume": True}
    for steps, servers in (21, 2), (30, 1):
        today = train(job_with(kind, steps), servers=servers, run_dir=tmp_path / "today", **on_ray)
    assert any(bases(today.run_dir).values())
    assert today.fingerprint == train_here(job_with(kind, 30)).fingerprint
    job = job_with(kind, 9, seed=1, optimizer=optim.Adam(0.003), warm_start=today.run_dir)
    tomorrow = train(job, servers=2, run_dir=tmp_path / "tomorrow", **on_ray)
    assert tomorrow.fingerprint == train_here(job).fingerprint
