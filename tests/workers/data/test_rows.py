"""Rows with parts, against PyTorch's collation."""

from collections import namedtuple
from unittest.mock import Mock

import numpy as np
import pytest

from workers.data.datasets import as_dataset
from workers.data.rows import name_fields
from workers.readers import from_rows

A, B, Y = np.arange(8.0).reshape(4, 2), -np.arange(8, dtype=np.float32).reshape(4, 2), np.arange(4)
INDICES = np.array([3, 1])
Pair, Sample = namedtuple("Pair", "a b"), namedtuple("Sample", "a b y")


def collated(rows):
    import torch

    return torch.utils.data.default_collate([rows[index] for index in INDICES])


def assert_same(column, tensor):
    np.testing.assert_array_equal(column, tensor.numpy(), strict=True)


@pytest.mark.parametrize("pair", [lambda a, b: (a, b), Pair, lambda a, b: (a[0], b[0])])
@pytest.mark.needs("torch")
def test_a_tuple_of_arrays_is_refused_until_its_parts_have_names(pair):
    rows = [(pair(a, b), y) for a, b, y in zip(A, B, Y, strict=True)]
    with pytest.raises(ValueError, match=r"Column 'x' holds a \w+ of 2 parts"):
        from_rows(rows)[INDICES]
    batch, ((a, b), y) = from_rows(rows, names=[("a", "b"), "y"])[INDICES], collated(rows)
    for name, tensor in {"a": a, "b": b, "y": y}.items():
        assert_same(batch[name], tensor)


@pytest.mark.parametrize("field", [(0, 1), [A[0], A[1]]])
def test_parts_that_may_be_one_array_are_stacked_with_a_warning(field):
    dataset = from_rows([(field, 0)] * 4)
    with pytest.warns(UserWarning, match="Column 'x' holds a .* PyTorch") as warned:
        dataset[INDICES]
        np.testing.assert_array_equal(dataset[INDICES]["x"], [field, field])
    assert len(warned) == 1


@pytest.mark.needs("torch")
def test_a_field_of_dicts_gives_columns_by_key_and_rows_by_number():
    rows = [({"a": a, "more": {"b": b}}, y) for a, b, y in zip(A, B, Y, strict=True)]
    x, (expected, _) = from_rows(rows)[INDICES]["x"], collated(rows)
    assert_same(x["a"], expected["a"])
    assert_same(x["more"]["b"], expected["more"]["b"])
    assert list({**x}) == ["a", "more"]
    assert "a" in x
    assert x[0] is rows[3][0]
    x["a"] *= 2
    assert_same(x["a"], 2 * expected["a"])
    assert rows[3][0]["a"].tolist() == [6, 7]


@pytest.mark.needs("torch")
def test_a_named_tuple_names_its_own_fields():
    rows = list(map(Sample, A, B, Y))
    batch = from_rows(rows)[INDICES]
    for name, tensor in collated(rows)._asdict().items():
        assert_same(batch[name], tensor)


def test_masked_rows_keep_their_gaps_and_their_dtype():
    x = np.ma.masked_less(B, -6)
    batch = from_rows([(row, row[1]) for row in x])[INDICES]
    expected = np.array([[-6, np.nan], [-2, -3]], np.float32)
    np.testing.assert_array_equal(batch["x"], expected, strict=True)
    np.testing.assert_array_equal(batch["y"], expected[:, 1], strict=True)


@pytest.mark.parametrize(
    ("row", "names"),
    [
        (lambda n: (0, n), ["a", "y"]),
        (lambda n: ((0, n), 0), [("a", "y"), "b"]),
        (lambda n: Sample(0, 0, n), ["x", "y"]),
        (lambda n: {"a": 0, "y": n}, ["x", "y"]),
        (lambda n: (0, {"y": n}), ["a", ["b"]]),
    ],
)
def test_a_late_id_sets_the_dtype_and_small_numbers_are_not_named_row_by_row(
    monkeypatch, row, names
):
    rows = [row(n) for n in range(1000)]
    assert from_rows([*rows, row(2**63 + 1)], names)[INDICES]["y"].dtype == np.uint64
    monkeypatch.setattr("workers.data.rows.name_fields", spy := Mock(wraps=name_fields))
    assert from_rows(rows, names)[INDICES]["y"].dtype == np.int64
    assert spy.call_count < 50


def test_a_field_that_a_row_lacks_is_named():
    with pytest.raises(KeyError, match="'b' and others lack it"):
        as_dataset([{"a": 1, "b": 2}, {"a": 1}])[np.arange(2)]


def test_objects_in_rows_are_not_wrapped_in_arrays():
    import pandas as pd

    noon = pd.Timestamp("2024-01-31 12:00")
    batch = from_rows([{"at": noon, "word": "a"}, {"at": noon, "word": pd.NA}])[np.arange(2)]
    assert [type(each) for each in batch["at"]] == [pd.Timestamp] * 2
    assert batch["word"].tolist() == ["a", None]
