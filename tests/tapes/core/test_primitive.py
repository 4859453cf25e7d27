"""Primitives that users write, and the checker's reach over the built-in ones."""

import functools
import gc
import weakref

import cloudpickle
import numpy as np
import pytest

import tapes
from tapes import grad
from tapes.core.primitive import Application, Primitive
from tests.tapes.checking import run, second_derivative
from tests.tapes.nn import layer_table
from tests.tapes.ops import op_table

X = np.array([0.5, -1.0, 2.0])


@tapes.primitive
def scaled_exp(x, scale, *, rate=1.0):
    return scale * np.exp(rate * x)


scaled_exp.backward(
    lambda delta, rate, result: delta * rate * result,
    lambda delta, x, rate: delta * scaled_exp(x, 1.0, rate=rate),
)


def test_a_users_primitive_has_derivatives_of_any_order():
    def total(x, scale):
        return scaled_exp(x, scale, rate=0.5).sum()

    assert tapes.gradcheck(total, X, 3.0)
    assert tapes.gradcheck(grad(total, (0, 1)), X, 3.0)
    assert grad(grad(grad(scaled_exp)))(0.0, 2.0) == 2
    assert scaled_exp(X.astype(np.float32), 2.0).dtype == np.float32
    assert type(scaled_exp(X, tapes.Weight(2.0))) is np.ndarray


def test_primitives_and_transformed_functions_survive_pickling():
    function = grad(tapes.jacobian(tapes.checkpoint(scaled_exp)))
    assert cloudpickle.loads(cloudpickle.dumps(function))(0.0, 2.0, rate=3.0) == 18


def test_a_node_records_what_ran():
    def function(x):
        node = scaled_exp(x, 2.0, rate=3.0)._node
        assert (node.primitive, node.parameters) == (scaled_exp, {"rate": 3.0})
        assert node.inputs == [x._node, None]
        return x

    grad(function)(1.0)


def test_only_what_a_running_rule_names_is_kept():
    def function(x):
        shifted = x + 1
        alive, total = weakref.ref(shifted.value), scaled_exp(shifted, 2.0).sum()
        del shifted
        assert alive() is None
        return total

    grad(function)(X)


def test_a_joint_rule_serves_any_number_of_inputs():
    total = tapes.primitive(lambda *terms: sum(terms))
    seen = []

    @total.joint_backward
    def _(delta, terms_shape, wanted):
        seen.append((terms_shape, wanted))
        return [delta, lambda: 1 / 0, lambda: delta]

    assert grad(lambda x: total(x, 1.0, x[0]).sum())(X).tolist() == [4, 1, 1]
    assert seen == [([(3,), (), ()], [True, False, True])]


def test_an_input_without_a_rule_is_a_constant():
    product = tapes.primitive(lambda a, b: a * b)
    product.backward(lambda delta, b: delta * b, None)
    assert grad(lambda x: product(x, x))(3.0) == 3


def with_rule(forward, rule=lambda delta: delta):
    made = tapes.primitive(forward)
    made.backward(rule)
    return made


WEIGHT = tapes.Weight(1.0)
MISTAKES = [
    (lambda x: tapes.primitive(np.cos)(x), "cos has no gradient rule"),
    (lambda x: tapes.primitive(lambda x, rate=1: x), r"cannot take rate=1.*after a star"),
    (lambda x: tapes.primitive(lambda result: result), "must rename result"),
    (lambda x: with_rule(lambda a, b: a), "takes a, b, but was given 1 rule"),
    (lambda x: with_rule(lambda x: x, lambda delta, y: y), r"any of x, result.*\(delta, y\)"),
    (lambda x: scaled_exp(1.0, 1.0, rate=x), "would give rate= no gradient"),
    (lambda x: scaled_exp(x, scale=1.0), "inputs by position"),
    (lambda x: with_rule(lambda x: x * WEIGHT)(x), "every tape and weight"),
    (lambda x: with_rule(lambda x: x, lambda delta: None)(x), "its input's delta, not None"),
    (lambda x: with_rule(lambda x: (x, x))(x), "one plain array, not tuple"),
    (lambda x: with_rule(lambda x: x * tapes.rng().random())(x), "draws random numbers"),
    (lambda x: with_rule(lambda x: x, lambda delta: X)(X[:2] * x).sum(), "does not fit"),
]


@pytest.mark.parametrize(("function", "message"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_mistake(function, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        grad(function)(1.0)


def test_a_rule_that_tapes_cannot_run_is_named_under_a_second_derivative():
    @tapes.primitive
    def wave(x):
        return np.sin(x)

    wave.backward(lambda delta, x: delta * np.cos(np.asarray(x)))
    assert grad(wave)(0.0) == 1
    with pytest.raises(TypeError, match="drop its gradient") as raised:
        grad(grad(wave))(0.0)
    assert "backward rule of wave" in raised.value.__notes__[0]


def test_the_checkers_cases_differentiate_every_built_in_primitive_twice(monkeypatch):
    """Twice means by its rule on a nested level, by its decomposition, or as part of a rule."""
    built_in = {
        each
        for each in gc.get_objects()
        if type(each) is Primitive and not isinstance(each.forward, functools.partial)
    }
    once, twice = set(), set()
    backward, decomposes = Application.raw_backward, Primitive._must_decompose

    def watched_backward(node, delta):
        (twice if is_second else once).add(node.primitive)
        backward(node, delta)

    def watched_choice(primitive, *arguments):
        if answer := decomposes(primitive, *arguments):
            twice.add(primitive)
        return answer

    monkeypatch.setattr(Application, "raw_backward", watched_backward)
    monkeypatch.setattr(Primitive, "_must_decompose", watched_choice)
    for case in (each for each in op_table.CASES + layer_table.CASES if each.smooth):
        is_second = False
        run(case, case.arrays(np.float64))
        is_second = True
        second_derivative(case, case.arrays(np.float64))
    # Cases are float64 and have no tables. Tests of fused layers, nesting and tables have these.
    elsewhere = {"attention", "cell", "look_up", "look_up_bags", "maxima", "scan", "table_rows"}
    elsewhere |= {"limit_norms", "share_by_count"}  # as in PyTorch, their deltas are no slopes
    differentiable = {each for each in built_in if each.rules and each.name not in elsewhere}
    assert [each.name for each in differentiable - twice] == []
    assert not [each for each in differentiable - once if each.decomposition]


def test_a_rule_cannot_write_to_a_delta_that_other_nodes_share():
    doubled = tapes.primitive(lambda x: 2 * x)
    doubled.backward(lambda delta: np.multiply(delta, 2, out=delta))
    with pytest.raises(ValueError, match="read-only"):
        tapes.grad(lambda t: ((doubled(t) + t) * np.ones(3)).sum())(np.ones(3))


def test_a_rule_that_leaves_out_the_delta_is_refused():
    with pytest.raises(TypeError, match="takes the delta and then"):
        tapes.primitive(lambda x: x**3).backward(lambda x: 3 * x * x)


@pytest.mark.parametrize("transform", [tapes.grad, tapes.jacobian])
def test_pytorchs_way_of_calling_is_explained(transform):
    with pytest.raises(TypeError, match=r"\(f\)\(x\)"):
        transform(np.sin, np.ones(2))


def test_a_checkpointed_module_is_a_layer_like_any_other():
    model = tapes.nn.Sequential(tapes.checkpoint(tapes.nn.Linear(2, 1)))
    assert model[0].weight is model.named_weights()["0.weight"]
    assert tapes.grad(lambda m: m(np.ones(2)).sum())(model)["0.bias"] == 1
