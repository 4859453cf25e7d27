"""Fused attention and recurrent layers: against float64, and their bits on any threads or CPU."""

import hashlib

import numpy as np
import pytest

import tapes
from tapes import grad, nn
from tapes.autodiff.passes import differentiate
from tapes.core.dispatch import value_of
from tapes.devices.threads import using_threads
from tests.tapes.compiler.comparing import compare
from tests.tapes.kernels.cpu.test_rowwise import HAS_FMA, uniform
from tests.tapes.nn.layer_table.pairing import flat
from tests.tapes.nn.layer_table.sequences import FUTURE, packed


@pytest.fixture(autouse=True)
def always_fuse(monkeypatch):
    monkeypatch.setattr("tapes.nn.dot_product_attention._LEAST_SIZE", 1)
    monkeypatch.setattr("tapes.nn.recurrent_scan._LEAST_SIZE", 1)
    monkeypatch.setattr("tapes.nn.recurrent_cells._LEAST_SIZE", 1)


def built(name, dtype, *settings, **options):
    layer = getattr(nn, name)(*settings, **options, dtype=dtype)
    shapes = enumerate((path, x.shape) for path, x in layer.state_dict().items())
    layer.load_state_dict(
        {path: uniform(*shape, seed=n) / shape[-1] ** 0.5 / 2 for n, (path, shape) in shapes}
    )
    return layer


def outcome(function, arrays, dtype, layer=None):
    """The results, and then the deltas of the arrays and of the layer's weights."""
    inputs, results = [tapes.Weight(x.astype(dtype)) for x in arrays], []

    def loss():
        found = flat(function(*inputs))
        results.extend(value_of(each) for each in found)
        return sum((each * uniform(*each.shape, seed=9)).sum() for each in found)

    deltas = differentiate(loss, rng=lambda: np.random.default_rng(0)).deltas
    weights = layer.named_weights().values() if layer else []
    return [*results, *(deltas[each] for each in (*inputs, *weights))]


def attention(queries, keys, width, value_width, stack=(2, 3), **options):
    q, k = uniform(*stack, queries, width), uniform(*stack, keys, width, seed=1)
    v = uniform(*stack, value_width, keys).mT
    return lambda dtype: outcome(
        lambda *qkv: nn.scaled_dot_product_attention(*qkv, **options), (q, k, v), dtype
    )


def grouped(*stacks, **options):
    arrays = [uniform(*stack, 70, 9, seed=n) for n, stack in enumerate(stacks)]
    return lambda dtype: outcome(
        lambda *qkv: nn.scaled_dot_product_attention(*qkv, **options), arrays, dtype
    )


def multihead(*shapes, batch_first=False, **options):
    def run(dtype):
        layer = built("MultiheadAttention", dtype, 24, 3, 0.2, batch_first=batch_first)
        return outcome(
            lambda *x: layer(x[0], x[-1], x[-1], need_weights=False, **options),
            [uniform(*shape) for shape in shapes],
            dtype,
            layer,
        )

    return run


def recurrent(name, shape, units, start=None, **options):
    def run(dtype):
        layer = built(name, dtype, shape[-1], units, **options)
        count = 0 if start is None else 2 if name == "LSTM" else 1
        return outcome(
            lambda x, *state: layer(x, state[0] if count == 1 else state or None),
            [uniform(*shape), *(uniform(*start, units, seed=n) / 2 for n in range(count))],
            dtype,
            layer,
        )

    return run


def with_lengths(name, units, **options):
    def run(dtype):
        layer, lengths = built(name, dtype, 5, units, **options), np.arange(19) * 7 % 11 + 1
        return outcome(lambda x: packed(layer, x, lengths), [uniform(12, 19, 5)], dtype, layer)

    return run


def cell(name, units):
    def run(dtype):
        layer = built(name, dtype, 5, units)
        return outcome(lambda x: layer(x, layer(x)), [uniform(130, 5)], dtype, layer)

    return run


SOME = uniform(2, 1, 70, 45) > 0
SOME[0, 0, 3] = SOME[1] = False
SOME[1, 0, :, :9] = True
PADDING = np.arange(40) >= np.array([[40], [17], [1]])
SIZES = (64, 64, 32, 32), (37, 50, 20, 9), (50, 37, 16, 48), (3, 300, 8, 16), (290, 290, 5, 1)

CASES = {
    **{f"attention {sizes}": attention(*sizes) for sizes in SIZES},
    **{f"causal {sizes}": attention(*sizes, is_causal=True) for sizes in SIZES},
    "one matrix": attention(20, 1, 7, 7, (), scale=-0.4),
    "three axes": attention(70, 45, 8, 8, (2,), attn_mask=SOME[:, 0]),
    "mask": attention(70, 45, 16, 16, attn_mask=SOME),
    "mask of queries": attention(70, 45, 16, 16, attn_mask=SOME[..., :1]),
    "causal mask": attention(70, 45, 16, 16, attn_mask=SOME, is_causal=True, dropout_p=0.1),
    "bias": attention(70, 45, 8, 16, attn_mask=uniform(3, 45, 70).mT),
    "bias of keys": attention(70, 45, 8, 16, attn_mask=uniform(45)),
    "dropout": attention(70, 45, 8, 16, dropout_p=0.3),
    "dropout of all": attention(20, 20, 8, 8, dropout_p=1.0),
    "self-attention": multihead((40, 3, 24), key_padding_mask=PADDING, attn_mask=uniform(40, 40)),
    "cross-attention": multihead(
        (3, 9, 24), (3, 40, 24), batch_first=True, key_padding_mask=PADDING
    ),
    "unbatched attention": multihead((40, 24), is_causal=True),
}
for name in "LSTM", "GRU":
    CASES |= {
        name: recurrent(name, (20, 13, 5), 64),
        f"{name} from a start": recurrent(name, (9, 6, 5), 75, (1, 9), batch_first=True),
        f"{name} both ways": recurrent(
            name, (7, 3, 4), 21, (4, 3), num_layers=2, bidirectional=True
        ),
        f"{name} unbatched": recurrent(name, (6, 4), 1, (1,), bias=False),
        f"{name} of one step": recurrent(name, (1, 2, 4), 16),
        f"{name} wide": recurrent(name, (3, 10, 4), 230),
    }

VARIANTS = {
    "grouped queries": grouped((4, 6), (4, 2), (4, 2), enable_gqa=True, is_causal=True),
    "grouped with dropout": grouped((1, 6), (1, 3), (1, 2), enable_gqa=True, dropout_p=0.2),
    "one key for all": grouped((9, 3), (9, 1), ()),
    "RNN": recurrent("RNN", (9, 13, 5), 75, (2, 13), bidirectional=True),
    "RNN wide": with_lengths("RNN", 370, nonlinearity="relu"),
    "GRU with lengths": with_lengths("GRU", 75, bidirectional=True),
    "LSTM projected": with_lengths("LSTM", 75, proj_size=21, bidirectional=True),
    "LSTM projected wide": with_lengths("LSTM", 230, proj_size=150),
    **{name: cell(name, 75) for name in ("RNNCell", "GRUCell", "LSTMCell")},
}


@pytest.mark.parametrize("case", CASES | VARIANTS)
def test_a_fused_layer_matches_float64(case):
    run = (CASES | VARIANTS)[case]
    for got, want in zip(run(np.float32), run(np.float64), strict=True):
        assert (got.dtype, got.shape) == (np.float32, want.shape)
        np.testing.assert_allclose(got, want, atol=1e-5 * max(abs(want).max(), 1), equal_nan=False)


def fingerprint(cases=CASES):
    parts = (np.ascontiguousarray(part) for case in cases.values() for part in case(np.float32))
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


@pytest.mark.skipif(not HAS_FMA, reason="other processors may round otherwise")
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_the_bits_are_the_same_everywhere(threads):
    with using_threads(threads):
        assert fingerprint() == "45ec0ce4352860af"
        assert fingerprint(VARIANTS) == "640fcf6b81f08920"


def test_a_hidden_key_may_be_nan():
    q, k, v = uniform(3, 2, 20, 8)
    shown = np.arange(20) != 5
    expected = nn.scaled_dot_product_attention(q, k[:, shown], v[:, shown])
    k[:, 5] = np.nan
    np.testing.assert_allclose(nn.scaled_dot_product_attention(q, k, v, shown), expected, atol=1e-6)
    assert np.isnan(nn.scaled_dot_product_attention(q, k, v)).all()


def test_a_learned_bias_gets_its_delta():
    def attend(x, bias):
        return nn.scaled_dot_product_attention(x, x, x, bias)

    arrays = uniform(2, 20, 8), uniform(20, 20)
    got, want = (outcome(attend, arrays, dtype)[-1] for dtype in (np.float32, np.float64))
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("name", ["MultiheadAttention", "LSTM", "GRU", "RNN", "LSTMCell"])
def test_a_fused_layer_has_a_second_derivative(name):
    def curvature(dtype):
        layer, x = built(name, dtype, 8, 2), uniform(5, 3, 8).astype(dtype)

        def output(x):
            if name != "MultiheadAttention":
                return layer(x[0] if name == "LSTMCell" else x)[0]
            return layer(x, x, x, np.eye(3, 5, 1, bool), need_weights=False, is_causal=True)[0]

        slopes = grad(lambda x: np.sin(output(x)).sum())
        return grad(lambda x: np.square(slopes(x)).sum())(x)

    np.testing.assert_allclose(curvature(np.float32), curvature(np.float64), atol=1e-5)


def test_fused_layers_are_traced_with_their_masks_and_dropout():
    model = nn.ModuleList(
        [nn.LSTM(4, 8, bidirectional=True), nn.TransformerEncoderLayer(16, 2, 8), nn.GRU(16, 3)]
    )

    def loss(model, batch):
        x = model[1](model[0](batch["x"])[0], FUTURE, batch["padding"])
        return np.square(model[2](x)[1]).sum()

    batches = [
        {"x": uniform(3, 5, 4, seed=n), "padding": np.arange(3) > uniform(5, 1, seed=n) + 2}
        for n in range(6)
    ]
    runs, messages = compare(lambda: grad(loss), model, batches)
    assert runs < len(batches) and not messages


@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_fused_cells_and_grouped_queries_are_traced_and_recomputed(name):
    def loss(model, batch):
        state = model(batch["x"])
        x = flat(tapes.checkpoint(model)(batch["x"], state))[0].reshape(4, 5, 3)
        return np.square(nn.scaled_dot_product_attention(x, x[:2], x[2:], enable_gqa=True)).sum()

    batches = [{"x": uniform(20, 4, seed=n)} for n in range(4)]
    runs, messages = compare(lambda: grad(loss), getattr(nn, name)(4, 3), batches)
    assert runs < len(batches) and not messages


@pytest.mark.parametrize("layer", [nn.Linear(4, 2), nn.Dropout(), nn.LayerNorm(4), nn.ReLU()])
def test_other_layers_say_to_unpack(layer):
    with pytest.raises(TypeError, match="pad_packed_sequence"):
        layer(nn.utils.rnn.pack_sequence([np.ones((3, 4), np.float32)]))
