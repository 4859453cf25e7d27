"""A run with checkpoints in format 2 opens and resumes, and is as docs/formats.md describes it."""

import shutil
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.fixtures import version_1_job, version_2_job
from tests.workers.jobs import column, train_here
from workers import load

FIXTURES = Path(version_2_job.__file__).parent
LATER_LOSSES = [
    0.723407,
    0.695812,
    0.66543,
    0.699341,
]  # of steps 9 to 12, in a run that never stopped


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "version_2", tmp_path / "run")


def read(run, step):
    folder = run / f"checkpoints/step-{step:09d}"
    manifest = msgpack.unpackb(msgpack.unpackb((folder / "manifest.msgpack").read_bytes())["body"])
    arrays = {
        key: np.concatenate(
            [load_file(folder / part)[f"{key}@{start}"] for start, part in sorted(entry["chunks"])]
        ).reshape(entry["shape"])
        for key, entry in manifest["arrays"].items()
    }
    return manifest["base"], arrays


def table_at(run, step, index, key):
    base, arrays = read(run, step)
    if base is None:
        return dict(zip(arrays.get(index, range(len(arrays[key]))), arrays[key], strict=True))
    table = table_at(run, base["step"], index, key)
    kept = {id: row for id, row in table.items() if id not in arrays[f"removed/{index}"]}
    return kept | dict(zip(arrays[f"changed/{index}"], arrays[f"changed/{key}"], strict=True))


def test_its_increments_can_be_read_from_their_description_alone(run):
    weights = load(run).weights
    assert any(len(read(run, step)[1]["removed/weights/items.keys"]) for step in (6, 7, 8))
    for name, index in ("users.weight", "ids/users.weight"), ("items.weight", "weights/items.keys"):
        table = table_at(run, 8, index, f"weights/{name}")
        np.testing.assert_array_equal([table[id] for id in sorted(table)], weights[name])
    assert sorted(table) == weights["items.keys"].tolist()


def test_its_checkpoints_give_its_weights_and_the_steps_that_followed(run):
    fingerprint, where = load(run).fingerprint, {"run_dir": run, "resume": True}
    (run / "weights.safetensors").unlink()
    assert train_here(version_2_job.job(), **where).fingerprint == fingerprint
    result = train_here(version_2_job.job(12), servers=3, **where)
    assert column(result, "loss")[8:] == pytest.approx(LATER_LOSSES, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "job"), [("version_1", version_1_job.job), ("version_2", version_2_job.job)]
)
def test_a_run_of_either_format_can_be_started_from(tmp_path, name, job):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    still = replace(job(), optimizer=replace(job().optimizer, lr=0.0), steps=1, seed=5)
    found = train_here(replace(still, warm_start=run), servers=2).weights
    for key, array in load(run).weights.items():
        if key.endswith(("weight", "bias")) and not key.startswith("items"):
            np.testing.assert_array_equal(found[key], array)
