"""Layers that run on fused kernels, against their plain forms."""

import math

import numpy as np
import pytest

from tapes import grad, nn


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("Conv1d", (24, 40, 5, 2, 1), (4, 24, 200)),
        ("Conv1d", (24, 24, 5, 1, "same", 2, 24), (4, 24, 200)),
        ("Conv2d", (16, 32, 3, 1, 1), (5, 16, 15, 16)),
        ("BatchNorm1d", (37,), (900, 37)),
        ("BatchNorm2d", (20,), (9, 20, 21, 22)),
    ],
)
def test_a_layer_on_maps_matches_float64(name, settings, shape, is_channels_last):
    x = normal(*shape) + 3
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if is_channels_last else x
    state = {
        key: normal(*array.shape) if key in ("weight", "bias") else array
        for key, array in getattr(nn, name)(*settings).state_dict().items()
    }

    def results(dtype):
        layer = getattr(nn, name)(*settings, dtype=dtype)
        layer.load_state_dict(state)
        out = layer(x.astype(dtype))
        pull = normal(1, *out.shape)[0]
        deltas, x_delta = grad(lambda f, x: (f(x) * pull).sum(), (0, 1))(layer, x.astype(dtype))
        return out, x_delta, *deltas.values(), *layer.state_dict().values()

    for got, want in zip(results(np.float32), results(np.float64), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * abs(want).max())


@pytest.mark.parametrize("rows", [4, 200])
def test_a_linear_layer_fused_with_its_relu_is_the_two_apart(rows):
    model, x = nn.Sequential(nn.Linear(90, 100), nn.ReLU(), nn.Linear(100, 3)), normal(rows, 90)
    fused = grad(lambda model: np.square(model(x)).sum())(model)
    apart = grad(lambda model: np.square(model[2](model[1](model[0](x)))).sum())(model)
    assert fused.keys() == apart.keys()
    for name, delta in fused.items():
        np.testing.assert_array_equal(delta, apart[name])


def test_a_replaced_forward_is_not_fused_away():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    model[0].forward = lambda x: x * 0 + 7
    np.testing.assert_array_equal(model(normal(1, 2)), [[7, 7]])


def test_a_mean_of_many_float16_losses_does_not_overflow():
    loss = nn.cross_entropy(np.zeros((70_000, 3), np.float16), np.zeros(70_000, int))
    assert float(loss) == pytest.approx(math.log(3), abs=2e-3)


def test_labels_that_change_after_the_loss_do_not_reach_its_kernel():
    labels = np.zeros(400, np.int64)

    def loss(logits):
        value = nn.cross_entropy(logits, labels)
        labels[0] = 5
        return value

    expected = np.tile([-0.75, 0.25, 0.25, 0.25], (400, 1)) / 400
    np.testing.assert_allclose(grad(loss)(np.zeros((400, 4), np.float32)), expected, rtol=1e-6)
