"""Idioms of PyTorch code, and the mistakes of someone who ports it."""

from pathlib import Path

import numpy as np
import pytest

import tapes
from tapes import nn

X = np.linspace(-1, 1, 24, dtype=np.float32).reshape(2, 3, 4)

TAKE_REALS = {
    "Linear": nn.Linear(4, 2),
    "LayerNorm": nn.LayerNorm(4),
    "RMSNorm": nn.RMSNorm(4),
    "BatchNorm1d": nn.BatchNorm1d(3),
    "GroupNorm": nn.GroupNorm(1, 3),
    "InstanceNorm1d": nn.InstanceNorm1d(3),
    "PReLU": nn.PReLU(),
    "relu": nn.relu,
    "relu6": nn.relu6,
    "gelu": nn.gelu,
    "mish": nn.mish,
    "softmax": nn.softmax,
    "normalize": nn.normalize,
    "logsumexp": lambda x: nn.logsumexp(x, 1),
    "cosine_similarity": lambda x: nn.cosine_similarity(X, x),
    "attention": lambda x: nn.scaled_dot_product_attention(X, X, x),
    "interpolate": lambda x: nn.interpolate(x, 5, mode="linear"),
}


@pytest.mark.parametrize("name", TAKE_REALS)
def test_a_complex_input_is_refused(name):
    with pytest.raises(TypeError, match="real numbers, not complex"):
        TAKE_REALS[name](X * 1j)


def test_requires_grad_freezes_a_weight():
    layer = nn.Linear(4, 2)
    layer.weight.requires_grad = False
    assert list(tapes.grad(lambda layer: layer(X).sum())(layer)) == ["bias"]
    assert layer.bias.requires_grad
    assert not layer.weight.requires_grad


class Teacher(nn.Module):
    def __init__(self):
        self.dropout = nn.Dropout()

    def train(self, mode=True):
        return super().train(False)


def test_a_module_inside_may_override_train():
    model = nn.Module()
    model.parts = [nn.Sequential(Teacher()), {"student": nn.Dropout()}]
    model.eval().train()
    training = [name for name, module in model.named_modules().items() if module.training]
    assert training == ["", "parts.0", "parts.1.student"]


def test_train_ends_when_a_module_holds_its_owner():
    model = nn.Sequential(Teacher(), nn.Dropout())
    model[1].owner = model
    assert not any(module.training for module in model.eval().named_modules().values())


def test_children_are_the_modules_directly_inside():
    model, inner, last = nn.Module(), nn.Sequential(nn.ReLU()), nn.Linear(4, 2)
    model.add_module("inner", inner)
    model.more = [last, inner, model, last.weight]
    assert list(model.children()) == [inner, last]


def test_add_module_adds_a_step_and_an_attribute_warns_that_it_does_not():
    model = nn.Sequential()
    model.add_module("head", nn.Linear(4, 5))
    model.head = nn.Linear(4, 2)
    with pytest.warns(UserWarning, match="will not run 'tail'.*add_module"):
        model.tail = nn.Linear(2, 1)
    assert model(X).shape == (2, 3, 2)


@pytest.mark.filterwarnings("error")
def test_a_sequential_with_its_own_forward_may_have_attributes():
    class Residual(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + self.shortcut(x)

    model = Residual(nn.Identity())
    model.shortcut = nn.Identity()
    np.testing.assert_array_equal(model(X), 2 * X)


def test_containers_take_none():
    assert len(nn.ModuleList(None)) == len(nn.ModuleDict(None)) == 0


MISTAKES = [
    (lambda m: m.apply(lambda m: m.weight.data.normal_()), AttributeError, r"nn\.init"),
    (lambda m: m.to("cuda"), AttributeError, "device="),
    (lambda m: m.load_state_dict("w.pt", strict=False), TypeError, "not the path 'w.pt'"),
    (lambda m: m.load_state_dict(Path("w.pt")), TypeError, "not the path 'w.pt'"),
    (lambda m: m.load_state_dict({"bias": np.ones(2, "F")}, False), TypeError, "'bias'.*complex"),
    (lambda m: nn.TransformerEncoderLayer(4, 2, activation=nn.GELU), ValueError, "not <class"),
    (lambda m: nn.pad(X, ((1, 1), (1, 1))), TypeError, "np.pad takes pairs"),
]


@pytest.mark.parametrize(("mistake", "kind", "words"), MISTAKES)
def test_a_mistake_is_named(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake(nn.Linear(4, 2))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(2, 2, 1),
        nn.ConvTranspose1d(2, 2, 1),
        nn.AvgPool1d(2),
        nn.GRU(4, 2),
        lambda x: nn.mse_loss(x.real, x),
    ],
)
def test_maps_sequences_and_targets_may_not_be_complex(layer):
    with pytest.raises(TypeError, match="complex"):
        layer(np.full((1, 2, 4), 1j))
