"""Checkpoints on disk."""

import errno
import hashlib
from pathlib import Path

import msgpack
import numpy as np
import pytest
import safetensors.numpy

from parameter_server.storage import checkpoints
from parameter_server.storage.checkpoints import (
    Checkpoint,
    DamagedCheckpointError,
    Store,
    chunks_of,
)

RNG = np.random.default_rng(0)
ARRAYS = {
    "large": RNG.standard_normal((30, 500), np.float32),
    "scalar": np.array(3.0),
    "small": RNG.standard_normal(5).astype(np.float16),
    "table": RNG.standard_normal((1001, 3)),
    "tiny table": RNG.standard_normal((2, 3)),
}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(checkpoints, "PART_BYTES", 10_000)


def write(folder, step, arrays=ARRAYS):
    chunks = (chunk for key, array in arrays.items() for chunk in chunks_of(key, array))
    Store(folder, durable=True).write(step, {"note": step}, chunks)
    return Store(folder, durable=True).path(step)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_array_equal(found[key], array, strict=True)


def test_a_checkpoint_can_be_read_from_its_description_alone(tmp_path):
    arrays = ARRAYS | {"empty": np.empty((0, 2), np.int64)}
    path = write(tmp_path, 12, arrays)
    envelope = msgpack.unpackb((path / "manifest.msgpack").read_bytes())
    assert (path.name, envelope["format"]) == ("step-000000012", 2)
    assert envelope["sha256"] == hashlib.sha256(envelope["body"]).hexdigest()
    manifest = msgpack.unpackb(envelope["body"])
    assert (manifest["step"], manifest["facts"]) == (12, {"note": 12})
    assert len(manifest["files"]) > 5
    for name, digest in manifest["files"].items():
        assert hashlib.sha256((path / name).read_bytes()).hexdigest() == digest
    found = {}
    for key, entry in manifest["arrays"].items():
        parts = [
            safetensors.numpy.load_file(path / name)[f"{key}@{start}"]
            for start, name in sorted(entry["chunks"])
        ]
        found[key] = np.concatenate(parts).reshape(entry["shape"])
    assert_same(found, arrays)
    assert_same(Checkpoint(path).read(""), arrays)


def test_no_change_to_any_byte_of_the_manifest_goes_unnoticed(tmp_path):
    manifest = write(tmp_path, 1, {"w": np.ones(2)}) / "manifest.msgpack"
    whole = manifest.read_bytes()
    for place in range(len(whole)):
        for damaged in (
            whole[:place],
            whole[:place] + bytes([whole[place] ^ 2]) + whole[place + 1 :],
        ):
            manifest.write_bytes(damaged)
            with pytest.raises(DamagedCheckpointError, match=r"manifest\.msgpack"):
                Checkpoint(manifest.parent)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-4] + b"rot!", None])
def test_a_damaged_part_is_named(tmp_path, damage):
    part = write(tmp_path, 1) / "part-00002.safetensors"
    part.write_bytes(damage(part.read_bytes())) if damage else part.unlink()
    with pytest.raises(DamagedCheckpointError, match="part-00002"):
        Checkpoint(part.parent).verify()


def test_a_newer_format_is_not_taken_for_damage(tmp_path):
    (write(tmp_path, 1) / "manifest.msgpack").write_bytes(msgpack.packb({"format": 3, "new": 0}))
    with pytest.raises(ValueError, match=r"format 3, newer.*Upgrade") as raised:
        Checkpoint(tmp_path / "step-000000001")
    assert not isinstance(raised.value, DamagedCheckpointError)


@pytest.mark.parametrize("step", [1, 2])
def test_a_full_disk_leaves_what_was_there(tmp_path, monkeypatch, step):
    earlier, write_bytes = write(tmp_path, 1), Path.write_bytes

    def nearly_full(path, data):
        if path.name == "part-00003.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", nearly_full)
    with pytest.raises(OSError, match=f"step {step} could not be written.*No space"):
        write(tmp_path, step)
    assert list(tmp_path.iterdir()) == [earlier]
    Checkpoint(earlier).verify()
