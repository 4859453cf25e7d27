"""Every layer and loss through the one checker, and what the checker cannot see."""

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.autodiff.passes import evaluate
from tapes.devices import to_host
from tests import strict_array
from tests.tapes.checking import checks_of
from tests.tapes.nn.layer_table import CASES


def is_slow(case, check):
    """Tracing takes long, so by default every third case is traced."""
    return check == "compiled" and CASES.index(case) % 3 > 0


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("case", "check"), checks_of(CASES, is_slow))
def test_layer(case, check):
    check(case)


def with_seed(seed, function, *arguments):
    return evaluate(lambda: function(*arguments), rng=lambda: np.random.default_rng(seed))


@pytest.mark.parametrize("size", [5_000, 200_000])
def test_dropout_keeps_its_share_independently(size):
    first, second = (with_seed(seed, nn.Dropout(0.3), np.ones(size, np.float32)) for seed in (0, 1))
    assert first.dtype == np.float32
    np.testing.assert_allclose(np.unique(first), [0, 1 / 0.7])
    noise = 4 / np.sqrt(size)
    assert abs(first.mean() - 1) < noise
    for other in second, np.roll(first, 1), np.roll(first, 256):
        assert abs(np.corrcoef(first, other)[0, 1]) < noise


def test_dropout_passes_deltas_through_the_same_mask():
    x = np.random.default_rng(0).uniform(1, 2, (6, 7)).T
    value, delta = tapes.value_and_grad(lambda x: nn.dropout(x).sum())(x)
    assert set(np.unique(delta)) == {0, 2}
    assert value == pytest.approx((x * delta).sum())


def test_dropout_is_the_same_on_a_device_with_no_transfer():
    x = np.ones((300, 100), np.float32)
    uploaded = strict_array.asarray(x)
    strict_array.transfers.clear()
    dropped = with_seed(3, nn.dropout, uploaded)
    assert not strict_array.transfers
    np.testing.assert_array_equal(to_host(dropped), with_seed(3, nn.dropout, x))


@pytest.mark.parametrize(
    ("rank", "shape", "axes"),
    [
        (1, (900, 6), 1),
        (1, (30, 40, 5), 2),
        (2, (90, 9, 4), 2),
        (2, (50, 21, 3, 4), 2),
        (3, (900, 2, 1, 3), 1),
    ],
)
def test_dropout_of_channels_keeps_or_drops_each_whole(rank, shape, axes):
    layer, x = getattr(nn, f"Dropout{rank}d")(0.25), np.ones(shape, np.float32)
    dropped = with_seed(0, layer, x)
    gains = dropped.reshape(np.prod(shape[:axes]), -1)
    assert (gains == gains[:, :1]).all() and abs(gains.mean() - 1) < 0.07
    np.testing.assert_allclose(np.unique(gains), [0, 1 / 0.75])
    gradient = tapes.grad(lambda x: layer(x).sum())
    for function in gradient, *[tapes.compile(gradient)] * 3:
        np.testing.assert_array_equal(with_seed(0, function, x), dropped, strict=True)
    np.testing.assert_array_equal(to_host(with_seed(0, layer, strict_array.asarray(x))), dropped)
    assert layer.eval()(x).all()


@pytest.mark.parametrize("sparse", [False, True])
def test_max_norm_leaves_the_table_as_it_is_and_a_repeated_id_shares_its_delta(sparse):
    table = np.float32([[3, 4], [0.3, 0.4], [0, 0]])
    bags = nn.EmbeddingBag.from_pretrained(table, False, 1.0, 2.0, True, "sum", sparse)
    ids = np.array([[0, 0], [1, 0]])
    np.testing.assert_allclose(bags(ids), [[1.2, 1.6], [0.9, 1.2]], 1e-6)
    np.testing.assert_allclose(nn.embedding(ids, bags.weight, sparse=sparse), table[ids])
    delta = tapes.grad(lambda bags: bags(ids).sum())(bags)["weight"]
    np.testing.assert_allclose(delta.to_dense(3) if sparse else delta, [[1, 1], [1, 1], [0, 0]])


def test_one_hot_counts_the_classes_and_softmax_takes_a_dtype():
    np.testing.assert_array_equal(
        nn.one_hot([[2, 0]]), np.int64([[[0, 0, 1], [1, 0, 0]]]), strict=True
    )
    np.testing.assert_array_equal(nn.softmax([4, 4], dtype=np.float32), ones(2) / 2, strict=True)


def test_causal_attention_needs_no_mask():
    layer = nn.TransformerEncoderLayer(4, 2, 8).eval()
    x = np.random.default_rng(0).standard_normal((5, 2, 4))
    masked = layer(x, np.triu(np.ones((5, 5), bool), 1))
    np.testing.assert_allclose(layer(x, is_causal=True), masked, atol=1e-6)


def test_sequential_pools_before_relu_with_no_change():
    x = np.random.default_rng(0).standard_normal((2, 3, 7, 7)).round()
    pool = nn.MaxPool2d(3, 2, 1)
    actual, expected = (
        tapes.value_and_grad(lambda x, f=f: np.sin(f(x - 1)).sum())(x)
        for f in (nn.Sequential(nn.ReLU(), pool), lambda x: pool(nn.relu(x)))
    )
    np.testing.assert_equal(actual, expected)


def test_masked_loss_is_a_mean_even_when_nothing_is_masked_or_everything_is():
    logits = np.zeros((3, 4), np.float32)
    for labels, count in ([0, 1, 2], 3), ([9, 9, 9], 0):
        loss = nn.cross_entropy(logits, np.array(labels), ignore_index=9)
        assert (loss.count, loss.total) == (count, pytest.approx(count * np.log(4)))


@pytest.mark.parametrize("upload", [np.asarray, strict_array.asarray])
def test_accuracy(upload):
    logits = upload([[1.0, 2, 0], [3, 0, 1], [0, 0, 1], [5, 0, 0]])
    assert float(nn.accuracy(logits, upload([1, 0, 0, 0]))) == 0.75
    masked = nn.accuracy(logits, upload([1, -1, 0, -1]), ignore_index=-1)
    assert (float(masked.total), float(masked.count)) == (1, 2)
    assert float(nn.accuracy(upload([[2.0], [-1], [3], [-4]]), upload([1.0, 0, 0, 0]))) == 0.75


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(2, 2), (3, 2)), (nn.Conv1d(2, 2, 1), (1, 2, 3)), (nn.LayerNorm(2), (3, 2))],
)
@pytest.mark.parametrize("dtype", [np.float64, np.uint8])
def test_float32_weights_keep_the_loss_float32(layer, shape, dtype):
    assert nn.mse_loss(layer(np.ones(shape, dtype)), np.ones(shape, dtype)).dtype == np.float32


def ones(*shape):
    return np.ones(shape, np.float32)


MISTAKES = {
    r"Linear.*\(2, 5\).*'0.weight'.*\(3, 4\)": lambda: nn.Sequential(nn.Linear(4, 3))(ones(2, 5)),
    r"Linear: in_features.*2.0": lambda: nn.Linear(4 / 2, 3),
    r"Conv2d.*\(2, 8, 8, 3\).*\(4, 3, 2, 2\)": lambda: nn.Conv2d(3, 4, 2)(ones(2, 8, 8, 3)),
    r"Conv2d needs.*\(2, 9\)": lambda: nn.Conv2d(1, 4, 2)(ones(2, 9)),
    r"Conv1d.*\(1, 1, 2\).*too small.*\(3,\)": lambda: nn.Conv1d(1, 1, 3)(ones(1, 1, 2)),
    r"groups=2 must divide": lambda: nn.Conv2d(3, 4, 1, groups=2),
    r"MaxPool2d: stride.*0": lambda: nn.MaxPool2d(2, 0),
    r"BatchNorm2d.*\(2, 4, 1, 1\).*\(3,\)": lambda: nn.BatchNorm2d(3)(ones(2, 4, 1, 1)),
    r"RMSNorm.*\(2, 4\).*\(2,\)": lambda: nn.RMSNorm(2)(ones(2, 4)),
    r"LSTM.*\(5, 1, 2\).*\(12, 4\)": lambda: nn.LSTM(4, 3)(ones(5, 1, 2)),
    r"GRU.*\(1, 2, 3\), not \(2, 3\)": lambda: nn.GRU(4, 3)(ones(5, 2, 4), ones(2, 3)),
    r"MultiheadAttention.*\(3, 5\).*4": lambda: nn.MultiheadAttention(4, 2)(*[ones(3, 5)] * 3),
    r"mask of shape \(2, 2\).*\(3, 3\)": lambda: nn.scaled_dot_product_attention(
        *[ones(3, 5)] * 3, ones(2, 2)
    ),
    r"mse_loss.*\(3, 1\).*\(3,\)": lambda: nn.mse_loss(ones(3, 1), ones(3)),
    r"\(2, 3, 9\).*\(2, 3\).*reshape": lambda: nn.cross_entropy(ones(2, 3, 9), [[0] * 3] * 2),
    r"label 3 is out of range for 3": lambda: nn.cross_entropy(ones(2, 3), [0, 3]),
    r"label -100 .*ignore_index=-100": lambda: nn.cross_entropy(ones(2, 3), [0, -100]),
    r"accuracy: label 7": lambda: nn.accuracy(ones(2, 3), [7, 0]),
    r"labels must be integers": lambda: nn.cross_entropy(ones(2, 3), ones(2)),
    r"reduction must be": lambda: nn.l1_loss(ones(2), ones(2), reduction="avg"),
    r"from 0 to 1, not 50": lambda: nn.Dropout(50),
    r"Sequential holds modules.*entry 1": lambda: nn.Sequential(nn.Tanh(), nn.ReLU),
    r"6 channels cannot make num_groups=4": lambda: nn.GroupNorm(4, 6),
    r"\(2, 6\): weight must have shape \(6,\)": lambda: nn.GroupNorm(2, 4)(ones(2, 6)),
    r"several values.*\(2, 3, 1\)": lambda: nn.InstanceNorm1d(3)(ones(2, 3, 1)),
    r"InstanceNorm2d.*3 channels first": lambda: nn.InstanceNorm2d(3)(ones(2, 3, 4)),
    r"cannot update running_mean": lambda: nn.batch_norm(ones(2, 3), *ones(2, 3), training=True),
    r"needs a constant running_mean": lambda: nn.batch_norm(ones(2, 3), None, None),
    r"PReLU.*\(2, 5, 3\).*\(3,\)": lambda: nn.PReLU(3)(ones(2, 5, 3)),
    r"Dropout2d needs 3 or 4 axes": lambda: nn.Dropout2d()(ones(2, 3)),
    r"glu.*odd": lambda: nn.glu(ones(2, 3)),
    r"one_hot: label 3": lambda: nn.one_hot([3], 3),
    r"nll_loss: label 3": lambda: nn.nll_loss(ones(2, 3), [0, 3]),
    r"from 2 to 2.*with_logits": lambda: nn.binary_cross_entropy(2 * ones(3), ones(3)),
    r"sparse=True needs": lambda: nn.embedding([0], ones(2, 3), sparse=True),
    r"offsets must": lambda: nn.EmbeddingBag(4, 2)([0, 1, 2], [0, 2, 1]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        MISTAKES[message]()


def test_a_bad_label_is_named_on_a_device_too():
    logits, labels = strict_array.asarray(ones(2, 3)), strict_array.asarray([1, 4])
    with pytest.raises(IndexError, match="label 4"):
        with_seed(0, nn.cross_entropy, logits, labels)


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm1d(64).eval(), lambda: nn.LayerNorm(64)])
def test_a_norm_broadcasts_or_refuses_a_weight_of_another_shape(make):
    layer, x = make(), np.random.default_rng(0).standard_normal((64, 64), np.float32)
    expected = layer(x) + 2
    layer.bias = tapes.Weight(np.full(1, 2, np.float32))
    np.testing.assert_allclose(layer(x), expected, atol=1e-5)
    layer.weight = tapes.Weight(np.ones(32, np.float32))
    with pytest.raises(ValueError, match="broadcast"):
        layer(x)


def test_attention_refuses_keys_of_another_width():
    layer, x = nn.MultiheadAttention(64, 4, kdim=32), np.ones((32, 8, 64), np.float32)
    layer.in_proj_bias, layer.k_proj_weight = None, tapes.Weight(np.ones((32, 32), np.float32))
    with pytest.raises(ValueError, match="mismatch"):
        layer(x, x[..., :32], x, need_weights=False)
