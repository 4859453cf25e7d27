"""What a stream's columns become, and the files that do not fit."""

from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from tests.workers.data.streams.logs import lists, whole, write
from workers.data.datasets import as_dataset
from workers.readers import Ragged, stream

BIG = 2**60 + 1


def two_files(folder, first, second, **options):
    write(folder / "a.parquet", {"x": first}, **options)
    write(folder / "b.parquet", {"x": second}, **options)
    return stream(folder)


def decimals(*numbers, scale=0):
    return pa.array([n and Decimal(n) for n in numbers], pa.decimal128(38, scale))


@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.parametrize(
    ("first", "second", "dtype", "expected"),
    [
        ([1], [BIG], np.int64, [1, BIG]),
        (np.uint64([1]), np.uint64([2**64 - 1]), np.uint64, [1, 2**64 - 1]),
        (np.float32([1]), np.float32([np.nan]), np.float32, [1, np.nan]),
        ([1], [2, None], np.float64, [1, 2, np.nan]),
        ([1], [None], np.float64, [1, np.nan]),
        ([True], [False, None], np.float64, [1, 0, np.nan]),
        ([1, None], [BIG], object, [1, None, BIG]),
        (["é", ""], pa.array([None, "b"], pa.large_string()), object, ["é", "", None, "b"]),
        (pa.array(["a"]).dictionary_encode(), [None], object, ["a", None]),
        (decimals(1), decimals(BIG), np.int64, [1, BIG]),
        (decimals(1), decimals(2**63), np.uint64, [1, 2**63]),
        (decimals(1, None), decimals(BIG, scale=0), object, [1, None, BIG]),
        (decimals(1), decimals(10**30), object, ["1", str(10**30)]),
        (decimals("1.5", scale=2), decimals(None, scale=2), np.float64, [1.5, np.nan]),
    ],
)
def test_a_column_has_one_dtype_in_every_batch(
    tmp_path, first, second, dtype, expected, has_statistics
):
    data = two_files(tmp_path, first, second, write_statistics=has_statistics)
    assert {data[np.array([row])]["x"].dtype for row in range(len(data))} == {np.dtype(dtype)}
    np.testing.assert_equal(whole(data)["x"], expected)


def test_sparks_times_keep_their_year(tmp_path):
    times = [datetime(2025, 3, 1, 12)], [datetime(9999, 12, 31)]
    data = two_files(tmp_path, *times, use_deprecated_int96_timestamps=True)
    assert whole(data)["x"] == [*times[0], *times[1]]


@pytest.mark.parametrize("items", [[1, 2, BIG], ["a", None, "c"], [1, None, BIG]])
def test_lists_are_ragged(tmp_path, items):
    data = two_files(tmp_path, [items[:2], None, [], items[2:]], [[], None])
    assert data[np.array([3, 1, 0])]["x"].offsets.tolist() == [0, 1, 1]
    assert lists(data[np.array([4, 3, 0, 5, 0])])["x"] == [[], items[2:], items[:2], [], items[:2]]


def test_ids_keep_their_bits_beside_a_block_of_small_decimals(tmp_path):
    first, second = (pa.ListArray.from_arrays([0, 1], decimals(each)) for each in (1, BIG))
    assert whole(two_files(tmp_path, first, second))["x"] == [[1], [BIG]]


def test_text_that_is_not_utf_8_is_named(tmp_path):
    data = two_files(tmp_path, ["a"], pa.array([b"\xff"]).view(pa.string()))
    with pytest.raises(ValueError, match=r"b\.parquet.*UTF-?8"):
        whole(data)


def test_an_empty_list_does_not_make_floats_of_ids(tmp_path):
    data = two_files(tmp_path, [[1], [], None], [[2, 3]])
    assert data[np.arange(4)]["x"].values.dtype == np.int64


def test_tensors_and_lists_of_a_fixed_size_are_arrays(tmp_path):
    images = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    pairs = pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    write(tmp_path / "a.parquet", {"image": tensors, "pair": pairs, "n": [None, 1]})
    batch = stream(tmp_path)[np.array([1, 0])]
    np.testing.assert_equal(
        batch, {"image": images[::-1], "pair": [[3, 4], [1, 2]], "n": [1, np.nan]}
    )
    assert all(x.flags.c_contiguous and x.flags.writeable for x in batch.values())


def test_columns_are_matched_by_name(tmp_path):
    write(tmp_path / "a.parquet", {"x": [1], "y": [2], "meta": [{"a": 1}]})
    write(tmp_path / "b.parquet", {"y": [4], "x": [3]})
    assert whole(stream(tmp_path, ["y", "x"])) == {"y": [2, 4], "x": [1, 3]}
    with pytest.raises(ValueError, match=r"b\.parquet has no column 'meta'\. Its columns are 'y'"):
        stream(tmp_path, ["x", "meta"])
    with pytest.raises(ValueError, match="'meta' holds struct"):
        stream(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ({"x": [1.0], "y": [2]}, "its column 'x' holds double, and that of .* holds int64"),
        ({"x": [1]}, "it lacks the column 'y'"),
        ({"x": [1], "y": [2], "z": [3]}, "it has the column 'z'"),
    ],
)
def test_the_file_with_another_schema_is_named_even_if_it_is_the_first(tmp_path, odd, cause):
    for name, columns in zip("abc", [odd, *[{"x": [1], "y": [2]}] * 2], strict=True):
        write(tmp_path / f"{name}.parquet", columns)
    with pytest.raises(ValueError, match=rf"a\.parquet has another schema: {cause}"):
        stream(tmp_path)


@pytest.mark.parametrize("library", ["pyarrow", "polars"])
def test_a_table_in_memory_may_have_the_same_columns(tmp_path, library):
    columns = {"id": [BIG, None, 1], "site": ["a", None, "b"], "tags": [["x", "y"], [], ["z"]]}
    table = pa.table(columns)
    if library == "polars":
        polars = pytest.importorskip("polars")
        table = polars.from_arrow(table).with_columns(polars.col("site").cast(polars.Categorical))
        table.write_parquet(tmp_path / "a.parquet")
        assert whole(stream(tmp_path)) == columns
        with pytest.raises(TypeError, match="LazyFrame"):
            as_dataset(table.lazy())
    assert whole(as_dataset(table)) == columns
    assert lists(as_dataset(table)[np.array([-1, 0])])["tags"] == [["z"], ["x", "y"]]


def test_a_mapping_may_have_a_ragged_column():
    assert whole(as_dataset({"x": Ragged([5, 6, 7], [0, 2, 2])})) == {"x": [[5, 6], [], [7]]}
    with pytest.raises(ValueError, match="offsets of column 'x'"):
        as_dataset({"x": Ragged([5, 6, 7], [0, 2, 1])})
