"""`current_step` in eager and in compiled code, and holding modules still."""

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.core.steps import at_step

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("function", "traces"),
    [
        (lambda y, step: y * (step / 7) + step, 1),
        (lambda y, step: 0.9**step * y - X * abs(3 - step), 1),
        (lambda y, step: y * np.cos(step / 5).astype(np.float32), 1),
        (lambda y, step: y * min(1.0, step / 10), 2),
        (lambda y, step: y * step if step % 2 else -y, 2),
        (lambda y, step: np.where(step // 4 % 3 == 1, y, y * y), 2),
    ],
)
def test_the_step_is_an_input_of_a_trace_and_each_branch_is_traced_once(function, traces):
    model, calls = nn.Linear(3, 3), []

    def loss(model):
        calls.append(None)
        return function(model(X), tapes.current_step()).sum()

    compiled = tapes.compile(tapes.value_and_grad(loss))
    for step in range(24):
        expected = tapes.value_and_grad(lambda m, n=step: function(m(X), n).sum())(model)
        with at_step(step):
            found = compiled(model)
        np.testing.assert_equal(found, expected)
        assert found[0].dtype == np.float32
    assert len(calls) == 2 * traces


def test_a_step_used_as_an_index_runs_eagerly():
    compiled = tapes.compile(lambda x: x * [2, 3][tapes.current_step() % 2])
    with pytest.warns(UserWarning, match="runs eagerly"):
        for step in range(4):
            with at_step(step):
                np.testing.assert_equal(compiled(X), X * (2 + step % 2))


def test_outside_a_run_the_step_is_zero():
    assert tapes.current_step() == 0


def test_gradients_pass_through_a_held_module_and_leave_it_out():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))

    def loss(model, held):
        with tapes.no_grad(*held):
            inside = model(X).sum()
        return inside + model[1].bias.sum()

    whole, part = tapes.grad(lambda m: model(X).sum())(model), tapes.grad(loss)(model, [model[1]])
    np.testing.assert_equal(part["0.weight"], whole["0.weight"])
    assert not part["1.weight"].any() and part["1.bias"] == 1


def test_a_module_held_in_an_inner_gradient_is_held_in_the_outer():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))

    def penalty(model):
        def score(x):
            with tapes.no_grad(model[2]):
                return model(x).sum()

        return np.square(tapes.grad(score)(X / 9)).sum()

    deltas = tapes.grad(penalty)(model)
    assert deltas["0.weight"].any() and not deltas["2.weight"].any()


def test_only_modules_can_be_held():
    with pytest.raises(TypeError, match="takes modules, not a ndarray"), tapes.no_grad(X):
        pass
