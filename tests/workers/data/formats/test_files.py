"""How a file finds its reader."""

import gzip
import sys

import pytest

from workers.data import formats
from workers.data.datasets import as_dataset
from workers.data.formats.files import READERS
from workers.readers import read

TOY_MODULE = """
import numpy as np

from workers.data.formats.table import table_of


def read_toy(path, options):
    values = np.frombuffer(path.read_bytes(), np.uint8, offset=len("TOY FORMAT"))
    if len(values) % 2:
        raise ValueError("It is cut short.")
    return table_of({"x": values[::2], "y": values[1::2]}, options)
"""


@pytest.fixture
def toy_file(tmp_path, monkeypatch):
    """A file in a format that was added by one module and one line."""
    (tmp_path / "toy.py").write_text(TOY_MODULE)
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    monkeypatch.setitem(READERS, b"TOY FORMAT", "toy:read_toy")
    (tmp_path / "data").write_bytes(b"TOY FORMAT\1\2\3\4")
    yield tmp_path / "data"
    sys.modules.pop("workers.data.formats.toy", None)
    vars(formats).pop("toy", None)


def test_a_new_format_is_one_module_and_one_line(toy_file):
    assert {name: x.tolist() for name, x in read(toy_file).items()} == {"x": [1, 3], "y": [2, 4]}
    assert list(read(toy_file, ignore=["x"])) == ["y"]
    assert len(as_dataset(toy_file)) == 2


def test_its_errors_name_the_file(toy_file):
    toy_file.write_bytes(b"TOY FORMAT\1")
    with pytest.raises(ValueError, match="data: It is cut short"):
        read(toy_file)


def test_its_module_is_imported_only_for_its_own_files(toy_file):
    toy_file.write_text("a,b\n1,2\n")
    read(toy_file)
    assert "workers.data.formats.toy" not in sys.modules


@pytest.mark.parametrize("magic", READERS)
def test_a_gzipped_binary_table_is_not_taken_for_text(tmp_path, magic):
    (tmp_path / "data").write_bytes(gzip.compress(magic + b"a,b\n1,2\n"))
    with pytest.raises(ValueError, match="inside a gzip file"):
        read(tmp_path / "data")
