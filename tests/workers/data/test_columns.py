"""A column's values are the same whatever holds them."""

import pickle
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from workers.data.datasets import as_dataset
from workers.data.formats import parquet
from workers.readers import from_rows, read

ID = 2**60 + 1
NAN = np.nan


def column_of(data):
    """All its rows. Each row alone must have the same type."""
    dataset = as_dataset(data)
    whole = dataset[np.arange(len(dataset))]["c"]
    assert {dataset[np.array([row])]["c"].dtype for row in range(len(whole))} == {whole.dtype}
    return whole


def assert_holds(column, values, dtype):
    assert column.dtype == dtype
    assert repr(column.tolist()) == repr(values)  # which tells 1 from 1.0, and NaN from None


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_VALUES_AT_ONCE", 2)

    def stored(array, **options):
        pq.write_table(pa.table({"c": array}), tmp_path / "c.parquet", row_group_size=3, **options)
        return read(tmp_path / "c.parquet")

    return stored


def nullable(array):
    return pd.array(array.to_pylist(), masked(array).data.dtype.name.title().replace("Ui", "UI"))


def masked(array):
    hidden = True if array.type == pa.bool_() else np.iinfo(array.type.to_pandas_dtype()).max
    values = array.fill_null(hidden).to_numpy(zero_copy_only=False)
    return np.ma.array(values, mask=array.is_null().to_pylist())


def of_pandas(array):
    return pd.array(array.to_pylist(), "boolean") if array.type == pa.bool_() else nullable(array)


HOLDERS = {
    "arrow": lambda a: {"c": a},
    "chunks": lambda a: {"c": pa.chunked_array([a[:1], a[:0], a[1:]])},
    "dictionary": lambda a: {"c": a.dictionary_encode()},
    "table": lambda a: pa.table({"c": pa.chunked_array([a[:1], a[1:]])}),
    "nullable": lambda a: pd.DataFrame({"c": of_pandas(a)}),
    "series": lambda a: {"c": pd.Series(of_pandas(a))},
    "arrow-backed": lambda a: pd.DataFrame({"c": pd.arrays.ArrowExtensionArray(a)}),
    "categorical": lambda a: pd.DataFrame({"c": pd.Categorical(of_pandas(a))}),
    "masked": lambda a: {"c": masked(a)},
    "masked field": lambda a: masked(a).view([("c", masked(a).dtype)]),
    "parquet": None,
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize(
    ("kind", "given", "values", "dtype"),
    [
        ("int64", [1, 2, ID, ID + 1, None], None, object),
        ("int64", [None, -ID, -ID - 1, 0], None, object),
        ("uint64", [2**64 - 1, None, 1], None, object),
        ("uint64", [1, 2**63 + 1], None, np.uint64),
        ("int64", [2**53, 1, None], [2.0**53, 1.0, NAN], np.float64),
        ("int8", [1, 2, 3, None], [1.0, 2.0, 3.0, NAN], np.float64),
        ("int32", [1, 2], None, np.int32),
        ("bool", [True, None, False], [1.0, NAN, 0.0], np.float64),
    ],
)
def test_whole_numbers_and_gaps(stored, holder, kind, given, values, dtype):
    data = (HOLDERS[holder] or stored)(pa.array(given, kind))
    assert_holds(column_of(data), values or given, dtype)


@pytest.mark.parametrize(
    "hold",
    [lambda c: {"c": c}, lambda c: [{"c": v} for v in c], lambda c: from_rows(c, names=["c"])],
)
@pytest.mark.parametrize(
    ("given", "values", "dtype"),
    [
        ([1, 2**63 + 1], None, np.uint64),
        ([-1, 2**63 + 1], None, object),
        ([1, 2**70], None, object),
        ([ID, None], None, object),
        ([NAN, ID], [None, ID], object),
        ([ID, 0.5], None, object),
        ([2**60, 0.5], [2.0**60, 0.5], np.float64),
        ([np.int64(ID), np.uint64(1)], [ID, 1], np.int64),
        ([1e300, 0.5], None, np.float64),
    ],
)
def test_python_numbers(hold, given, values, dtype):
    assert_holds(column_of(hold(given)), values or given, dtype)


@pytest.mark.parametrize(
    ("given", "values", "dtype"),
    [
        ([[1, 2**63 + 1]], None, np.uint64),
        ([np.array([ID]), np.array([1], np.uint64)], [[ID], [1]], np.int64),
        (pd.DataFrame({"a": [ID], "b": [0.5]}), [[ID, 0.5]], object),
        (["a", NAN, "nan"], ["a", None, "nan"], object),
        (["a", "nan"], None, "U3"),
        ([b"a", np.float32(NAN)], [b"a", None], object),
        ([["a", NAN], ["b", "c"]], [["a", None], ["b", "c"]], object),
        (["a", None, NAN, pd.NA], ["a", None, None, None], object),
        (pd.Series(["a", NAN]), ["a", None], object),
        (pd.Categorical(["a", NAN]), ["a", None], object),
        (np.array([1, None]), [1, None], object),
        (np.ma.array([1, 2], np.float32, mask=[0, 1]), [1.0, NAN], np.float32),
        (np.ma.array(["a", "b"], mask=[0, 1]), ["a", None], object),
        (np.ma.array([0, 0], "M8[D]", mask=[1, 1]), [None, None], "M8[D]"),
        (np.ma.array([(ID, 2)], "i8,i8", mask=[(0, 1)]), [(ID, NAN)], "i8,f8"),
        (list(np.ma.array([1, 2], np.float32, mask=[1, 0])), [NAN, 2.0], np.float32),
        ([[np.ma.array([1, 2], mask=[0, 1])]], [[[1.0, NAN]]], np.float64),
        (pa.array([[ID, None], [1]]), [[ID, None], [1]], object),
        (pa.array([{"id": ID}, {"id": None}]), [{"id": ID}, {"id": None}], object),
    ],
)
def test_nested_and_masked_columns(given, values, dtype):
    assert_holds(column_of({"c": given}), values or given, dtype)


def test_a_masked_map_is_never_loaded_whole(tmp_path):
    np.save(tmp_path / "c.npy", np.arange(2**20, dtype=np.float32))
    column = np.ma.array(np.load(tmp_path / "c.npy", mmap_mode="r"), mask=np.arange(2**20) == 1)
    tracemalloc.start()
    dataset = as_dataset({"c": column})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < column.nbytes / 20
    assert_holds(pickle.loads(pickle.dumps(dataset))[np.arange(2)]["c"], [0.0, NAN], np.float32)


@pytest.mark.parametrize(
    ("given", "kind", "values", "dtype"),
    [
        ([[1, 2], [3, 4], [ID, None]], None, None, object),
        ([[[1]], [[2]], [[None]]], None, [[[1.0]], [[2.0]], [[NAN]]], np.float64),
        ([["a"], [None], ["b"], ["a"]], None, None, object),
        (["a", None, "b", "c", "a"], None, None, object),
        ([1, 2, 3, ID], pa.decimal128(38, 18), None, np.int64),
        ([2**64 - 1, 1], pa.decimal128(20), None, np.uint64),
        ([10**30 + 1, None], pa.decimal128(38), None, object),
        ([1, None], pa.decimal128(38), [1.0, NAN], np.float64),
        ([2**60, Decimal("0.5")], pa.decimal128(38, 2), [2.0**60, 0.5], np.float64),
    ],
)
def test_parquet_lists_text_and_decimals(stored, given, kind, values, dtype):
    assert_holds(stored(pa.array(given, kind))["c"], values or given, dtype)


@pytest.mark.parametrize("given", [[[1], [2], [3, 4], [5, 6]], [[[1]], [[2]], [[3, 4]]]])
def test_an_uneven_list_is_found_in_any_chunk(stored, given):
    with pytest.raises(ValueError, match="row 3 of column 'c'"):
        stored(pa.array(given))


@pytest.mark.parametrize(
    ("times", "unit"),
    [
        (["2024-01-31", "NaT", "9999-12-31T23:59:59.999999", "0001-01-01"], "us"),
        ([["9999-12-31"], ["2024-01-31"]], "us"),
        (["2300-01-01", "2500-06-01T12:00:00.000001", "1960-05-05T05:05"], "us"),
        (["2024-01-31T00:00:00.000000001", "1969-12-31T23:59:59.999999999", "NaT"], "ns"),
    ],
)
def test_sparks_timestamps(stored, times, unit):
    times = np.array(times, f"M8[{unit}]")
    array = pa.array(times if times.ndim == 1 else list(times))
    column = stored(array, use_deprecated_int96_timestamps=True, store_schema=False)["c"]
    np.testing.assert_array_equal(column, times, strict=True)


def test_a_time_zone_becomes_utc(stored):
    noon = pd.Timestamp("2024-01-31 12:00", tz="Asia/Tokyo")
    assert stored(pa.array([noon]))["c"][0] == np.datetime64("2024-01-31T03:00")


@pytest.mark.parametrize("holder", ["parquet", "arrow", "chunks", "table", "arrow-backed"])
@pytest.mark.parametrize("axes", [None, [1, 0, 2], [2, 0, 1]])
def test_tensor_columns(stored, holder, axes):
    flat = np.arange(4 * 24, dtype=np.float32)
    kind = pa.fixed_shape_tensor(pa.float32(), [2, 3, 4], permutation=axes)
    array = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(flat, 24))
    column = column_of((HOLDERS[holder] or stored)(array))
    # Arrow's specification: axis i of a tensor is the stored axis permutation[i].
    expected = [each.transpose(axes or [0, 1, 2]) for each in flat.reshape(4, 2, 3, 4)]
    np.testing.assert_array_equal(column, np.array(expected), strict=True)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("prefix", ["column", "столбец"])
def test_a_structured_array_of_many_fields(tmp_path, prefix):
    matrix = np.arange(1800, dtype=np.float32).reshape(3, 600)
    records = matrix.view([(f"{prefix} {index}", "f4") for index in range(600)])[:, 0]
    np.save(tmp_path / "wide.npy", records)
    np.savez(tmp_path / "wide.npz", c=records)
    np.testing.assert_array_equal(list(read(tmp_path / "wide.npy").values()), matrix.T)
    np.testing.assert_array_equal(read(tmp_path / "wide.npz")["c"], records)
