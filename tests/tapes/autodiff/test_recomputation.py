"""`checkpoint`: less memory, and nothing else changes. The checker covers each op and layer."""

import copy
import tracemalloc

import numpy as np
import pytest

import tapes
from tapes import checkpoint, grad, nn
from tapes.autodiff.passes import differentiate

X = np.random.default_rng(0).standard_normal((8, 4), np.float32)


def in_a_slot(loss):
    done = differentiate(loss, rng=lambda: np.random.default_rng(1))
    return done.value, list(done.deltas.values()), list(done.statistics.values())


def test_draws_statistics_and_closures_give_the_same_bits():
    block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.GELU())
    first, calls = nn.Linear(4, 4), []

    def loss(wrap):
        captured = first(X)

        def noisy(x, *, scale):
            calls.append(x)
            hidden = block(x) * tapes.rng().random(4, np.float32)
            return {"sum": hidden * captured * scale, "rest": wrap(block)(hidden)}

        parts = wrap(noisy)(np.tanh(captured), scale=2)
        return nn.dropout(parts["sum"] * parts["rest"]).sum()

    np.testing.assert_equal(
        in_a_slot(lambda: loss(checkpoint)), in_a_slot(lambda: loss(lambda f: f))
    )
    assert len(calls) == 2


def test_activations_are_not_kept():
    x = np.ones(1 << 17)

    def block(x):
        for _ in range(8):
            x = nn.dropout(np.sin(x) * x, 0.1)
        return x

    def peak(block):
        def loss(x):
            for _ in range(8):
                x = block(x)
            return x.sum()

        tracemalloc.start()
        try:
            grad(loss)(x)
            return tracemalloc.get_traced_memory()[1] / x.nbytes
        finally:
            tracemalloc.stop()

    assert peak(block) > 128
    assert peak(checkpoint(block)) < 32


def test_gradients_inside_and_around_a_checkpoint():
    def function(x):
        return np.sin(x) * x

    expected = grad(grad(grad(function)))(0.7)
    assert grad(checkpoint(grad(grad(function))))(0.7) == expected
    assert grad(grad(checkpoint(grad(checkpoint(function)))))(0.7) == expected


def test_an_opaque_op_inside_is_not_run_again():
    def function(x):
        grown = np.exp(x)
        return np.sin(tapes.UnaryTape.of(2 * grown.value, grown, lambda delta: 2 * delta))

    assert grad(checkpoint(function))(0.3) == grad(function)(0.3)


def test_a_model_finds_and_copies_a_checkpointed_module():
    class Model(nn.Module):
        def __init__(self):
            self.block = checkpoint(nn.Linear(4, 2))

        @checkpoint
        def forward(self, x):
            return self.block(x)

    gradient = grad(lambda model: model(X).sum())(copy.deepcopy(Model()))
    assert gradient["block.bias"].tolist() == [8, 8]


def test_an_overwritten_constant_is_refused():
    def function(x):
        shift = np.zeros(2)
        x, shift[0] = np.tanh(x + shift), 1
        return x.sum()

    with pytest.raises(RuntimeError, match="went into add inside a checkpoint was overwritten"):
        grad(checkpoint(function))(np.ones(2))


def test_without_a_gradient_it_is_the_function():
    layer = nn.Linear(4, 2)
    np.testing.assert_array_equal(checkpoint(layer)(X), layer(X))


def test_an_error_ends_the_checkpoint():
    def loss(x):
        with pytest.raises(KeyError):
            checkpoint(lambda: {}[np.exp(x).item()])()
        return x * x

    assert grad(loss)(3.0) == 6
