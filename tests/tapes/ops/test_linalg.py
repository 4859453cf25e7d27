"""Singular matrices, repeated values, and the forms of NumPy's results."""

import numpy as np
import pytest

import tapes
from tapes import grad

TALL = np.random.default_rng(0).standard_normal((5, 3))


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_a_singular_determinant_has_its_gradient(rank):
    assert tapes.gradcheck(np.linalg.det, TALL[:3, :rank] @ TALL[2:, :rank].T)


def test_a_determinant_has_a_second_derivative_at_the_identity():
    assert tapes.gradcheck(grad(np.linalg.det), np.eye(3))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_in_one_determinant_stays_there():
    stack = np.stack([np.eye(2), np.full((2, 2), np.nan)])
    assert grad(lambda a: np.linalg.det(a)[0])(stack).tolist() == [[[1, 0], [0, 1]], [[0, 0]] * 2]
    assert np.isnan(grad(lambda a: np.linalg.det(a)[1])(stack)[1]).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [
        lambda a: np.linalg.eigh(a).eigenvalues,
        lambda a: np.linalg.eig(a).eigenvalues,
        lambda a: np.linalg.svd(a).S,
        lambda a: np.linalg.svdvals(np.vstack([a, 0 * a])),
    ],
)
def test_repeated_values_have_a_gradient(values):
    a = np.diag([2.0, 2.0, 0.0, 0.0])
    np.testing.assert_allclose(grad(lambda a: np.sum(values(a) ** 2))(a), 2 * a)


def test_a_vector_has_a_gradient_unless_its_own_value_is_repeated():
    a = np.diag([0.0, 0.0, 3.0])
    assert tapes.gradcheck(lambda a: np.outer(*[np.linalg.eigh(a).eigenvectors[:, 2]] * 2), a)
    with np.errstate(invalid="ignore"):
        slopes = grad(lambda a: np.linalg.eigh(a).eigenvectors[:, 0].sum())(a)
    assert not np.isfinite(slopes).all()


@pytest.mark.parametrize(
    "basis", [lambda a: np.linalg.svd(a).U, lambda a: np.linalg.qr(a, "complete").Q]
)
def test_the_space_of_the_further_columns_has_a_gradient(basis):
    assert tapes.gradcheck(lambda a: basis(a)[:, 3:] @ basis(a)[:, 3:].T, TALL)


def test_pinv_and_lstsq_are_right_at_a_constant_lower_rank():
    assert tapes.gradcheck(lambda a, b: np.linalg.pinv(a @ b, 1e-9), TALL[:, :2], TALL[:2])
    assert tapes.gradcheck(lambda a: np.linalg.lstsq(a @ TALL[:2], TALL, 1e-9)[0], TALL[:, :2])


CALLS = {
    "slogdet": lambda a: np.linalg.slogdet(a[:3]),
    "eigh": lambda a: np.linalg.eigh(a[:3], "U"),
    "eig": lambda a: np.linalg.eig(a[:3]),
    "svd": lambda a: np.linalg.svd(a.T),
    "svd of no matrices": lambda a: np.linalg.svd(a[None][:0]),
    "qr": lambda a: np.linalg.qr(a, "complete"),
    "r": lambda a: (np.linalg.qr(a, "r"),),
    "lstsq": lambda a: np.linalg.lstsq(a[:, :2], a),
    "lstsq of a wide matrix": lambda a: np.linalg.lstsq(a.T, a[0]),
    "lstsq of a low rank": lambda a: np.linalg.lstsq(a[:, [0, 0]], a[:, 1]),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_numpys(name):
    found, expected = tapes.vjp(CALLS[name], TALL)[0], CALLS[name](TALL)
    assert type(found) is type(expected)
    for part, wanted in zip(found, expected, strict=True):
        assert np.shape(part) == np.shape(wanted)
        np.testing.assert_allclose(part, wanted, atol=1e-12)
