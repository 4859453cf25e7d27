import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.compiler.fusion import fuse
from tapes.compiler.replay import ReplayFunction
from tapes.compiler.tracer import Tracer
from tests.tapes.compiler.comparing import compare


class Net(nn.Module):
    def __init__(self, pool):
        self.conv, self.pool, self.out = nn.Conv2d(2, 16, 3, padding=1), pool, nn.Linear(16, 16)

    def forward(self, x, reuses=""):
        maps = nn.relu(self.conv(x))
        features = self.out(self.pool(maps).mean(axis=(2, 3)))
        extra = {"": 0, "maps": maps, "features": features}[reuses]
        return np.square(nn.relu(features)).sum() + np.sum(extra)


def images(seed):
    return np.random.default_rng(seed).standard_normal((4, 2, 16, 16), np.float32)


def traced(function, *inputs):
    trace = Tracer().run(function, inputs, [])[1]
    fuse(trace)
    return trace


def forward_names(trace):
    steps = [step for step in trace.steps if step.primitive]
    return [step.primitive.name for step in steps if step.function is step.primitive.forward]


@pytest.mark.parametrize("has_gradient", [False, True])
@pytest.mark.parametrize("reuses", ["", "maps", "features"])
@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1)], ids=["apart", "overlap"])
def test_ops_are_fused_unless_the_value_between_them_is_used(pool, reuses, has_gradient):
    def loss(model, x):
        return model(x, reuses)

    function, model = tapes.value_and_grad(loss, (0, 1)) if has_gradient else loss, Net(pool)
    assert compare(lambda: function, model, list(map(images, range(4)))) == (2, [])
    names = forward_names(traced(lambda x: function(model, x), images(0)))
    assert (names.index("max_pool") < names.index("relu")) == (reuses != "maps")
    assert names.count("relu") == 1 + (reuses == "features")


def test_an_elementwise_step_overwrites_an_operand_that_nothing_else_can_reach():
    addresses = []

    @tapes.primitive
    def spy(x):
        addresses.append(x.ctypes.data)
        return x

    spy.backward(lambda delta: delta)
    x = np.ones(1 << 14)
    (result, _) = ReplayFunction(traced(lambda x: spy(np.exp(spy(x * 2)) + 1), x))([x])
    assert addresses[-1] == addresses[-2] != x.ctypes.data
    assert (result == np.exp(2) + 1).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.reshape(-1) + 1,
        lambda x: ((h := x * 2).reshape(-1), h + 1),
        lambda x: (h := x * 2, h.reshape(-1) + 1),
        lambda x: np.broadcast_to(x * 2, x.shape) + 1,
        tapes.grad(lambda x: (np.exp(x * 2) + x).sum()),
    ],
)
def test_but_never_an_argument_nor_what_a_view_or_a_rule_still_needs(function):
    x, compiled = np.ones(1 << 14), tapes.compile(function)
    for _ in range(3):
        np.testing.assert_equal(compiled(x), function(x))
    assert (x == 1).all()
