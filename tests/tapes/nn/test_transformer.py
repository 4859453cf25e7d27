"""Stacks of transformer layers: their initial values, and a whole one through the checker."""

import numpy as np
import pytest

from tapes import nn
from tests.tapes.checking import CHECKS
from tests.tapes.nn.layer_table.pairing import layer
from tests.tapes.nn.layer_table.sequences import FUTURE, PADDING


@pytest.mark.slow
@pytest.mark.parametrize("check", CHECKS)
def test_a_transformer(check):
    case = layer("Transformer", 4, 2, 1, 1, 2, 0.0, "gelu", batch_first=True)
    check(case((2, 3, 4), (2, 3, 4), FUTURE, FUTURE, FUTURE, PADDING, PADDING, PADDING))


def initial(model, seed):
    weights = nn.ModuleDict({"outer": model}).named_weights()
    return {name[len("outer.") :]: weight.initial(seed, name) for name, weight in weights.items()}


def test_a_stack_starts_from_clones_that_follow_the_seed():
    first, second = (
        initial(nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 3), seed)
        for seed in (1, 2)
    )
    name = "layers.{}.linear1.weight".format
    assert (first[name(0)] == first[name(2)]).all()
    assert (first[name(0)] != second[name(0)]).all()


def test_a_transformer_draws_each_matrix_anew_from_the_seed():
    first, again, second = (initial(nn.Transformer(4, 2, 2, 2, 8), seed) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    matrices = [x for start in (first, second) for x in start.values() if x.ndim == 2]
    assert len({x.item(0) for x in matrices}) == len(matrices)


def test_a_custom_stack_is_drawn_anew_too():
    block = nn.TransformerEncoderLayer(4, 2, 8)
    block.linear1.weight.data = np.ones((8, 4), np.float32)
    model = nn.Transformer(4, 2, 1, 1, 8, custom_encoder=nn.TransformerEncoder(block, 2))
    one, other = (initial(model, 0)[f"encoder.layers.{n}.linear1.weight"] for n in (0, 1))
    assert (one != other).all() and abs(one).max() < np.sqrt(6 / 12)
