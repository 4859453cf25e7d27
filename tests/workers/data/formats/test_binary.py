import gzip
import io
import pickle
import struct
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from workers.data.formats import limits
from workers.readers import read

ARRAYS = {"x": np.arange(24, dtype=np.float32).reshape(4, 2, 3), "y": np.array(list("abab"))}


def npy_claiming(shape):
    stream = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + bytes(16)


def zipped(name, content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return stream.getvalue()


def saved(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def test_npz_and_a_folder_of_npy(tmp_path):
    np.savez_compressed(tmp_path / "data.npz", **ARRAYS)
    for name, array in ARRAYS.items():
        np.save(tmp_path / name, array)
    np.testing.assert_equal(read(tmp_path / "data.npz"), ARRAYS)
    mapped = read(tmp_path)
    np.testing.assert_equal(mapped, ARRAYS)
    assert all(isinstance(array, np.memmap) for array in mapped.values())


def test_idx_images_bring_their_labels(tmp_path):
    images = struct.pack(">4B3I4h", 0, 0, 0x0B, 3, 2, 1, 2, 1, -2, 300, 4)
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
    labels = struct.pack(">4BI2B", 0, 0, 0x08, 1, 2, 7, 9)
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    columns = read(tmp_path / "t-images-idx3-ubyte.gz")
    np.testing.assert_equal(columns, {"images": [[[1, -2]], [[300, 4]]], "labels": [7, 9]})
    assert columns["images"].dtype == np.int16


def test_parquet(tmp_path):
    frame = pd.DataFrame(
        {
            "single": np.array([1.5, 2, 3], np.float32),
            "gaps": pd.array([1, None, 3], "Int64"),
            "word": ["a", None, "a"],
            "level": pd.Categorical(["lo", "hi", "lo"]),
            "vector": [[1, 2], [3, 4], [5, 6]],
            "day": pd.to_datetime(["2024-01-31"] * 3),
        },
        index=[7, 3, 5],
    )
    frame.to_parquet(tmp_path / "data.parquet", row_group_size=2)
    columns = read(tmp_path / "data.parquet")
    assert list(columns) == list(frame)
    assert columns["single"].dtype == np.float32
    np.testing.assert_equal(columns["gaps"], [1, np.nan, 3])
    assert columns["word"].tolist() == ["a", None, "a"]
    assert columns["level"].tolist() == ["lo", "hi", "lo"]
    assert columns["vector"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert columns["day"][0] == np.datetime64("2024-01-31")


def test_a_ragged_parquet_column_is_named_and_can_be_ignored(tmp_path):
    pq.write_table(pa.table({"a": [[1], [2, 3]], "b": [1, 2]}), path := tmp_path / "d.parquet")
    with pytest.raises(ValueError, match="row 2 of column 'a'"):
        read(path)
    assert list(read(path, ignore=["a"])) == ["b"]


BAD_FILES = {
    "huge npy": (npy_claiming((10**12, 10**6)), "claims the shape"),
    "huge npz": (zipped("x.npy", npy_claiming((10**12,))), "claims the shape"),
    "huge idx": (struct.pack(">4B3I", 0, 0, 8, 3, *[2**32 - 1] * 3), "claims the shape"),
    "objects in npy": (saved(np.array([{}])), "never loaded"),
    "objects in npz": (zipped("x.npy", saved(np.array([{}]))), "never loaded"),
    "pickle": (pickle.dumps(ARRAYS), "pickle"),
    "workbook": (zipped("xl/workbook.xml", b""), "workbook"),
    "short npz": (zipped("x.npy", saved(np.zeros(9)))[:-30], "damaged"),
    "short parquet": (b"PAR1\x15" + bytes(40), "damaged"),
    "no rows": (saved(np.zeros((0, 3))), "no rows"),
    "too wide": (b"a," * 100_001, "limit is 100,000"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_refused(tmp_path, name):
    content, message = BAD_FILES[name]
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "data")


@pytest.mark.parametrize("suffix", ["gz", "npz", "parquet"])
def test_compression_bombs_are_refused(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED", 2**20)
    path, zeros = tmp_path / f"bomb.{suffix}", np.zeros(2**22, np.int8)
    if suffix == "gz":
        path.write_bytes(gzip.compress(zeros.tobytes()))
    elif suffix == "npz":
        np.savez_compressed(path, x=zeros)
    else:
        pq.write_table(pa.table({"x": zeros}), path, write_statistics=False)
    with pytest.raises(ValueError, match="compression bomb"):
        read(path)
