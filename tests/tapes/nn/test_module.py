"""Names, initial values, tying, freezing and state."""

import copy
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

import tapes
from tapes import nn

X = np.random.default_rng(0).standard_normal((5, 2), np.float32)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.plain = []
        self.plain.append(nn.Linear(2, 2, bias=False))
        self.heads = nn.ModuleDict({"train": nn.BatchNorm1d(2, affine=False)})
        self.last = nn.Linear(2, 2, bias=False)
        self.last.weight = self.first.weight
        self.register_buffer("mask", np.ones(2, np.float32), persistent=False)

    def forward(self, x):
        return self.last(self.heads["train"](self.plain[0](self.first(x)))) * self.mask


def assert_same_state(left, right):
    np.testing.assert_equal(left.state_dict(), right.state_dict())


def test_names():
    model = Nested()
    model.first.parent = model
    assert list(model.named_weights()) == ["first.weight", "first.bias", "plain.0.weight"]
    assert model.weight_aliases() == {"last.weight": "first.weight"}
    assert "mask" in model.named_buffers()
    assert {"last.weight", "heads.train.running_var", "mask"} - set(model.state_dict()) == {"mask"}
    assert not model.eval().heads["train"].training


def test_sequential_acts_as_a_list():
    model = nn.Sequential({"body": nn.Linear(2, 3), "bend": nn.ReLU()}).append(nn.Linear(3, 1))
    np.testing.assert_array_equal(model[2:](model[:2](X)), model(X))
    model[-1] = nn.Identity()
    model.body = nn.Linear(2, 4)
    assert (len(model), model(X).shape) == (3, (5, 4))
    assert list(model.named_weights()) == ["body.weight", "body.bias"]


@pytest.mark.parametrize("first_use", [lambda m: m(X), lambda m: m.first.state_dict(), repr])
def test_values_outside_a_run_are_those_of_seed_0_however_they_are_reached(first_use):
    model = Nested()
    first_use(model)
    for name, weight in model.named_weights().items():
        np.testing.assert_array_equal(weight.data, weight.initial(0, name))
        assert not np.array_equal(weight.data, weight.initial(1, name))


def test_a_tied_weight_gets_one_delta_from_both_uses():
    def loss(first, last):
        return np.sum(np.tanh(last(first(X))))

    tied = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    apart = copy.deepcopy(tied)
    tied[1].weight = tied[0].weight
    apart.load_state_dict(tied.state_dict())
    together, each = (tapes.grad(lambda model: loss(*model))(model) for model in (tied, apart))
    assert list(together) == ["0.weight"]
    np.testing.assert_allclose(together["0.weight"], each["0.weight"] + each["1.weight"], 1e-6)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: cloudpickle.loads(cloudpickle.dumps(m))]
)
def test_a_copy_is_equal_and_independent(clone):
    model = Nested()
    twin = clone(model)
    assert twin.last.weight is twin.first.weight
    np.testing.assert_array_equal(twin(X), model(X))
    twin(X)
    assert model.heads["train"].num_batches_tracked == 1


def test_an_unused_model_pickles_small():
    assert len(cloudpickle.dumps(nn.Sequential(nn.Embedding(9999, 99), nn.Linear(999, 999)))) < 3000


def test_state_is_copied_both_ways_and_a_tied_weight_needs_one_name():
    source, target = Nested(), Nested()
    source.first.weight.data += 1
    source(X)
    state = source.state_dict()
    del state["first.weight"]
    assert target.load_state_dict(state) == ([], [])
    for array in state.values():
        array.fill(7)
    assert_same_state(source, target)
    assert not (source.last.weight.data == 7).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra": X}, "Missing: none. Unexpected: extra"),
        ({"plain.0.weight": X}, r"'plain.0.weight' has shape \(2, 2\).*\(5, 2\)"),
        ({"last.weight": X[:2]}, "tied"),
    ],
)
def test_a_refused_state_changes_nothing(change, message):
    model = Nested()
    state = {name: array + 1 for name, array in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        model.load_state_dict(state | change)
    assert_same_state(model, Nested())


def test_loading_a_part_reports_the_rest():
    layer = nn.Linear(2, 2)
    report = layer.load_state_dict({"bias": np.array([1, 2]), "gain": X}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["weight"], ["gain"])
    np.testing.assert_array_equal(layer.bias.initial(9, "bias"), np.float32([1, 2]), strict=True)


def test_freezing_stops_deltas_and_statistics_until_it_is_undone():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    gradient = tapes.grad(lambda model: np.sum(model(X) ** 3))
    model[1].freeze()
    assert list(gradient(model.train())) == ["0.weight", "0.bias"]
    assert not model[1].running_mean.any()
    assert len(gradient(model.freeze(False))) == 4
    assert model[1].running_mean.all()


def test_an_array_cannot_replace_a_weight():
    with pytest.raises(TypeError, match=r"bias\.data"):
        nn.Linear(2, 2).bias = np.zeros(2)


def test_a_small_network_does_not_import_numba():
    code = """if True:
        import sys, numpy as np, tapes
        from tapes import nn
        model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        x, labels = np.ones((32, 64), np.float32), np.zeros(32, int)
        tapes.grad(lambda model: nn.cross_entropy(model(x), labels))(model)
        print("numba" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("CrossEntropyLoss", "cross_entropy"),
        ("Parameter", "tapes.Weight"),
        ("functional", "itself"),
        ("Nothing", "'.$"),
    ],
)
def test_a_name_of_pytorchs_says_what_to_use_instead(name, advice):
    with pytest.raises(AttributeError, match=advice):
        getattr(nn, name)
