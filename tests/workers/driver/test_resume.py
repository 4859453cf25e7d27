"""A resumed run is the run that never stopped, whatever became of its files."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import pytest

from parameter_server import LocalSGD, compression, optim
from tapes import nn
from tests.workers.jobs import column, rows, small_job, train_here
from tests.workers.runs.files import snapshot
from workers import Best, load, simulate
from workers.data.shuffling import shuffled


def assert_same_run(result, expected):
    assert result.fingerprint == expected.fingerprint
    for name in "step", "epoch", "loss", "samples":
        assert column(result, name) == column(expected, name)
    assert result.metrics == expected.metrics
    assert column(result, "seconds") == sorted(column(result, "seconds"))


@pytest.fixture(scope="module")
def undisturbed():
    return train_here(small_job())


@pytest.fixture
def halfway(tmp_path):
    """Checkpoints of steps 2, 4 and 5, of twelve."""
    train_here(small_job(steps=5), run_dir=tmp_path, checkpoint_every=2)
    return tmp_path


@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer": optim.Adam(optim.Warmup(optim.Cosine(0.01, 90), 10))},
        {"compression": compression.TopK(0.1)},
        {"mode": LocalSGD(4, optim.SGD(0.7, momentum=0.9, nesterov=True))},
        {"model": nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)), "train": rows(144)},
    ],
    ids=["schedule", "residuals", "outer momentum", "buffers"],
)
def test_fifty_steps_and_fifty_more_are_a_hundred(tmp_path, changes):
    def job(steps):
        return small_job(steps=steps, micro_batches=2, validate_every=40, **changes)

    simulate(job(50), workers=1, run_dir=tmp_path)
    resumed = simulate(job(100), workers=2, servers=2, run_dir=tmp_path, resume=True)
    assert_same_run(resumed, train_here(job(100)))


def test_three_workers_then_two_then_four_within_an_epoch(tmp_path):
    def job(**changes):
        return small_job(train=rows(400), **changes)

    where = {"run_dir": tmp_path / "made/on/demand", "resume": True}
    with pytest.warns(UserWarning, match="idle"):
        simulate(job(micro_batches=None, steps=2), workers=3, servers=1, **where)
        simulate(job(micro_batches=None, steps=5), workers=2, servers=3, **where)
        result = simulate(job(micro_batches=None, epochs=1), workers=4, servers=2, **where)
    assert sum(column(result, "samples")) == 400
    assert_same_run(result, train_here(job(micro_batches=3, epochs=1)))


def test_a_finished_run_trains_no_more_and_an_earlier_result_stays(tmp_path, undisturbed):
    first = train_here(small_job(epochs=1), run_dir=tmp_path)
    bias, heard = first.weights["0.bias"].copy(), []
    for _ in range(2):
        result = train_here(small_job(), run_dir=tmp_path, resume=True, on_step=heard.append)
        assert_same_run(result, undisturbed)
    assert [row["step"] for row in heard] == list(range(4, 13))
    np.testing.assert_array_equal(first.weights["0.bias"], bias)


def frozen_model(value):
    model = nn.Sequential(nn.Linear(6, 6).freeze(), nn.Linear(6, 3))
    model[0].bias.data = np.full(6, value, np.float32)
    return model


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"model": nn.Sequential(nn.Linear(6, 3))}, r"0.weight was float32 \(16, 6\)"),
        ({"model": frozen_model(0)}, {"model": frozen_model(1)}, "0.bias was .* frozen"),
        ({}, {"optimizer": optim.Adam(0.02)}, r"optimizer was Adam.*0\.01.*now Adam.*0\.02"),
        ({}, {"batch_size": 24}, "batch_size was 48 and is now 24"),
        ({}, {"seed": 1}, "seed was 0 and is now 1"),
        ({}, {"micro_batches": 3}, "micro_batches was 6 and is now 3"),
        ({}, {"train": rows(100, seed=2)}, "training data was 100 rows"),
        ({}, {"mode": LocalSGD(2)}, "mode was Sync"),
        ({"best": Best()}, {"best": Best(), "validation": rows(9)}, "validation data was"),
        ({}, {"steps": 1}, "has reached step 2, but the job ends at step 1"),
    ],
)
def test_another_job_is_refused_and_changes_nothing(tmp_path, before, after, message):
    train_here(small_job(steps=2, **before), run_dir=tmp_path)
    files = snapshot(tmp_path)
    with pytest.raises(ValueError, match=message):
        train_here(small_job(**after), run_dir=tmp_path, resume=True)
    assert snapshot(tmp_path) == files


def test_a_run_that_fails_when_made_longer_keeps_its_last_result(tmp_path):
    def fail_late(row):
        assert row["step"] < 9

    first = train_here(small_job(steps=4), run_dir=tmp_path)
    with pytest.raises(AssertionError):
        train_here(small_job(steps=20), run_dir=tmp_path, resume=True, on_step=fail_late)
    kept = load(tmp_path)
    assert (kept.steps, kept.fingerprint, kept.history) == (4, first.fingerprint, first.history)


@pytest.mark.parametrize("count", [1, 2, 255, 256, 1000])
def test_the_order_of_rows_is_that_of_raw_draws(count):
    seed = np.random.SeedSequence(count)
    assert np.array_equal(shuffled(count, seed), np.random.PCG64(seed).random_raw(count).argsort())


def test_a_new_run_never_overwrites_an_old_one(halfway):
    files = snapshot(halfway)
    with pytest.raises(FileExistsError, match="resume=True"):
        train_here(small_job(), run_dir=halfway)
    assert snapshot(halfway) == files


def test_a_real_run_does_not_go_on_in_virtual_time(halfway):
    with pytest.raises(ValueError, match=r"was real.*Go on with train"):
        simulate(small_job(), workers=1, run_dir=halfway, resume=True)


def test_two_drivers_cannot_write_one_directory(tmp_path, undisturbed):
    refused = []

    def intrude(row):
        if row["step"] == 2:
            with pytest.raises(RuntimeError, match="in use by another run") as raised:
                train_here(small_job(), run_dir=tmp_path, resume=True)
            refused.append(raised)
            with pytest.raises(ValueError, match="has not ended"):
                load(tmp_path)

    assert_same_run(train_here(small_job(), run_dir=tmp_path, on_step=intrude), undisturbed)
    assert refused


@pytest.mark.parametrize("name", ["manifest.msgpack", "part-00000.safetensors"])
@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data[:-4] + b"rot!"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(
    halfway, undisturbed, caplog, name, damage
):
    file, heard = halfway / "checkpoints/step-000000005" / name, []
    file.write_bytes(damage(file.read_bytes()))
    result = train_here(small_job(), run_dir=halfway, resume=True, on_step=heard.append)
    assert str(file) in caplog.text
    assert heard[0]["step"] == 5
    assert_same_run(result, undisturbed)


def test_with_every_checkpoint_damaged_nothing_starts_afresh(halfway):
    for file in halfway.glob("checkpoints/*/part-*"):
        file.write_bytes(b"")
    files = snapshot(halfway)
    with pytest.raises(ValueError, match="No whole checkpoint is left"):
        train_here(small_job(), run_dir=halfway, resume=True)
    assert snapshot(halfway) == files


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("checkpoints/step-000000005/manifest.msgpack", msgpack.packb({"format": 9})),
        ("run.json", b'{"format": 9}'),
    ],
)
def test_a_newer_format_says_so(halfway, name, content):
    (halfway / name).write_bytes(content)
    files = snapshot(halfway)
    with pytest.raises(ValueError, match="format 9, newer"):
        train_here(small_job(), run_dir=halfway, resume=True)
    assert snapshot(halfway) == files


def test_what_a_power_cut_leaves_after_the_checkpoint_is_dropped(halfway, undisturbed):
    with (halfway / "history.jsonl").open("ab") as history:
        history.write(b'\0\0\0\0"loss": 1}\n{"step": 8, "ep')
    (halfway / "status.json").write_bytes(b"")
    assert_same_run(train_here(small_job(), run_dir=halfway, resume=True), undisturbed)


def test_a_full_disk_is_a_clear_error_and_the_run_can_go_on(halfway, undisturbed, monkeypatch):
    def full(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    files = snapshot(halfway / "checkpoints")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.raises(OSError, match=r"step 8 .*No space.*Earlier checkpoints are whole"):
            train_here(small_job(), run_dir=halfway, resume=True, checkpoint_every=8)
    assert snapshot(halfway / "checkpoints") == files
    assert "No space" in json.loads((halfway / "status.json").read_text())["error"]
    assert_same_run(train_here(small_job(), run_dir=halfway, resume=True), undisturbed)


def test_sigkill_in_the_middle_of_a_save(halfway, undisturbed):
    script = f"""
import os, pathlib, signal
from tests.workers.jobs import small_job, train_here
write = pathlib.Path.write_bytes
def die(path, data):
    write(path, data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = die
train_here(small_job(), run_dir={str(halfway)!r}, resume=True, checkpoint_every=8)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert len((halfway / "history.jsonl").read_text().splitlines()) == 8
    heard = []
    result = train_here(
        small_job(), run_dir=halfway, resume=True, checkpoint_every=8, on_step=heard.append
    )
    assert heard[0]["step"] == 6
    assert_same_run(result, undisturbed)
    kept = sorted(path.name for path in (halfway / "checkpoints").iterdir())
    assert kept == [f"step-{step:09d}" for step in (5, 8, 12)]


def test_a_run_directory_can_be_moved_and_its_weights_written_again(halfway, tmp_path_factory):
    fingerprint = load(halfway).fingerprint
    moved = Path(shutil.move(halfway, tmp_path_factory.mktemp("elsewhere")))
    (moved / "weights.safetensors").write_bytes(b"short")
    with pytest.raises(ValueError, match="damaged"):
        load(moved)
    assert train_here(small_job(steps=5), run_dir=moved, resume=True).fingerprint == fingerprint
