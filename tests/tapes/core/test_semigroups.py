"""The built-in semigroups, against dense arithmetic."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tapes import ARRAYS, MEANS, SPARSE_ROWS, Collect, Mean, Named, SparseRows


def total(monoid, parts):
    return functools.reduce(monoid.combine, parts, monoid.empty())


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sets(st.integers(0, 9)), min_size=1, max_size=4))
def test_sparse_rows_add_like_dense_arrays(sets):
    rng = np.random.default_rng(0)
    parts = [SparseRows(np.array(sorted(s), np.int64), rng.random((len(s), 2))) for s in sets]
    combined = total(SPARSE_ROWS, parts)
    assert combined.ids.tolist() == sorted(set().union(*sets))
    if any(sets):
        np.testing.assert_array_equal(combined.to_dense(10), sum(p.to_dense(10) for p in parts))


def test_names_on_one_side_pass_through():
    one = np.ones(1, np.float32)
    combined = total(Named(ARRAYS), [{"a": one, "b": one}, {"b": one, "c": one}])
    assert combined == {"a": 1, "b": 2, "c": 1}
    assert total(ARRAYS, [one, one]).dtype == np.float32


def test_means_combine_by_their_counts():
    assert float(total(MEANS, [Mean(10.0, 1), Mean(0.0, 9), Mean(0.0, 0)])) == 1
    assert math.isnan(float(MEANS.empty()))


def test_a_mean_scales_and_takes_a_penalty():
    mean = Mean(np.float32(6), np.int64(3))
    results = [2 * mean, mean / 4, mean + 1, np.float32(1) + mean, mean - 3, 3 - mean]
    assert [float(result) for result in results] == [4, 0.5, 3, 3, -1, 1]
    assert all(result.total.dtype == np.float32 for result in results)
    assert f"{mean:.1f}" == "2.0"
    with pytest.raises(TypeError, match="Two Means"):
        mean + mean
    with pytest.raises(ValueError, match="scalar"):
        mean + np.ones(2)


def test_collect_needs_a_function_and_rows():
    assert float(Collect(np.dot, np.ones(2), np.ones(2))) == 2
    with pytest.raises(TypeError, match="function"):
        Collect(np.ones(2), np.sum)
    with pytest.raises(ValueError, match="rows"):
        Collect(np.sum, 1.0)


def test_a_collect_formats_as_its_value():
    largest = Collect(np.max, np.array([0.25, 0.5]))
    assert f"{largest:.2f}" == "0.50" and "2 rows: float()" in f"{largest}"
