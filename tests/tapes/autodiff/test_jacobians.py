"""`vjp` and `jacobian`, against closed forms."""

import gc
import weakref

import numpy as np
import pytest

import tapes
from tapes import grad, jacobian, nn, vjp
from tapes.devices import to_host
from tests import strict_array

A = np.arange(6.0).reshape(2, 3) / 7
X = np.array([0.5, -1.0, 2.0])
JACOBIAN = np.cos(A @ X)[:, None] * A


def function(x):
    return np.sin(A @ x)


def test_a_pullback_can_be_called_again_and_again():
    value, pullback = vjp(function, X)
    np.testing.assert_allclose(value, function(X))
    for cotangent in [1.0, 0.0], [2.0, -3.0], [1.0, 0.0]:
        (gradient,) = pullback(np.array(cotangent))
        np.testing.assert_allclose(gradient, cotangent @ JACOBIAN)


def test_writing_to_a_result_changes_no_later_one():
    value, pullback = vjp(lambda x: np.exp(x)[:2] + x[1:], X)
    first = pullback(np.ones(2))[0]
    expected, first[...], value[...] = first.copy(), 0, 0
    np.testing.assert_array_equal(pullback(np.ones(2))[0], expected)


def test_a_pullback_shares_no_array_with_the_caller():
    x = np.ones(1)
    _, pullback, extra = vjp(lambda x: (x * (grown := np.exp(x)), grown), x, has_aux=True)
    x[0] = extra[0] = 5
    assert pullback(np.ones(1))[0] == pytest.approx(2 * np.e)


def test_a_module_that_holds_its_own_pullback_is_freed():
    norm = nn.BatchNorm1d(3)
    norm.pullback, alive = vjp(norm, A)[1], weakref.ref(norm)
    del norm
    gc.collect()
    assert alive() is None


def test_a_result_must_be_made_of_numbers():
    slopes = grad(lambda table: np.square(table(np.array([1]))).sum())
    with pytest.raises(TypeError, match=r"SparseRows.*to_dense"):
        jacobian(slopes)(nn.Embedding(3, 1, sparse=True))
    with pytest.raises(TypeError, match="cotangent gives NoneType"):
        vjp(np.sin, 1.0)[1](None)


def test_batch_norms_formula_does_not_overflow_float16():
    norm, x = nn.BatchNorm1d(1, dtype=np.float16), np.array([[300], [-300]], np.float16)
    assert vjp(norm, x)[0].ravel().tolist() == [1, -1]


def test_primals_and_results_can_be_trees():
    def several(a, rest):
        return {"sum": a + rest["b"], "pair": (a * a, 3.0)}, "note"

    value, pullback, note = vjp(several, 2.0, {"b": 5.0}, has_aux=True)
    assert (value, note) == ({"sum": 7, "pair": (4, 3)}, "note")
    assert pullback({"pair": (10.0, 1.0), "sum": 1.0}) == (41, {"b": 1})


@pytest.mark.parametrize(
    ("cotangent", "message"),
    [
        ((np.ones(3), np.ones(3)), r"shape \(3,\), but the function returned \(2,\)"),
        (np.ones(2), r"tuple with the entries \[0, 1\]"),
        ((np.ones(2),), r"tuple with the entries \[0, 1\]"),
    ],
)
def test_a_cotangent_must_be_like_the_result(cotangent, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vjp(lambda x: (function(x), x), X)[1](cotangent)


def test_a_failed_pullback_leaves_nothing_for_the_next():
    failures = [KeyError()]

    def rule(delta):
        if failures:
            raise failures.pop()
        return delta

    _, pullback = vjp(lambda x: tapes.UnaryTape.of(x.value, x, rule) + x, 1.0)
    with pytest.raises(KeyError):
        pullback(1.0)
    assert pullback(1.0) == (2,)


def test_the_pullback_of_a_pullback_is_the_forward_derivative():
    model, x = nn.Sequential(nn.Linear(3, 2), nn.LayerNorm(2), nn.GELU()), X.astype(np.float32)
    value, pullback = vjp(model, x)
    (pushed,) = vjp(pullback, np.zeros_like(value))[1]((x,))
    np.testing.assert_allclose(pushed, jacobian(model)(x) @ x, atol=1e-6)


def test_a_vjp_is_differentiable():
    def pulled(x, cotangent):
        value, pullback = vjp(function, x)
        return value, pullback(cotangent * value), pullback(cotangent)

    assert tapes.gradcheck(pulled, X, np.array([1.0, 2.0]))


def test_an_unused_pullback_holds_no_gradient_back():
    weight, kept = tapes.Weight(2.0), []

    def loss(_):
        value, pullback = vjp(tapes.checkpoint(lambda x: np.exp(x * weight.forward())), 0.5)
        kept.append(pullback)
        return value

    assert grad(loss)(weight) == pytest.approx(0.5 * np.e)


def test_a_jacobian_has_the_results_shape_and_then_the_arguments():
    np.testing.assert_allclose(jacobian(function)(X), JACOBIAN)
    assert jacobian(lambda a: a.T[:, None])(A).shape == (3, 1, 2, 2, 3)
    assert jacobian(lambda x: x[:0])(X).shape == (0, 3)
    assert jacobian(np.sin)(0.0) == 1
    assert not jacobian(lambda x: np.ones(2))(X).any()
    assert jacobian(np.square)(X.astype(np.float32)).dtype == np.float32


def test_a_jacobian_of_trees_is_a_tree_of_trees():
    blocks, extra = jacobian(lambda a, x: ({"y": a @ x}, 7), (0, 1), has_aux=True)(A, X)
    np.testing.assert_array_equal(blocks["y"][0], np.eye(2)[:, :, None] * X)
    np.testing.assert_array_equal(blocks["y"][1], A)
    assert extra == 7


def test_a_jacobian_of_a_jacobian_is_the_hessian():
    hessian = -np.sin(A @ X)[:, None, None] * A[:, :, None] * A[:, None, :]
    np.testing.assert_allclose(jacobian(jacobian(function))(X), hessian)


def test_a_modules_jacobian_comes_by_name_with_tables_dense():
    block = jacobian(lambda table: table(np.array([2, 0])))(nn.Embedding(3, 1, sparse=True))
    assert block["weight"].squeeze().tolist() == [[0, 0, 1], [1, 0, 0]]


def test_the_function_runs_once():
    norm = nn.BatchNorm1d(3)
    jacobian(norm)(A)
    assert norm.num_batches_tracked == 1


def test_on_a_device():
    block = jacobian(function)(strict_array.asarray(X))
    np.testing.assert_allclose(to_host(block), JACOBIAN)
