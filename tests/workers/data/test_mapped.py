"""Views of mapped files, wherever a job holds them."""

import io
import mmap
import pickle

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from workers.backends.ray.pickling import pack
from workers.data import mapped
from workers.data.datasets import as_dataset
from workers.data.mapped import reduce_mapped

WHOLE = np.arange(2**19, dtype=np.float32).reshape(-1, 64)

VIEWS = {
    "whole": lambda x: x,
    "slice": lambda x: x[100:-7:3, 2:9],
    "reversed": lambda x: x[::-1],
    "transposed": lambda x: x.T,
    "plain": lambda x: np.asarray(x)[5:],
    "other dtype": lambda x: x.view(np.uint8)[:, 1:],
    "windows": lambda x: sliding_window_view(x[9:], 8, axis=0),
    "from a buffer": lambda x: np.frombuffer(memoryview(x), np.float32, offset=12),
    "masked": lambda x: np.ma.MaskedArray(x[3:]),
}


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", WHOLE)
    return tmp_path / "x.npy"


def pickled(value, buffers=None, **options):
    class Pickler(pickle.Pickler):
        def reducer_override(self, each):
            return reduce_mapped(each, **options)

    stream = io.BytesIO()
    Pickler(stream, 5, buffer_callback=None if buffers is None else buffers.append).dump(value)
    return stream.getvalue()


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_goes_as_its_path(path, view):
    held = view(np.load(path, mmap_mode="r"))
    sent = pickled({"held": [held]})
    (received,) = pickle.loads(sent)["held"]
    assert len(sent) < 1000
    assert type(received) is type(held)
    np.testing.assert_array_equal(received, view(WHOLE))


def test_a_job_is_pickled_without_loading_its_maps(path):
    held = np.memmap(path, np.float32, "r", offset=128 + 256 * 100)
    sent = pack({"held": held})
    assert len(sent.pickled) + sum(map(len, sent.arrays)) < WHOLE.nbytes / 100
    np.testing.assert_array_equal(sent.open()["held"], WHOLE[100:].ravel())


def test_many_views_share_one_map(path):
    rows = pickle.loads(pickled(list(np.load(path, mmap_mode="r")[:2000])))
    assert rows[-1].ctypes.data - rows[0].ctypes.data == 1999 * 256
    np.testing.assert_array_equal(rows, WHOLE[:2000])


@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_COPY])
def test_a_map_that_numpy_did_not_make(path, access):
    with path.open("rb") as file:
        held = np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), np.float32, offset=128)
    np.testing.assert_array_equal(pickle.loads(pickled(held)), WHOLE.ravel())
    assert access == mmap.ACCESS_READ or reduce_mapped(held) is NotImplemented


def test_a_receiver_sees_unflushed_writes_and_keeps_its_own(path):
    held = np.load(path, mmap_mode="r+")
    held[0] = -1
    received = pickle.loads(pickled(held))
    assert (received[0] == -1).all()
    received[1] = -2
    np.testing.assert_array_equal(np.load(path)[1:], WHOLE[1:])


@pytest.mark.parametrize("change", ["copy on write", "deleted", "replaced", "renamed", "copied"])
def test_a_path_is_never_sent_for_other_bytes(path, change):
    held = np.load(path, mmap_mode="c" if change == "copy on write" else "r")
    if change == "copied":
        held = held.copy()
    if change in ("copy on write", "copied"):
        held[0] = -1
    elif change == "deleted":
        path.unlink()
    else:
        path.rename(path.with_name("old.npy")) if change == "renamed" else path.unlink()
        np.save(path, -WHOLE)
    np.testing.assert_array_equal(pickle.loads(pickled(held)), held)
    column = pickle.loads(pickle.dumps(as_dataset({"x": held})))[np.arange(3)]["x"]
    np.testing.assert_array_equal(column, held[:3])


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_other_nodes_get_the_contents_beside_the_pickle(path, mode):
    buffers = []
    sent = pickled(np.load(path, mmap_mode=mode), buffers, across_nodes=True)
    path.unlink()
    received = pickle.loads(sent, buffers=[bytes(buffer.raw()) for buffer in buffers])
    assert len(sent) < 1000
    assert received.flags.writeable == (mode == "r+")
    np.testing.assert_array_equal(received, WHOLE)


def test_other_nodes_get_the_path_of_what_memory_cannot_hold(path, monkeypatch):
    monkeypatch.setattr(mapped, "memory_limit", lambda: WHOLE.nbytes - 1)
    sent = pickled(np.load(path, mmap_mode="r"), across_nodes=True)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="on every node"):
        pickle.loads(sent)
