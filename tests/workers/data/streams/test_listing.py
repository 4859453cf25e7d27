"""Which files a source stands for."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pytest

from tests.workers.data.streams.logs import whole, write, write_parts
from workers.data.datasets import as_dataset
from workers.readers import stream

ROWS = list(range(24))


@pytest.fixture
def logs(tmp_path):
    return write_parts(tmp_path / "logs", {"row": ROWS}, 12)


@pytest.mark.parametrize(
    "source", ["logs", "logs/", "./logs/../logs", "logs/*", "l*/part.*.parquet", "**/*.parquet"]
)
def test_files_go_in_the_order_of_their_numbers(logs, source, monkeypatch):
    monkeypatch.chdir(logs.parent)
    data = as_dataset(source)
    monkeypatch.chdir("/")  # as in a worker
    assert whole(data) == {"row": ROWS}


def test_a_list_keeps_its_order_and_a_url_is_a_path(logs):
    assert whole(as_dataset([logs / "part.3.parquet", f"{logs}/part.[01].*"])) == {
        "row": [6, 7, 0, 1, 2, 3]
    }
    assert whole(as_dataset(logs.as_uri())) == {"row": ROWS}
    assert whole(stream(logs / "part.1.parquet")) == {"row": [2, 3]}


def test_a_name_with_brackets_or_a_hidden_parent_is_taken_as_it_is(tmp_path):
    folder = write_parts(tmp_path / ".cache" / "_logs [old] é", {"row": ROWS}, 2)
    assert whole(as_dataset(folder)) == {"row": ROWS}


@pytest.mark.filterwarnings("error")
def test_what_spark_hive_and_dask_leave_beside_their_files_is_no_data(logs):
    for name in "_SUCCESS", ".part.0.parquet.crc", "._part.0.parquet", "_metadata", ".DS_Store":
        (logs / name).write_bytes(b"PAR1")
    write(logs / "_temporary" / "0" / "part.0.parquet", {"row": [-1]})
    write(logs / "part.12.parquet", {"row": pa.array([], pa.string())})
    write(logs / "z" / "000000_0", {"row": [24]})
    assert whole(stream(logs)) == whole(stream(logs / "*")) == {"row": [*ROWS, 24]}


def test_other_files_are_left_out_with_a_warning(logs):
    (logs / "late.csv").write_text("row\n1\n")
    with pytest.warns(UserWarning, match="not Parquet: 'late.csv'"):
        assert len(stream(logs)) == len(ROWS)


def test_hive_partitions_are_columns(tmp_path):
    table = pa.table({"row": [0, 1, 2], "day": [2, 10, None], "site": ["a/b", "c d", None]})
    folder = tmp_path / "run=7" / "logs"
    hive = {"partitioning": ["day", "site"], "partitioning_flavor": "hive"}
    ds.write_dataset(table, folder, format="parquet", **hive)
    np.testing.assert_equal(whole(stream(folder)), table.to_pydict() | {"day": [2, 10, np.nan]})
    assert whole(stream(folder / "day=1*")) == {"row": [1], "day": [10], "site": ["c d"]}
    assert whole(stream(folder, ["site"])) == {"site": ["a/b", "c d", None]}
    day, (file,) = folder / "day=2", folder.glob("day=2/*/*")
    for source in [file], day, f"{day}/", day.as_uri(), file.parent, day / "*", [day / "*/*"]:
        assert whole(stream(source)) == {"row": [0], "day": [2], "site": ["a/b"]}


@pytest.mark.parametrize(
    "shops",
    [["007", "7"], ["0x10", "16"], ["-0", "0"], [-7, 3 * 10**9], [2**60 + 1, None], [str(2**63)]],
)
def test_a_partition_keeps_its_value(tmp_path, shops):
    names = ["__HIVE_DEFAULT_PARTITION__" if shop is None else shop for shop in shops]
    files = [write(tmp_path / f"shop={name}" / "a.parquet", {"row": [0]}) for name in names]
    assert whole(stream(files))["shop"] == shops


def test_a_folder_that_pandas_wrote(tmp_path):
    frame = pd.DataFrame({"kind": pd.Categorical(["x", "y"]), "day": ["a", "b"]}, index=[7, 3])
    frame.to_parquet(tmp_path / "logs", partition_cols=["day"])
    assert whole(stream(tmp_path / "logs")) == frame.to_dict("list")


def test_a_source_without_rows_to_read_is_named(logs, tmp_path):
    def refusal(source, kind=ValueError):
        with pytest.raises(kind) as caught:
            stream(source)
        return str(caught.value)

    assert "no data file or folder" in refusal(tmp_path / "absent", FileNotFoundError)
    assert "No file matches" in refusal(logs / "*.pq", FileNotFoundError)
    assert "part.0.parquet is listed more than once" in refusal([logs, logs / "part.0.parquet"])
    assert "takes a folder" in refusal([], TypeError)
    assert "no rows" in refusal(write(tmp_path / "empty.parquet", {"row": []}))
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "a.csv").write_text("row\n1\n")
    assert "no Parquet files, only 'a.csv'" in refusal(tmp_path / "text")
    (logs / "link.parquet").symlink_to(tmp_path / "absent")
    assert "link.parquet" in refusal(logs, FileNotFoundError)
    write(logs / "_delta_log" / "0.checkpoint.parquet", {"add": [1]})
    assert "Delta Lake" in refusal(logs)
