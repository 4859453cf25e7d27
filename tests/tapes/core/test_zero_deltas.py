"""What is masked out of a loss gets a zero gradient, even where its slope is infinite or NaN."""

import itertools

import numpy as np
import pytest

import tapes
from tapes import grad, nn
from tapes.autodiff.passes import differentiate
from tapes.devices import to_device, to_host
from tests import strict_array
from tests.tapes.checking import is_float, joined
from tests.tapes.nn import layer_table
from tests.tapes.nn.layer_table.rows import ACTIVATIONS, DISTANCES, GATED, PIECEWISE
from tests.tapes.ops import op_table

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

POISONS = np.nan, np.inf, -np.inf, 0.0, -1.0, 1.0, 3e38
# Products and normalisations sum over rows, so a NaN in one reaches the weights' deltas.
OPS = [c for f in op_table.FAMILIES if f not in (op_table.products, op_table.windows) for c in f()]
LAYERS = *ACTIVATIONS, *DISTANCES, "Softmax", "LogSoftmax", "cross_entropy"
LAYERS += *PIECEWISE, *GATED, "GLU", "PReLU", "logsumexp", "nll_loss", "kl_div", "smooth_l1_loss"
CASES = OPS + [case for case in layer_table.CASES if case.name.startswith(LAYERS)]

MASKINGS = {
    "where": lambda losses, kept: np.where(kept, losses, 0).sum(),
    "index": lambda losses, kept: losses[kept].sum(),
    "factor": lambda losses, kept: (losses * kept).sum(),
    "nan_to_num": lambda losses, kept: np.nan_to_num(losses).sum(),
}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_zero_delta_stays_zero(case):
    floats = [i for i, x in enumerate(case.inputs) if is_float(x)]
    for poison, target, module in itertools.product(POISONS, floats, (np, strict_array)):
        arrays = case.arrays(np.float32)
        arrays[target] = np.full_like(arrays[target], poison)
        inputs = [to_device(x, module) for x in arrays]
        inputs = [tapes.Weight(x) if is_float(x) else x for x in inputs]

        def masked(inputs=inputs):
            return np.where(False, joined(case.function(*inputs)), 0).sum()

        for delta in differentiate(masked, rng=np.random.default_rng).deltas.values():
            assert not to_host(delta).any(), (poison, target, module.__name__)


def test_a_masked_pole_gives_zero():
    assert grad(lambda t: np.where(t > 0, t**0.5, 0).sum())(np.array([4, -1.0])).tolist() == [
        0.25,
        0,
    ]
    gradient = grad(lambda x: np.where(x > 0, np.log(x) + np.sqrt(x) + 1 / x, 0).sum())
    assert gradient(np.array([-1.0, 0.0, 1.0])).tolist() == [0, 0, 0.5]


@pytest.mark.filterwarnings("error")
def test_a_masked_pole_raises_no_warning():
    assert grad(lambda x: np.sqrt(x)[1] + (x**0.5)[1])(np.array([0.0, 1.0])).tolist() == [0, 1]


def by_row(name):
    return lambda x, y: getattr(nn, name)(x, y, reduction="none").sum(1)


LOSSES = {name: by_row(name) for name in DISTANCES} | {
    "squares": lambda x, y: ((x - y) ** 2).mean(1),
    "norm": lambda x, y: np.linalg.norm(x - y, axis=1) + (x * y).std(1) + np.tanh(x + y).prod(1),
    "probabilities": lambda x, y: nn.cross_entropy(x, y, reduction="none"),
    "labels": lambda x, y: nn.cross_entropy(x + y, np.ones(len(x), int), reduction="none"),
    "activations": lambda x, y: nn.softmax(nn.gelu(x + y))[:, 0],
}


@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("rows", [6, 6000], ids=["plain", "compiled"])
def test_masking_rows_with_missing_labels_is_as_leaving_them_out(loss, masking, rows):
    x, y = np.random.default_rng(0).random((2, rows, 5), np.float32)
    kept = np.arange(rows) % 3 > 0
    y[~kept] = np.nan
    found = grad(lambda x: MASKINGS[masking](LOSSES[loss](x, y), kept))(x)
    expected = grad(lambda x: LOSSES[loss](x, y[kept]).sum())(x[kept])
    np.testing.assert_allclose(found[kept], expected, atol=1e-6, equal_nan=False)
    assert not found[~kept].any()


def test_an_ignored_label_may_have_nan_logits():
    logits, labels = np.zeros((1, 2, 2)), np.array([[0, -100]])
    logits[..., 1] = np.nan
    gradient = grad(lambda x: nn.cross_entropy(x, labels, ignore_index=-100))(logits)
    assert gradient.tolist() == [[[-0.5, 0], [0.5, 0]]]


@pytest.mark.parametrize("module", [np, strict_array])
def test_a_nan_or_a_pole_that_is_not_masked_shows(module):
    x = to_device(np.array([4.0, -1.0, 0.0, -1.0]), module)
    strict_array.transfers.clear()
    gradient = grad(lambda x: (x**0.5)[:3].sum())(x)
    assert not strict_array.transfers["downloads"]
    np.testing.assert_equal(to_host(gradient), [0.25, np.nan, np.inf, 0])
