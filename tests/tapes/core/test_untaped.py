"""What works on a tape works without gradients too, and so does what works on an array."""

import copy
import json
import pickle

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.autodiff.passes import differentiate, evaluate
from tapes.core.methods import ArrayMethods
from tests.tapes.checking import is_float, joined
from tests.tapes.ops.op_table import CASES

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)


def residual(h):
    h = h * 2
    h += 1
    h /= np.sqrt(2)
    h @= X[:3]
    h @= X.T
    return h


def widened(h):
    row = h[0]
    row *= np.ones((2, 1), np.float32)
    return row


def duplicated(h):
    with h.duplicate() as twin:
        return twin * h.value


USES = {
    "permute": lambda h: h.permute(1, 0),
    "axes": lambda h: h.sum(0, 1) + h.mean([0, 1]) + h.max(1, 0) + h.min(0, 1) + h.prod(0, 1),
    "max_pool": lambda h: h.max_pool(1),
    "im2col": lambda h: h.reshape(1, 1, 4, 3).im2col(2).permute(),
    "convn": lambda h: h[None, None].convn(X[None, None, :2, :2]).permute(),
    "to_seq": lambda h: h.to_seq()[1][2],
    "functions": lambda h: np.concatenate([np.where(h > 0, np.tanh(h), 0), X @ h.T @ X]).permute(),
    "splits": lambda h: np.split(nn.softmax(h), 2)[1].astype(np.float32).permute(),
    "scalars": lambda h: (np.log(1 + nn.mse_loss(h, X)) / 2 - h.std()).value,
    "residual": residual,
    "widened": widened,
    "duplicated": duplicated,
}


class Model(nn.Module):
    def __init__(self, use):
        self.layer, self.use = nn.Linear(3, 3), use

    def forward(self, x):
        return self.use(self.layer(x))


def in_training(function):
    results = []

    def loss():
        results.append(tapes.stop_gradient(function()))
        return 0.0

    differentiate(loss, rng=None)
    return results[0]


@pytest.mark.parametrize("use", USES)
def test_what_works_on_a_tape_works_without_one(use):
    model = Model(USES[use])
    expected = in_training(lambda: model(X))
    found = [model(X), evaluate(lambda: model(X), rng=None)]
    found.append(in_training(tapes.no_grad()(lambda: model(X))))
    found.append(in_training(lambda: model.freeze()(X)))
    found.append(evaluate(lambda: model.use(model.layer(X)), rng=None))
    for result in found:
        assert type(result) is type(expected)
        np.testing.assert_allclose(result, expected, 1e-6, strict=True)


def written_through_views(h):
    for row in h:
        row -= row.max()
    left = h[:, :2]
    left *= 0
    h += np.ones(3)
    return h


def test_in_place_operators_write_as_on_an_array():
    model = Model(written_through_views).freeze()
    expected = written_through_views(model.layer(X))
    for found in model(X), evaluate(lambda: model(X), rng=None), in_training(lambda: model(X)):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_a_tape_added_to_a_frozen_layers_result_keeps_its_gradient():
    frozen, weight = nn.Linear(3, 3).freeze(), tapes.Weight(np.zeros(3, np.float32))

    def loss(weight):
        h = frozen(X)
        h += weight
        return h.sum()

    assert tapes.grad(loss)(weight).tolist() == [4, 4, 4]


def test_no_member_of_a_tape_is_missing():
    members = {name for kind in (ArrayMethods, tapes.Tape) for name in dir(kind) if name[0] != "_"}
    present = evaluate(lambda: dir(nn.Linear(3, 3)(X)), rng=None)
    assert members - set(present) == {"force_backward"}  # a hook


def test_every_op_gives_a_tapes_methods_and_its_value():
    for case in CASES:
        weights = [tapes.Weight(x) if is_float(x) else x for x in case.arrays(np.float64)]

        def run(case=case, weights=weights):
            inputs = (x.reshape(x.shape) if isinstance(x, tapes.Weight) else x for x in weights)
            return joined(case.function(*inputs))

        found = evaluate(lambda run=run: getattr(result := run(), "value", [result]), rng=None)
        np.testing.assert_allclose(found, in_training(run), 1e-9, err_msg=case.name)


def test_metrics_still_get_arrays_and_numbers():
    def metrics():
        scores = nn.Linear(3, 3, dtype=np.float64)(X)
        assert isinstance(scores, np.ndarray) and repr(scores).startswith("array(")
        assert type(pickle.loads(pickle.dumps(scores))) is np.ndarray
        for result in scores > 0, scores.argmax(1), np.zeros_like(scores), np.nanmedian(scores, 0):
            assert type(result) is np.ndarray
        for row in scores:
            row -= row.max()
        assert np.exp(scores, out=scores) is scores
        np.copyto(scores, tapes.Weight(scores), where=True)
        tapes.stop_gradient(scores)[0] = 1
        return json.dumps([copy.copy(scores.max(1, None).min()), round(scores[0].sum(), 1)])

    assert evaluate(metrics, rng=None) == "[1.0, 3.0]"


@pytest.mark.parametrize(
    "multiply",
    [
        np.matmul,
        np.dot,
        lambda a, b: a.dot(b),
        lambda a, b: np.einsum("ij,jk->ik", a, b, optimize=True),
        lambda a, b: np.tensordot(a, b, 1),
    ],
)
def test_a_product_has_the_same_bits_with_and_without_a_gradient(multiply):
    rng = np.random.default_rng(0)
    weight, x = tapes.Weight(rng.random((40, 700), np.float32)), rng.random((700, 30), np.float32)

    def product():
        return multiply(weight * 2, x)

    trained = tapes.train_step(product)
    assert evaluate(product, rng=np.random.default_rng).tobytes() == trained.tobytes()
