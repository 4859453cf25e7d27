"""Gradients inside gradients: their levels, and what crosses between them."""

import gc
import math

import numpy as np
import pytest

import tapes
from tapes import Weight, grad, nn, value_and_grad
from tapes.autodiff.passes import differentiate, evaluate
from tapes.core.nodes import Node

X = np.random.default_rng(0).standard_normal((6, 3))


def fresh_rng():
    return np.random.default_rng(5)


def opaque_cube(x):
    value = tapes.stop_gradient(x)
    return tapes.UnaryTape.of(value**3, x, lambda delta: delta * 3 * value**2)


def test_derivatives_of_any_order():
    function = lambda x: np.exp(2 * x) + np.sin(x)  # noqa: E731
    for order in range(1, 7):
        function = grad(function)
        expected = 2**order * math.exp(0.6) + math.sin(0.3 + order * math.pi / 2)
        assert function(0.3) == pytest.approx(expected)


@pytest.mark.parametrize("power", [0, 1, 2, 3, 4])
def test_a_polynomials_derivatives_at_zero(power):
    function = lambda x: x**power  # noqa: E731
    for order in range(1, 6):
        function = grad(function)
        assert function(0.0) == (math.factorial(power) if order == power else 0)


def test_levels_do_not_mix():
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1
    assert grad(lambda x: x * grad(lambda y: x * y)(x))(3.0) == 6
    assert grad(lambda x: grad(lambda y: x * x)(2.0) + x)(3.0) == 1

    def skipping_a_level(x):
        return grad(lambda y: y * grad(lambda z: x * z * z)(x))(5.0)

    assert value_and_grad(skipping_a_level)(3.0) == (18, 12)


def test_the_value_and_the_auxiliary_result_stay_differentiable():
    def outer(x):
        (value, extra), slope = value_and_grad(lambda y: (y**3, [y * x]), has_aux=True)(x)
        return value + 10 * extra[0] + 100 * slope

    assert grad(outer)(2.0) == 12 + 40 + 1200


def test_an_inner_gradient_keeps_the_precision_of_a_scalar():
    inner = grad(lambda a, b: a * b * 0.1)
    assert value_and_grad(lambda b: inner(1.0, b))(np.float32(1))[0] == 0.1


def test_a_zero_delta_still_has_a_slope():
    """At a minimum the first deltas are all zero, while the curvature is not."""
    assert grad(grad(lambda x: (np.exp(x) - 1) ** 2))(0.0) == 2


def test_what_is_masked_out_has_no_second_derivative():
    slopes = grad(lambda t: np.where(t > 0, np.sqrt(t), 0).sum())
    with np.errstate(invalid="ignore"):
        curvature = grad(lambda t: slopes(t).sum())(np.array([4.0, -1.0]))
    assert curvature.tolist() == [-1 / 32, 0]


def test_a_product_with_zeros_has_its_hessian():
    hessian = tapes.jacobian(grad(np.prod))(np.array([0.0, 0.0, 3.0]))
    assert hessian.tolist() == [[0, 3, 0], [3, 0, 0], [0, 0, 0]]


def test_slices_and_whole_uses_add_up_on_a_nested_level():
    def function(x):
        return x[0] + (x * x).sum() + x[1] + x[2] ** 3 + x.sum()

    hessian = tapes.jacobian(grad(function))(np.array([1.0, 2.0, 3.0]))
    assert hessian.tolist() == np.diag([2, 2, 20]).tolist()


def test_under_no_grad_an_inner_gradient_is_a_constant():
    def outer(x):
        with tapes.no_grad():
            slope = grad(lambda y: x * y * y)(x)
        return slope * x

    assert grad(outer)(3.0) == 18


def test_a_tape_that_escapes_its_level_is_refused():
    def outer(x):
        escaped = []
        grad(lambda y: escaped.append(y * x) or y)(x)
        return escaped[0] * x

    with pytest.raises(RuntimeError, match="another gradient scope"):
        grad(outer)(1.0)


def test_an_error_on_an_inner_level_leaves_the_outer_one_whole():
    def outer(x):
        with pytest.raises(KeyError):
            grad(lambda y: {}[(x * y).item()])(x)
        return x * x

    assert grad(outer)(3.0) == 6


def test_no_node_outlives_a_nested_gradient():
    def live():
        return sum(issubclass(type(thing), Node) for thing in gc.get_objects())

    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    gc.collect()
    gc.disable()
    try:
        before = live()
        grad(penalty)(model, X)
        grad(lambda m: tapes.jacobian(tapes.checkpoint(m))(X).sum())(model)
        assert live() == before
    finally:
        gc.enable()


def test_an_opaque_op_names_itself_under_a_second_derivative():
    with pytest.raises(NotImplementedError, match=r"opaque_cube \(.*test_nesting.py, line \d+\)"):
        grad(grad(opaque_cube))(2.0)
    with pytest.raises(NotImplementedError, match="opaque_cube"):
        grad(lambda w: grad(lambda x: w * opaque_cube(x))(2.0))(1.0)


def test_an_opaque_op_works_where_no_second_derivative_passes_through_it():
    assert grad(lambda w: grad(lambda x: opaque_cube(w) * x * x)(1.0))(2.0) == 24
    assert grad(lambda w: w * tapes.stop_gradient(grad(opaque_cube)(w)))(2.0) == 12
    assert grad(lambda w: value_and_grad(opaque_cube)(w)[0])(2.0) == 12


def test_a_users_tape_class_names_itself_on_a_nested_level():
    class Doubled(tapes.SemigroupTape):
        def __init__(self, upstream):
            super().__init__()
            self.value = 2 * upstream.value

    with pytest.raises(NotImplementedError, match="Doubled"):
        grad(grad(lambda x: x * Doubled(x)))(1.0)


def test_a_cumulative_layer_is_shared_on_either_level():
    weight = Weight(3.0)
    layer = tapes.cumulative(lambda x: x * weight.forward())
    two = np.array(2.0)

    def outer(_):
        return grad(lambda x: layer(x) * layer(x) + x * layer(two) * layer(two))(1.0)

    assert grad(outer)(weight) == 4 * 3 + 8 * 3


def penalty(model, x):
    slopes = grad(lambda x: model(x).sum())(x)
    return ((np.linalg.norm(slopes.reshape(len(x), -1), axis=1) - 1) ** 2).mean()


def critic(library):
    return library.Sequential(
        library.Conv2d(2, 4, 3, padding=1),
        library.BatchNorm2d(4),
        library.LeakyReLU(0.2),
        library.MaxPool2d(2),
        library.Flatten(2),
        library.TransformerEncoderLayer(9, 3, 8, 0.0, "gelu", batch_first=True),
        library.Flatten(),
        library.Linear(36, 5),
        library.ReLU(),
        library.Linear(5, 1),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-3)])
@pytest.mark.needs("torch")
def test_a_gradient_penalty_matches_pytorchs(dtype, tolerance):
    import torch

    torch.manual_seed(0)
    x = fresh_rng().standard_normal((5, 2, 6, 6))
    ours, theirs = critic(nn), critic(torch.nn).double()
    for weight in ours.named_weights().values():
        weight.data = weight.data.astype(dtype)
    ours.load_state_dict(theirs.state_dict())

    images = torch.tensor(x, requires_grad=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        (slopes,) = torch.autograd.grad(theirs(images).sum(), images, create_graph=True)
    expected = ((slopes.flatten(1).norm(dim=1) - 1) ** 2).mean()
    expected.backward()

    value, gradient = value_and_grad(penalty)(ours, x.astype(dtype))
    assert value == pytest.approx(expected.item(), rel=tolerance)
    for name, tensor in theirs.named_parameters():
        wanted = 0 if tensor.grad is None else tensor.grad.numpy()
        assert gradient[name].dtype == dtype
        np.testing.assert_allclose(gradient[name], wanted, tolerance, tolerance / 100)
    np.testing.assert_allclose(ours[1].running_var, theirs[1].running_var, 1e-5)


@pytest.mark.parametrize("padding", [None, 1])
def test_a_sparse_table_has_the_dense_ones_second_derivative(padding):
    ids = np.array([[4, 1], [4, 0]])

    def loss(table):
        return np.tanh(table(ids)).sum() + (table(ids[0] - 1) ** 3).sum()

    def squared_norm(table):
        delta = grad(loss)(table)["weight"]
        return (getattr(delta, "rows", delta) ** 2).sum()

    dense, sparse = (nn.Embedding(6, 2, padding, sparse=kind) for kind in (False, True))
    expected = grad(squared_norm)(dense)["weight"]
    np.testing.assert_allclose(grad(squared_norm)(sparse)["weight"].to_dense(6), expected, 1e-5)
    assert np.abs(expected).sum() > 1


def test_an_inner_step_on_a_modules_weights_is_differentiable():
    model = nn.Linear(3, 1, bias=False, dtype=np.float64)

    def after_a_step(model):
        slope = grad(lambda model: (model(X) ** 2).mean())(model)["weight"]
        return (nn.linear(X[:2], model.weight - 0.1 * slope) ** 2).sum()

    assert tapes.gradcheck(after_a_step, model)


def test_an_inner_pass_shares_the_slots_random_stream_and_statistics():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 1))
    plain = differentiate(lambda: model(X).sum() + tapes.rng().random(), rng=fresh_rng)
    nested = differentiate(
        lambda: value_and_grad(lambda x: model(x).sum())(X)[0] + tapes.rng().random(), rng=fresh_rng
    )
    assert nested.value == pytest.approx(plain.value, rel=1e-5)
    np.testing.assert_equal(nested.statistics, plain.statistics)
    assert model[0].num_batches_tracked == 0


def test_a_loss_with_an_inner_gradient_has_the_same_value_in_evaluation():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss():
        return grad(lambda x: model(x).sum())(X).permute(1, 0).sum(0, 1)

    trained = differentiate(loss, rng=fresh_rng).value
    assert evaluate(loss, rng=fresh_rng) == pytest.approx(trained, rel=1e-5)
