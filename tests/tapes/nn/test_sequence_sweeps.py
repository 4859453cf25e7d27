"""Recurrent layers, attention and transformers of random shapes and settings, beside PyTorch's."""

import inspect

import numpy as np
import pytest

from tapes import nn
from tests.tapes.kernels.cpu.test_rowwise import uniform
from tests.tapes.nn.layer_table.pairing import flat
from tests.tapes.nn.layer_table.sequences import packed, with_state
from tests.tapes.nn.test_sequences import outcome

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:LSTM with proj")
SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 14))]


class Draws:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flags(self, *names):
        return {name: self.pick(False, True) for name in names}

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def mask(self, *shape):
        """True here and there, but never for the first key."""
        return (self.rng.random(shape) < 0.3) & (np.arange(shape[-1]) > 0)


def assert_matches(layers, call, arrays, **constants):
    """`call(layer, *arrays, **constants)` has PyTorch's results and deltas."""
    ours, theirs = layers
    names = []
    if isinstance(ours, nn.Module):
        state = {k: x + uniform(*x.shape) / 200 for k, x in ours.state_dict().items()}
        theirs.double().load_state_dict({name: torch.tensor(x) for name, x in state.items()})
        ours.load_state_dict(theirs.state_dict())
        names = list(ours.named_weights())
    found = outcome(lambda *x: call(ours, *x, **constants), arrays, np.float32, names and ours)

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    given = {k: torch.tensor(x) if isinstance(x, np.ndarray) else x for k, x in constants.items()}
    results = flat(call(theirs, *inputs, **given))
    loss = sum((each * torch.tensor(uniform(*each.shape, seed=9))).sum() for each in results)
    deltas = torch.autograd.grad(loss, [*inputs, *(theirs.get_parameter(x) for x in names)])
    for got, want in zip(found, [*results, *deltas], strict=True):
        assert (got.dtype, got.shape) == (np.float32, want.shape)
        want = want.detach().numpy()
        np.testing.assert_allclose(got, want, 0, 1e-4 * max(abs(want).max(), 1), False)


def pair(name, *settings, **options):
    return [getattr(side, name)(*settings, **options) for side in (nn, torch.nn)]


def called(layer, *arguments, **options):
    return layer(*arguments, **options)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_a_recurrent_layer(name, seed):
    draws = Draws(seed)
    steps, rows, features = draws.pick(1, 4, 13), draws.pick(1, 5, 19), draws.pick(1, 7, 33)
    units, depth = draws.pick(2, 17, 64, 75, 200, 390), draws.pick(1, 2)
    options = draws.flags("bias", "batch_first", "bidirectional")
    widths = [units] * (2 if name == "LSTM" else 1)
    if name == "RNN":
        options["nonlinearity"] = draws.pick("tanh", "relu")
    elif name == "LSTM" and draws.pick(False, True):
        options["proj_size"] = widths[0] = draws.pick(1, units // 2, units - 1)
    x = draws.normal(*(steps, rows)[:: -1 if options["batch_first"] else 1], features)
    lead = depth * (1 + options["bidirectional"]), rows
    start = [draws.normal(*lead, width) for width in widths] if draws.pick(False, True) else []
    layers = pair(name, features, units, depth, **options)
    assert_matches(layers, with_state if len(start) == 2 else called, [x, *start])

    lengths = draws.rng.integers(1, steps + 1, rows)
    is_padding = np.arange(steps)[:, None] >= lengths
    x[is_padding.T if options["batch_first"] else is_padding] = np.nan
    assert_matches(layers, lambda f, x, *h, n: packed(f, x, n, *h), [x, *start], n=lengths)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_a_cell(name, seed):
    draws = Draws(seed)
    batch, features, units = draws.pick((), (1,), (37,)), draws.pick(1, 9), draws.pick(3, 16, 150)
    options = {"nonlinearity": draws.pick("tanh", "relu")} if name == "RNNCell" else {}
    layers = pair(name, features, units, **draws.flags("bias"), **options)
    x, *start = (draws.normal(*batch, n) for n in (features, units, units))
    assert_matches(layers, lambda f, x: f(x, f(x)), [x])
    if name == "LSTMCell":
        assert_matches(layers, with_state, [x, *start])


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_with_shared_heads(seed):
    draws = Draws(seed)
    batch, heads, queries = draws.pick(1, 4, 9), draws.pick(6, 12), draws.pick(1, 21, 70)
    keys, width = draws.pick(5, 37, 130), draws.pick(7, 16, 40)
    is_grouped = draws.pick(False, True, True)
    stacks = [(1,), (batch, 1), (1, heads), ()]
    if is_grouped:
        stacks = [(batch, 1), (batch, 2), (batch, 3), (1, 2)]
    k, v = (draws.normal(*draws.pick(*stacks), keys, n) for n in (width, draws.pick(width, 9)))
    hiding = draws.pick({}, {"is_causal": True}, {"attn_mask": ~draws.mask(heads, queries, keys)})
    functions = [side.scaled_dot_product_attention for side in (nn, torch.nn.functional)]
    arrays = draws.normal(batch, heads, queries, width), k, v
    assert_matches(functions, called, arrays, enable_gqa=is_grouped, **hiding)


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_with_added_keys(seed):
    draws = Draws(seed)
    batch, length, heads = draws.pick((), (5,)), draws.pick(3, 41), draws.pick(1, 3)
    options = draws.flags("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    width = draws.pick(24, 7)
    layers = pair("MultiheadAttention", 24, heads, kdim=width, vdim=width, **options)
    lead = (*batch, length) if options["batch_first"] else (length, *batch)
    masks = {"key_padding_mask": draws.mask(*batch, length), **draws.flags("need_weights")}
    masks |= draws.flags("is_causal")
    future = np.triu(np.ones((length, length), bool), 1)
    masks["attn_mask"] = future if masks["is_causal"] else draws.mask(length, length)
    arrays = [draws.normal(*lead, n) for n in {24: 0, width: 0}]
    assert_matches(layers, lambda f, *x, **masks: f(x[0], x[-1], x[-1], **masks), arrays, **masks)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_transformer(seed):
    draws = Draws(seed)
    batch, sources, targets = draws.pick((), (3,)), draws.pick(2, 45), draws.pick(3, 34)
    options = draws.flags("batch_first", "norm_first", "bias")
    layers = pair("Transformer", 30, 3, draws.pick(1, 2), 2, 19, 0.0, "gelu", **options)
    masks = {}
    for name, shape in [
        ("src", (sources, sources)),
        ("tgt", (targets, targets)),
        ("memory", (targets, sources)),
    ]:
        if draws.pick(False, True):
            masks[f"{name}_key_padding_mask"] = draws.mask(*batch, shape[1])
        causal = {f"{name}_mask": np.triu(np.ones(shape, bool), 1), f"{name}_is_causal": True}
        masks |= draws.pick({}, {f"{name}_mask": draws.mask(*shape)}, causal)
    leads = [(*batch, n) if options["batch_first"] else (n, *batch) for n in (sources, targets)]
    assert_matches(layers, called, [draws.normal(*lead, 30) for lead in leads], **masks)


def test_the_square_mask_is_pytorchs():
    ours, theirs = (side.Transformer.generate_square_subsequent_mask(4) for side in (nn, torch.nn))
    np.testing.assert_array_equal(ours, theirs.numpy(), strict=True)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in nn.__all__
        if name.startswith(("Transformer", "Multihead")) or "Cell" in name
    ],
)
def test_the_arguments_are_pytorchs_in_their_order(name):
    for method in "__init__", "forward":
        ours, theirs = (
            list(inspect.signature(getattr(getattr(side, name), method)).parameters)
            for side in (nn, torch.nn)
        )
        assert ours == [each for each in theirs if each != "device"]
