"""Every float32 product of tapes is ours, forward and backward."""

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.core.untaped import Untaped, call_with_untaped, untaped
from tapes.kernels import products
from tests.tapes.kernels.test_kernels import normal

SPELLINGS = {
    "matmul": lambda a, b: a @ b,
    "dot": np.dot,
    "inner": lambda a, b: np.inner(a, b.T),
    "tensordot": lambda a, b: np.tensordot(a, b, 1),
    "einsum": lambda a, b: np.einsum("ij,jk", a, b),
    "einsum-unoptimized": lambda a, b: np.einsum("ij,jk", a, b, optimize=False),
    "stacks": lambda a, b: (a[None] @ b[None])[0],
    "linear": lambda a, b: nn.linear(a, b.T),
}


def result_and_deltas(function, arrays, make_delta):
    results = []

    def loss(inputs):
        results.append(function(*inputs))
        results[0], total = np.array(results[0].value), results[0] * make_delta(results[0].shape)
        return total.sum()

    deltas = tapes.grad(loss)(list(arrays))
    return *results, *deltas


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("sizes", [(3, 40, 2), (70, 600, 33), (50, 90, 1)])
def test_each_spelling_has_the_bits_of_our_product(name, sizes):
    a, b, delta = normal(*sizes[:2]), normal(*sizes[1:]), normal(*sizes[::2])
    expected = products.product(a, b), products.product(delta, b.T), products.product(a.T, delta)
    got = result_and_deltas(SPELLINGS[name], (a, b), lambda _: delta)
    for ours, wanted in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, wanted, strict=True)


@pytest.mark.parametrize(
    ("formula", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 4), (2, 1, 6, 4)]),
        ("abc,cbd->da", [(2, 3, 4), (4, 3, 5)]),
        ("ij,jk->k", [(3, 4), (4, 2)]),
        ("ij,jk", [(3, 1), (4, 2)]),
        ("ijl,jkl", [(3, 1, 2), (4, 2, 2)]),
        ("iij,jk->ki", [(3, 3, 4), (4, 2)]),
        ("ij,ij->i", [(3, 4), (3, 4)]),
        ("ij,j->", [(3, 4), (4,)]),
        ("i,j", [(3,), (4,)]),
        ("...ij,...j->...i", [(2, 1, 2, 3), (4, 3)]),
        ("bi,oij,bj->bo", [(5, 3), (2, 3, 4), (5, 4)]),
        ("ij,jk,kl,lm", [(2, 3), (3, 4), (4, 5), (5, 2)]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
@pytest.mark.parametrize("optimize", [True, False, "optimal"])
def test_einsum_matches_float64(formula, shapes, optimize):
    def function(*arrays):
        return np.einsum(formula, *arrays, optimize=optimize)

    arrays = [normal(*shape) + number for number, shape in enumerate(shapes)]
    got, expected = (
        result_and_deltas(function, [x.astype(dtype) for x in arrays], lambda s: normal(*s))
        for dtype in (np.float32, np.float64)
    )
    for ours, wanted in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (wanted.shape, np.float32)
        np.testing.assert_allclose(ours, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "formula", ["ij,ij", "ij,jk->il", "ij,jk->ii", "ijk,jk", "i,jk", "ij", "i1,1k"]
)
def test_einsum_rejects_what_numpy_rejects(formula):
    with pytest.raises(ValueError, match="einsum"):
        np.einsum(formula, tapes.Literal(normal(2, 3)), normal(3, 4))


def test_einsum_follows_a_given_path():
    a, b, c = normal(2, 30), normal(30, 40), normal(40, 5)
    path = ["einsum_path", (1, 2), (0, 1)]
    result = np.einsum("ij,jk,kl", tapes.Literal(a), b, c, optimize=path)
    np.testing.assert_array_equal(result.value, products.product(a, products.product(b, c)))


@pytest.mark.parametrize("name", ["matmul", "dot", "inner", "einsum", "stacks", "method"])
def test_untaped_arrays_use_our_product_too(name):
    a, b, spelling = normal(70, 600), normal(600, 33), SPELLINGS.get(name, Untaped.dot)
    result = call_with_untaped(lambda: spelling(untaped(a), b))
    np.testing.assert_array_equal(result, products.product(a, b), strict=True)
