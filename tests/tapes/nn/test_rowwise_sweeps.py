"""Norms, activations, look-ups and losses beside PyTorch's, at random shapes that reach kernels."""

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.devices.threads import using_threads
from tests.tapes.checking import joined

torch = pytest.importorskip("torch")

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 25))]


class Draws:
    """Random arguments."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, rank, channels=None):
        channels = channels or self.pick(1, 3, 8, 17, 32, 130)
        side = (self.pick(3_000, 20_000) / channels) ** (1 / max(rank - 2, 1))
        sides = self.rng.integers(side / 2 + 2, side + 4, rank - 2).tolist()
        return self.pick(1, 2, 5) if sides else 67, channels, *sides

    def normal(self, *shape, mean=0, std=1):
        """In C order, channels-last, or with gaps."""
        x = (mean + std * self.rng.standard_normal(shape)).astype(np.float32)
        if len(shape) < 2:
            return x
        last = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
        return self.pick(x, last, np.repeat(x, 2, -1)[..., ::2], np.repeat(x, 2, 0)[::2])

    def maps(self, **options):
        return self.normal(*self.shape(self.pick(2, 3, 4, 5)), **options)


def group_norm(draw):
    groups = draw.pick(1, 2, 3, 32)
    shape = draw.shape(draw.pick(2, 3, 4, 5), groups * draw.pick(5, 6, 16))
    x, affine = draw.normal(*shape, mean=draw.pick(0, 50)), draw.normal(2, shape[1])
    return lambda f, x, weight, bias: f.group_norm(x, groups, weight, bias), x, *affine


def instance_norm(draw):
    x = draw.normal(*draw.shape(draw.pick(3, 4, 5)), mean=draw.pick(0, 50))
    return lambda f, x, w: f.instance_norm(x, weight=w, eps=0.1), x, draw.normal(x.shape[1])


def batch_norm(draw):
    x = draw.maps()
    return lambda f, x, b: f.batch_norm(x, None, None, None, b, True), x, draw.normal(x.shape[1])


def layer_and_rms_norm(draw):
    x = draw.normal(*draw.shape(3))
    last, weight = x.shape[1:], draw.normal(*x.shape[1:])
    return lambda f, x, w: f.layer_norm(x, last, w, w) + f.rms_norm(x, last, w), x, weight


def prelu(draw):
    x = draw.maps()
    return lambda f, x, weight: f.prelu(x, weight), x, draw.normal(draw.pick(1, x.shape[1]))


def glu(draw):
    shape = [size + size % 2 for size in draw.shape(draw.pick(2, 3, 4, 5))]
    dim = draw.pick(*range(-1, len(shape)))
    return lambda f, x: f.glu(x, dim), draw.normal(*shape)


def activation(name, *settings):
    return lambda draw: (lambda f, x: getattr(f, name)(x, *settings), draw.maps(std=6))


def logsumexp(draw):
    settings = draw.pick(1, -1, (0, -1), (1, 0)), draw.pick(False, True)
    return lambda f, x: (nn if f is nn else torch).logsumexp(x, *settings), draw.maps(std=30)


def normalize(draw):
    x, dim, p = draw.normal(*draw.shape(3, 19)), draw.pick(1, -1, (1, 2)), draw.pick(2, 2, 1, 3)
    x[0, :, 0], x[0, 0] = 0, x[0, 0] * 1e-5
    return lambda f, x: f.normalize(x, p, dim, 0.01), x


def cosine_similarity(draw):
    shape, dim = draw.shape(3, 9), draw.pick(1, -1)
    other = draw.normal(*draw.pick(shape, shape[1:], (1, *shape[1:])))
    return lambda f, a, b: f.cosine_similarity(a, b, dim), draw.normal(*shape), other


def embedding(draw):
    ids, table = draw.rng.integers(301, size=(41, 9)), draw.normal(301, draw.pick(5, 64))
    options = draw.pick(None, 3), draw.pick(None, 2.5), draw.pick(1.0, 2.0), draw.pick(False, True)
    return lambda f, ids, table: f.embedding(ids, table, *options), ids, table


def embedding_bag(draw):
    ids, table = draw.rng.integers(301, size=900), draw.normal(301, draw.pick(5, 64))
    offsets = np.sort([0, *draw.rng.integers(900, size=70)])
    options = {"mode": draw.pick("sum", "mean", "max"), "max_norm": draw.pick(None, 2.5)}
    return lambda f, *given: f.embedding_bag(*given, padding_idx=3, **options), ids, table, offsets


def nll_loss(draw):
    x = draw.normal(*draw.shape(draw.pick(2, 3, 4), 7))
    labels = draw.rng.integers(7, size=x.shape[:1] + x.shape[2:])
    options = {"reduction": draw.pick("mean", "sum", "none"), **draw.pick({}, {"ignore_index": 2})}
    return lambda f, x, labels: f.nll_loss(x, labels, **options), x, labels


def distance(name, squash=lambda x: x, **options):
    def case(draw):
        x, how = draw.maps(), draw.pick("mean", "sum", "none")
        pair = squash(x), squash(draw.normal(*x.shape))
        return lambda f, *pair: getattr(f, name)(*pair, reduction=how, **options), *pair

    return case


CASES = {
    **{f.__name__: f for f in (group_norm, instance_norm, batch_norm, layer_and_rms_norm, prelu)},
    **{f.__name__: f for f in (glu, logsumexp, normalize, cosine_similarity, nll_loss)},
    **{f.__name__: f for f in (embedding, embedding_bag)},
    **{n: activation(n) for n in ("relu6", "hardsigmoid", "hardswish", "mish", "logsigmoid")},
    "hardtanh": activation("hardtanh", -2, 0.5),
    "softplus": activation("softplus", 0.5, 2),
    **{name: distance(name) for name in ("mse_loss", "l1_loss", "huber_loss")},
    "smooth_l1_loss": distance("smooth_l1_loss", beta=0.3),
    "binary_cross_entropy": distance("binary_cross_entropy", nn.sigmoid),
    "kl_div": distance("kl_div", nn.sigmoid),
    "kl_div of logs": distance("kl_div", log_target=True),
}


def assert_near(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(actual, expected, 1e-4, 3e-5 * abs(expected).max() + 1e-9)


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", CASES)
def test_a_function_is_pytorchs_with_the_same_bits_on_any_threads_and_compiled(name, seed):
    call, *arrays = CASES[name](draw := Draws([seed, *name.encode()]))
    floats = tuple(place for place, x in enumerate(arrays) if x.dtype.kind == "f")
    tensors = [torch.tensor(x.astype(x.dtype.kind + "8", "C")) for x in arrays]
    leaves = [tensors[place].requires_grad_() for place in floats]
    expected = call(torch.nn.functional, *tensors)
    pull = draw.normal(*expected.shape)
    deltas = torch.autograd.grad(expected, leaves, torch.tensor(pull.copy()).double())

    gradients = tapes.grad(lambda *given: (joined(call(nn, *given)) * pull).sum(), floats)
    with using_threads(1):
        found = joined(call(nn, *arrays)), *gradients(*arrays)
    for actual, wanted in zip(found, (expected, *deltas), strict=True):
        assert_near(actual, wanted.detach().numpy())
    compiled = tapes.compile(gradients)
    with using_threads(3):
        for _ in range(3):
            np.testing.assert_equal((joined(call(nn, *arrays)), *compiled(*arrays)), found)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("InstanceNorm1d", (5, 9)),
        ("InstanceNorm2d", (3, 5, 17, 11)),
        ("BatchNorm3d", (2, 5, 3, 2, 4)),
    ],
)
def test_running_statistics_are_pytorchs(name, shape, momentum):
    ours, theirs = (getattr(side, name)(5, 1e-5, momentum, True, True) for side in (nn, torch.nn))
    for step in range(3):
        x = Draws(step).normal(*shape, mean=step, std=2)
        assert_near(
            ours.train(step < 2)(x), theirs.train(step < 2)(torch.tensor(x)).detach().numpy()
        )
    state = {path: tensor.numpy() for path, tensor in theirs.state_dict().items()}
    assert ours.state_dict().keys() == state.keys()
    for path, array in ours.state_dict().items():
        np.testing.assert_allclose(array, state[path], 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("size", [1, 400])
def test_the_ends_of_a_range_are_pytorchs(size):
    inf = np.inf
    rows = np.tile(np.float32([[-inf, -inf], [inf, 0], [-inf, 1], [3e38, 3e38]]), (size, 1))
    assert_near(np.tanh(nn.logsumexp(rows, 1)), torch.tensor(rows).logsumexp(1).tanh().numpy())
    x, target = np.tile(np.float32([[0, 1, 0, 1], [0, 0, 1, 1]]), size)
    for name in "binary_cross_entropy", "kl_div":
        theirs = getattr(torch.nn.functional, name)(
            *torch.tensor(np.stack([x, target])), reduction="none"
        )
        assert_near(getattr(nn, name)(x, target, reduction="none"), theirs.numpy())
