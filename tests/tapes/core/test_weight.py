"""Weights: their initial values, and their life outside a gradient scope."""

import copy
import pickle

import numpy as np
import pytest

from tapes import SparseRows, UnaryTape, Weight, grad


def normal(rng, shape, dtype):
    return rng.standard_normal(shape, dtype)


def test_a_weight_copies_the_array_that_it_is_given():
    array = np.ones((2, 3), np.float32).T
    weight = Weight(array)
    weight.data += 1
    assert (array == 1).all() and weight.data.flags.c_contiguous and weight.dtype == np.float32


def test_setting_data_checks_the_shape_and_never_copies():
    weight, array = Weight([1.0]), np.zeros(1)
    weight.data = array
    assert weight.data is array
    with pytest.raises(ValueError, match=r"\(1,\).*\(2,\)"):
        weight.data = np.zeros(2)
    with pytest.raises(TypeError, match=r"weight\.data"):
        weight -= 1


def test_initial_values_depend_on_the_seed_and_the_name_alone():
    weight = Weight.lazy((1000, 100), normal)
    first = weight.initial(1, "a")
    assert (first.dtype, np.shape(weight), np.size(weight)) == (np.float32, (1000, 100), 100_000)
    assert len(pickle.dumps(weight)) < 1000
    np.testing.assert_array_equal(first, copy.deepcopy(weight).initial(1, "a"))
    assert first[0, 0] not in (weight.initial(2, "a")[0, 0], weight.initial(1, "b")[0, 0])


def test_a_default_draw_counts_as_given_only_once_changed():
    weight = Weight.lazy((3,), normal)
    weight.name, seeded = "a", weight.initial(1, "a")
    np.testing.assert_array_equal(weight.data, weight.initial(0, "a"))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(weight)).initial(1, "a"), seeded)
    weight.data[0] = 5
    assert weight.initial(1, "a")[0] == 5


def test_outside_a_scope_a_weight_acts_as_its_data():
    weight, total = Weight(np.diag([1.0, 2.0])), np.zeros((2, 2))
    total += weight
    for result in total, np.eye(2) @ weight, weight.T, np.asarray(weight), np.abs(weight):
        assert type(result) is np.ndarray and result.tolist() == [[1, 0], [0, 2]]
    assert np.linalg.det(weight) == np.sum(weight, where=weight > 1) == 2


def test_a_sparse_weight_gets_rows_even_from_a_dense_use():
    weight = Weight(np.ones((3, 1)))
    weight.is_sparse = True

    def lookup(table):
        return UnaryTape(np.ones((1, 1)), table, lambda delta: SparseRows(np.array([2]), delta))

    sparse = grad(lambda w: (lookup(w) + lookup(w)).sum())(weight)
    assert (sparse.ids.tolist(), sparse.rows.tolist()) == ([2], [[2]])
    assert grad(lambda w: lookup(w).sum() + w.sum())(weight).rows.tolist() == [[1], [1], [2]]
    assert grad(lambda w: 1.0)(weight).rows.shape == (0, 1)
