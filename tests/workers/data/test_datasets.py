import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

from tapes.devices.threads import using_threads
from workers.data.datasets import as_dataset
from workers.readers import from_rows

X, Y = np.arange(12, dtype=np.float32).reshape(6, 2), np.arange(6)
INDICES = np.array([4, 0, 4])


class Lists:
    """Answers as a Hugging Face data set does."""

    def __len__(self):
        return 6

    def __getitem__(self, indices):
        return {"x": X[indices].tolist(), "y": Y[indices].tolist()}


@pytest.mark.parametrize(
    "data",
    [
        {"x": np.asfortranarray(X), "y": Y.tolist()},
        Lists(),
        [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)],
        from_rows(list(zip(X, Y, strict=True))),
    ],
)
def test_batches_are_fresh_and_contiguous(data):
    dataset = as_dataset(data)
    assert as_dataset(dataset) is dataset
    batch = pickle.loads(pickle.dumps(dataset))[INDICES]
    np.testing.assert_equal(batch, {"x": X[INDICES], "y": Y[INDICES]})
    assert len(dataset) == 6
    assert all(array.flags.c_contiguous and array.flags.writeable for array in batch.values())


def test_arrays_in_memory_are_not_copied():
    assert as_dataset({"x": X}).columns["x"] is X


def test_a_data_frame_goes_by_position():
    frame = pd.DataFrame({"y": Y, "word": list("abcdef")}, index=Y[::-1])
    np.testing.assert_equal(as_dataset(frame)[INDICES], {"y": [4, 0, 4], "word": list("eae")})


@pytest.mark.needs("torch")
def test_a_pytorch_data_set():
    import torch

    data = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    np.testing.assert_equal(as_dataset(data)[INDICES], {"x": X[INDICES], "y": Y[INDICES]})
    with pytest.raises(ValueError, match="2 fields"):
        from_rows(data, names=["x"])[INDICES]


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"x": X, "y": Y[:5]}, ValueError, "'x' has 6, 'y' has 5"),
        ({"x": X[:0]}, ValueError, "no rows"),
        ({}, ValueError, "no columns"),
        ({"x": [[1], [2, 3]]}, ValueError, "differ in shape"),
        ({"x": 3}, ValueError, "single int"),
        ((X, Y), TypeError, "mapping of name to array"),
        (iter([]), TypeError, "mapping of name to array"),
        ("absent.csv", FileNotFoundError, "absent.csv"),
    ],
)
def test_bad_data_is_refused(data, error, message):
    with pytest.raises(error, match=message):
        as_dataset(data)


@pytest.mark.parametrize("view", [np.s_[:], np.s_[100:], np.s_[::-3, 2:9]])
def test_mapped_columns_travel_as_paths_and_are_never_loaded_whole(tmp_path, view):
    whole = np.arange(2**20, dtype=np.float32).reshape(-1, 64)
    np.save(tmp_path / "x.npy", whole)
    tracemalloc.start()
    dataset = as_dataset({"x": np.load(tmp_path / "x.npy", mmap_mode="r")[view]})
    sent = pickle.dumps(dataset)
    batch = pickle.loads(sent)[INDICES]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.columns is None
    assert len(sent) < 1000
    assert peak < whole.nbytes / 20
    np.testing.assert_array_equal(batch["x"], whole[view][INDICES])


def test_a_node_without_the_mapped_file_says_so(tmp_path):
    np.save(tmp_path / "x.npy", X)
    received = pickle.loads(pickle.dumps(as_dataset(tmp_path)))
    (tmp_path / "x.npy").unlink()
    with pytest.raises(FileNotFoundError, match="on every node"):
        received[INDICES]


def test_pyarrow_waits_until_it_is_needed():
    code = "import sys, workers.readers; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_rows_are_counted_from_the_end_and_checked_on_any_number_of_threads():
    data = as_dataset({"x": np.arange(100, dtype=np.float32).repeat(4096).reshape(100, -1)})
    with using_threads(2):
        assert (data[np.full(64, -1)]["x"] == 99).all()
        with pytest.raises(IndexError):
            data[np.full(64, 100)]
