"""Reading a stream's rows, and the files that change meanwhile."""

import os
import pickle
import shutil

import numpy as np
import pytest

from tests.workers.data.streams.logs import whole, write, write_parts
from workers.readers import stream


@pytest.fixture
def logs(tmp_path, small_blocks):
    return write_parts(tmp_path / "logs", {"row": np.arange(1000)}, 3, 170)


def test_any_rows_can_be_read(logs):
    data, rng = stream(logs), np.random.default_rng(0)
    for rows in rng.integers(1000, size=300), np.arange(999, 0, -7), np.uint8([3]):
        np.testing.assert_array_equal(data[rows]["row"], rows)
    with pytest.raises(IndexError, match="from 0 to 999"):
        data[np.array([1000])]


def test_a_selection_and_a_conversion_reach_a_copy(logs):
    ranges = [(0, 1), (5, 5), (40, 400), (410, 420), (990, 1000)]
    rows = [row for each in ranges for row in range(*each)]
    data = stream(logs).select(ranges)
    assert [row for table in data.tables() for row in table["row"].to_pylist()] == rows
    copy = pickle.loads(pickle.dumps(data.map(negated).select([(2, len(data))])))
    assert whole(copy) == {"less": [-row for row in rows[2:]]}


def negated(table):
    return {"less": -table["row"].to_numpy()}


def cut_short(path):
    os.truncate(path, path.stat().st_size - 100)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[200] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (os.remove, "has vanished"),
        (cut_short, "has changed .* bytes"),
        (flip_a_byte, "has changed .* another checksum"),
        (lambda path: write(path, {"other": [1]}), "has changed"),
    ],
)
def test_a_file_that_changes_is_named_and_may_be_put_back(logs, tmp_path, change, cause, is_open):
    data, path = stream(logs), logs / "part.1.parquet"
    shutil.copy(path, tmp_path / "copy")
    os.utime(path, (0, 0))  # a clock's tick may be longer than this test
    if is_open:
        data[np.array([334, 333])]
    change(path)
    with pytest.raises((ValueError, FileNotFoundError), match=rf"part\.1\.parquet {cause}"):
        whole(data)
    shutil.copy(tmp_path / "copy", path)
    assert whole(data)["row"] == list(range(1000))


@pytest.mark.parametrize("size", [0, 3, 500])
def test_a_file_that_is_cut_short_is_named_at_once(logs, size):
    os.truncate(logs / "part.2.parquet", size)
    with pytest.raises(ValueError, match=r"part\.2\.parquet is cut short"):
        stream(logs)


def test_damage_is_named_and_a_checked_page_never_misread(tmp_path):
    path = write(tmp_path / "a.parquet", {"row": np.arange(99)}, write_page_checksum=True)
    content, refused = path.read_bytes(), 0
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    for place in range(4, len(content), 23):
        path.write_bytes(content[:place] + b"\xff\xff" + content[place + 2 :])
        try:
            found = whole(stream(path))
        except ValueError as error:
            assert "a.parquet" in str(error)
            refused += 1
        else:
            assert place >= footer or found == {"row": list(range(99))}
    assert refused > 20


@pytest.mark.parametrize("field", [b"\x15\x04\x25", b"\x25\x02\x18", b"\x1c\x15\x04"])
def test_a_footer_that_contradicts_itself_never_aborts(tmp_path, field):
    """The fields are Thrift's for a column's type, its being nullable, and a chunk's type."""
    path = write(tmp_path / "a.parquet", {"row": np.arange(99)}, row_group_size=50)
    before, found, after = path.read_bytes().rpartition(field)
    path.write_bytes(before + found.replace(b"\x04", b"\0").replace(b"\x02", b"\0") + after)
    try:  # an old pyarrow notices less
        whole(stream(path))
    except ValueError as error:
        assert "a.parquet" in str(error)
