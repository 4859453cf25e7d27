"""`nn.init`: its distributions, and that it leaves a weight to the job's seed."""

import copy
import hashlib
import math

import numpy as np
import pytest

import tapes
from parameter_server import optim
from tapes import nn
from tapes.kernels import HAS_OWN_PRODUCT
from tests.tapes.nn.test_initial_values import Holder, ListHolder, by_part, starts
from workers import Job, train

pytestmark = pytest.mark.filterwarnings("error")

RANDOM = [
    ("uniform_", (-3, 0.5)),
    ("normal_", (2, 0.1)),
    ("trunc_normal_", (0, 0.02)),
    ("trunc_normal_", (1, 2, 0, 5)),
    ("trunc_normal_", (0, 1, -0.3, 0.9)),
    ("trunc_normal_", (0, 1, -2.5, -1.5)),
    ("xavier_uniform_", (2,)),
    ("xavier_normal_", ()),
    ("kaiming_uniform_", (math.sqrt(5),)),
    ("kaiming_normal_", (0, "fan_out", "relu")),
    ("orthogonal_", (1.5,)),
]


def drawn(name, shape, *settings, dtype=np.float32):
    return getattr(nn.init, name)(tapes.Weight(np.empty(shape, dtype)), *settings).initial(1, "w")


@pytest.mark.parametrize(("name", "settings"), RANDOM)
@pytest.mark.needs("torch")
def test_a_distribution_is_pytorchs(name, settings):
    import torch

    shape = (70, 51, 3, 5)
    torch.manual_seed(0)
    ours = drawn(name, shape, *settings)
    theirs = np.sort(getattr(torch.nn.init, name)(torch.empty(shape), *settings).numpy(), None)
    assert (ours.shape, ours.dtype) == (shape, np.float32)
    ranks = theirs.searchsorted(np.sort(ours, None)) - np.arange(ours.size)
    assert abs(ranks).max() < 3 * math.sqrt(ours.size)  # Kolmogorov and Smirnov's test
    for axis in range(4):
        assert abs(np.corrcoef(ours.ravel(), np.roll(ours, 1, axis).ravel())[0, 1]) < 0.02


@pytest.mark.parametrize(
    ("name", "shape", "settings"),
    [
        ("zeros_", (), ()),
        ("ones_", (0, 3), ()),
        ("constant_", (3,), (0.3,)),
        ("eye_", (3, 5), ()),
        ("dirac_", (6, 2, 4), (2,)),
        ("dirac_", (2, 3, 3, 1, 2), ()),
    ],
)
@pytest.mark.needs("torch")
def test_fixed_values_are_pytorchs(name, shape, settings):
    import torch

    theirs = getattr(torch.nn.init, name)(torch.empty(shape, dtype=torch.float64), *settings)
    ours = drawn(name, shape, *settings, dtype=np.float64)
    np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


@pytest.mark.needs("torch")
def test_gains_are_pytorchs():
    import torch

    names = "linear", "conv_transpose2d", "sigmoid", "tanh", "relu", "selu", "leaky_relu"
    for given in [*zip(names), ("leaky_relu", 0.3)]:
        assert nn.init.calculate_gain(*given) == pytest.approx(torch.nn.init.calculate_gain(*given))


@pytest.mark.parametrize("shape", [(1, 1), (130, 130), (70, 9, 11), (200, 33)])
def test_orthogonal_values_are_orthogonal(shape):
    matrix = drawn("orthogonal_", shape, 2).reshape(shape[0], -1).astype(np.float64)
    gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    np.testing.assert_allclose(gram, 4 * np.eye(len(gram)), atol=1e-5)
    assert abs(np.trace(matrix)) < 8  # as no sign is preferred


def test_a_far_tail_is_drawn_too():
    assert drawn("trunc_normal_", (9_000,), 0, 1, 40, math.inf).mean() == pytest.approx(
        40.025, abs=1e-3
    )


@pytest.mark.skipif(not HAS_OWN_PRODUCT, reason="other processors may round otherwise")
def test_the_bits_are_the_same_everywhere():
    values = b"".join(drawn(name, (70, 99), *settings).tobytes() for name, settings in RANDOM)
    assert hashlib.sha256(values).hexdigest()[:16] == "20dba18d965bea6e"


def initialise(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=5)


@pytest.mark.parametrize("nest", [nn.Sequential, Holder, ListHolder])
@pytest.mark.parametrize("seed", [None, 3])
def test_it_does_not_matter_when_it_is_called_or_what_came_before(nest, seed):
    def layer():
        return nn.Linear(4, 3, bias=False)

    read, given, source = layer(), layer(), layer()
    read.weight.data *= 2
    given.weight = tapes.Weight(np.ones((3, 4), np.float32))
    models = [
        nest(layer().apply(initialise), layer().apply(initialise)),
        nest(read.apply(initialise), given.apply(initialise)),
        nest(layer(), layer()).apply(initialise),
        nest(source, copy.deepcopy(source)).apply(initialise),
    ]
    expected = by_part(models[0], seed)
    assert len(np.unique([*expected.ravel(), *by_part(models[0], 4).ravel()])) == 48
    for model in models:
        np.testing.assert_array_equal(by_part(model, seed), expected)


def test_a_later_clone_starts_equal():
    first = nn.Linear(4, 3).apply(initialise)
    np.testing.assert_array_equal(*by_part(nn.Sequential(first, copy.deepcopy(first)), 3))


@pytest.mark.parametrize(("name", "settings"), [*RANDOM[:-1], ("constant_", (2,))])
def test_a_sparse_table_is_never_built_and_keeps_its_padding_row(name, settings):
    sizes = (9, False), (9, True), (10**12, True)
    dense, sparse, huge = (nn.Embedding(count, 5, 2, sparse=flag) for count, flag in sizes)
    for table in dense, sparse, huge:
        getattr(nn.init, name)(table.weight, *settings)
    np.testing.assert_array_equal(starts(sparse, 3), starts(dense, 3))
    np.testing.assert_array_equal(sparse(np.array([7, 1])), dense(np.array([7, 1])))
    assert huge(np.array([2, 10**12 - 1])).any(axis=1).tolist() == [False, True]


def test_a_run_starts_from_its_seed_and_a_resume_notices_other_frozen_values(tmp_path):
    def job(std, steps):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        with tapes.no_grad():
            nn.init.normal_(model[0].freeze().weight, std=std)
            nn.init.xavier_normal_(model[1].weight)
        rows = {"x": np.ones((4, 2), np.float32)}
        settings = {"optimizer": optim.SGD(1e-30), "batch_size": 4, "steps": steps, "seed": 5}
        return Job(model=model, loss=lambda f, batch: f(batch["x"]).mean(), train=rows, **settings)

    options = {"workers": 0, "progress": False, "run_dir": tmp_path / "run"}
    result = train(job(1, 1), **options)
    np.testing.assert_equal(starts(result.model, None), starts(job(1, 1).model, 5))
    train(job(1, 2), resume=True, **options)
    with pytest.raises(ValueError, match=r"0\.weight"):
        train(job(2, 3), resume=True, **options)


def test_apply_visits_each_module_once_after_those_inside():
    shared, seen = nn.ReLU(), []
    inner = nn.ModuleDict({"a": shared, "ab": nn.Sequential(nn.Tanh())})
    model = nn.Sequential(inner, shared, nn.Identity())
    assert model.apply(seen.append) is model
    assert seen == [shared, inner["ab"][0], inner["ab"], inner, model[2], model]


LAYER = nn.Linear(2, 2)
MISTAKES = {
    r"not ndarray.*\.data": lambda: nn.init.zeros_(LAYER.bias.data),
    "a slice": lambda: nn.init.xavier_normal_(LAYER.weight[:1]),
    r"2 or more axes, not shape \(2,\)": lambda: nn.init.kaiming_normal_(LAYER.bias),
    "'fan_in' or 'fan_out'": lambda: nn.init.kaiming_normal_(LAYER.weight, mode="in"),
    "No gain is known for 'gelu'": lambda: nn.init.calculate_gain("gelu"),
    "a < b": lambda: nn.init.trunc_normal_(LAYER.bias, a=3),
    "sparse=False": lambda: nn.init.orthogonal_(nn.Embedding(4, 2, sparse=True).weight),
    "std=": lambda: nn.init.normal_(nn.DynamicEmbedding(2).weight),
    "not in forward": lambda: tapes.grad(lambda f: nn.init.ones_(f.bias).sum())(LAYER),
    r"named_weights\(\)": lambda: LAYER.parameters(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError, RuntimeError, AttributeError), match=message):
        MISTAKES[message]()
