"""Scopes, and the functions that take gradients in them."""

import collections
import concurrent.futures
import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapes
from tapes import Mean, Weight, grad, value_and_grad
from tapes.autodiff.passes import differentiate, evaluate
from tapes.core.nodes import Node
from tapes.core.scope import emit_statistics


def fresh_rng():
    return np.random.default_rng(5)


def live_nodes():
    return sum(issubclass(type(thing), Node) for thing in gc.get_objects())


@pytest.fixture
def no_collector():
    """What is freed is then freed by reference counts alone."""
    gc.disable()
    yield
    gc.enable()


def test_gradients_take_the_structure_of_the_arguments():
    Pair = collections.namedtuple("Pair", "left right")

    def function(tree, scale, *, power):
        return scale * (tree["pair"].left * tree["pair"].right[0]) ** power

    tree = {"pair": Pair(2.0, [3.0]), "unused": np.ones(2, np.float32)}
    value, (gradient, by_scale) = value_and_grad(function, (0, -1))(tree, 1.0, power=2)
    assert (value, by_scale, gradient["pair"]) == (36, 36, Pair(36, [24]))
    assert gradient["unused"].tolist() == [0, 0] and gradient["unused"].dtype == np.float32


def test_a_modules_gradient_comes_by_weight_name():
    class Model:
        def named_weights(self):
            return weights

    weights = {name: Weight([2.0]) for name in ("used", "unused", "frozen")}
    weights["frozen"].is_trainable = False
    gradient = grad(lambda _: (weights["used"] * weights["frozen"]).sum())(Model())
    assert gradient == {"used": 2, "unused": 0}


def test_auxiliary_results_come_back_plain():
    gradient, extra = grad(lambda x: (x * x, {"twice": 2 * x}), has_aux=True)(3.0)
    assert (gradient, extra) == (6, {"twice": 6})
    assert not isinstance(extra["twice"], tapes.Tape)


def test_gradients_share_no_memory():
    left, right = grad(lambda a, b: (a + b).sum(), (0, 1))(np.ones(2), np.ones(2))
    left += 1
    assert right.tolist() == [1, 1]


def test_control_flow_follows_the_values():
    def function(x):
        while x < 10:
            x *= x
        return x if x else -x

    assert value_and_grad(function)(2.0) == (16, 32)


def test_a_mean_is_divided_locally_but_not_in_a_slot():
    weight = Weight([1.0, 2.0])
    value, gradient = value_and_grad(lambda w: Mean(w.sum(), 4) + w[0])(weight)
    assert (value, gradient.tolist()) == (1.75, [1.25, 0.25])
    done = differentiate(lambda: weight[0] + Mean(weight.sum(), 4), rng=fresh_rng)
    assert (done.value.total, done.value.count, done.deltas[weight].tolist()) == (7, 4, [5, 1])
    assert grad(lambda w: Mean((w * 0).sum(), 0))(weight).tolist() == [0, 0]


def test_no_grad_holds_a_value_constant():
    def function(x):
        with tapes.no_grad():
            constant, slope = x * x, grad(np.sin)(0.0)
        return x * constant * slope

    assert grad(function)(3.0) == 9


@pytest.mark.parametrize("scale", [np.sqrt(2), np.int64(3), np.array([2, 3]), np.array(True)])
def test_float32_stays_float32(scale):
    value, gradient = value_and_grad(lambda x: (x / scale).sum())(np.ones(2, np.float32))
    assert value.dtype == gradient.dtype == np.float32


def test_a_delta_has_its_weights_dtype():
    value, gradient = value_and_grad(lambda x: (x * np.ones(2)).sum())(np.ones(2, np.float32))
    assert (value.dtype, gradient.dtype) == (np.float64, np.float32)


def test_deltas_go_straight_into_the_offered_buffers():
    x, weights = np.ones((3, 2)), [Weight(np.eye(2)) for _ in range(3)]
    left, right, unused = weights
    into = {weight: np.full((2, 2), np.nan) for weight in weights}
    done = differentiate(lambda: (left @ (x @ right @ right).T).sum(), rng=fresh_rng, into=into)
    assert done.deltas[left] is into[left] and done.deltas[right] is into[right]
    assert unused not in done.deltas
    assert (into[left] == 3).all() and (into[right] == 6).all()


def test_a_pass_reports_whether_it_could_train():
    weight = Weight(1.0)
    dry = differentiate(lambda: weight * 2, rng=fresh_rng, backward=False)
    assert (dry.value, dry.is_trainable, dry.deltas) == (2, True, {})
    assert not differentiate(lambda: 2.0, rng=fresh_rng).is_trainable


def test_the_random_stream_is_made_once_and_on_demand():
    def draw():
        return tapes.rng().random() + tapes.rng().random()

    expected = fresh_rng().random(2).sum()
    assert evaluate(draw, rng=fresh_rng) == differentiate(draw, rng=fresh_rng).value == expected
    assert evaluate(lambda: 1, rng=None) == 1


def test_statistics_are_summed_in_a_slot_and_absorbed_locally():
    class Layer(list):
        __hash__ = object.__hash__
        absorb_statistics, module = list.append, None

    def forward(x=1.0):
        emit_statistics(layer, 2)
        emit_statistics(layer, 3)
        return x

    layer = Layer()
    assert differentiate(forward, rng=fresh_rng).statistics[layer] == 5 and not layer
    grad(forward)(1.0)
    assert layer == [5]


def test_scopes_are_per_thread():
    weight = Weight(2.0)

    def forward():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return weight * pool.submit(grad(lambda w: w * w), weight).result()

    assert differentiate(forward, rng=fresh_rng).deltas[weight] == 4


def test_a_chain_of_100000_ops_differentiates_and_is_freed(no_collector):
    def chain(x):
        for _ in range(50_000):
            x = x * 1.00001 + 1.0
        return x

    before = live_nodes()
    assert grad(chain)(1.0) == pytest.approx(1.00001**50_000)
    assert live_nodes() == before


def test_an_activation_lives_only_while_a_rule_needs_it(no_collector):
    seen = {}

    def function(x):
        shifted = x + 1
        grown = np.exp(shifted)
        seen.update(shifted=weakref.ref(shifted.value), grown=weakref.ref(grown.value))
        total = (grown * 2).sum()
        del shifted, grown
        assert seen["shifted"]() is None and seen["grown"]() is not None
        return total

    grad(function)(np.ones(3))
    assert seen["grown"]() is None


def test_a_failing_rule_updates_nothing_and_frees_everything(no_collector):
    weight, before = Weight(1.0), live_nodes()

    def forward():
        return weight * 2 + tapes.UnaryTape(1.0, weight * 3, lambda delta: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        tapes.train_step(forward)
    assert weight.delta is None
    gc.collect()
    assert live_nodes() <= before


def test_the_rule_of_a_constant_never_runs():
    def function(x):
        return tapes.BinaryTape(x.value, x, np.ones(()), lambda delta: delta, lambda delta: 1 / 0)

    assert grad(function)(1.0) == 1


def test_gradcheck_names_a_wrong_rule():
    def wrong(scale, x):
        return tapes.UnaryTape(x.value**2, x, lambda delta: delta * x.value)

    with pytest.raises(AssertionError, match=r"argument 1 at \(1,\)"):
        tapes.gradcheck(wrong, 3, np.array([0.0, 1.0], np.float32))


def test_gradcheck_repeats_random_draws_and_leaves_its_arguments():
    weight = Weight(np.ones(3, np.float32))
    assert tapes.gradcheck(lambda w: w * w * tapes.rng().random(3), weight)
    assert weight.dtype == np.float32


STEPS = [
    lambda a, b: a + b,
    lambda a, b: np.tanh(a * b),
    lambda a, b: a - b[0],
    lambda a, b: np.sin(a @ b),
    lambda a, b: a.T + b.mean(),
    lambda a, b: np.stack([a[1], b[[0, 0], 1]]),
]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(), st.integers()), max_size=8))
def test_any_graph_with_shared_and_dead_nodes_matches_finite_differences(program):
    def function(*inputs):
        results = list(inputs)
        for step, i, j in program:
            results.append(step(results[i % len(results)], results[j % len(results)]))
        return results[-1] + results[len(results) // 2]

    assert tapes.gradcheck(function, *fresh_rng().standard_normal((2, 2, 2)))
