"""Weights that step as one flat array end as they would have on their own."""

import numpy as np
import pytest

from parameter_server import optim
from parameter_server.optim.stepping import BLOCK
from parameter_server.storage.sharding import Layout, WeightSpec
from parameter_server.storage.weights import INDArrayWeights, ShardWeights
from tests.parameter_server.storage.test_weights import Averaging, snapshot

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)
SPECS = {
    "a.weight": WeightSpec((3, BLOCK + 5), SINGLE),
    "a.bias": WeightSpec((3,), SINGLE),
    "b.weight": WeightSpec((7, 11), SINGLE),
    "b.scale": WeightSpec((), SINGLE),
    "c.weight": WeightSpec((5,), DOUBLE),
}
CLIP = optim.ClipByGlobalNorm(0.5)


@pytest.mark.usefixtures("either_update")
@pytest.mark.parametrize("resting", [set(), {"a.bias"}])
@pytest.mark.parametrize(
    ("optimizer", "updates"),
    [
        (optim.Adam(0.1), 2),
        (optim.Adam(0.1, eps=0.0), 2),  # which turns the padding into NaN
        (optim.chain(CLIP, optim.SGD(0.1, momentum=0.9)), 2),
        (optim.groups({"a.*": optim.Adam(0.1), "*": optim.SGD(0.1)}), 3),
        (optim.chain(optim.Adam(0.1), CLIP), 5),
        (Averaging(), 5),
    ],
)
def test_flat_arrays_change_no_bit(optimizer, updates, resting):
    layout, rng = Layout(SPECS, {}, 1, split=False), np.random.default_rng(0)

    def filled():
        memory = np.zeros(layout.nbytes, np.uint8)
        for view in layout.views(memory).values():
            view[...] = rng.standard_normal(view.shape)
        return memory

    memory = filled()
    alone = INDArrayWeights(layout.views(memory.copy()), optimizer)
    flat = ShardWeights(layout.pieces[0], memory, {}, optimizer)
    assert len(flat.pieces(set())) == updates
    for step in range(4):
        deltas, apart = (filled(), filled()), resting if step == 1 else set()
        for weights, pieces in (alone, layout.pieces[0]), (flat, flat.pieces(apart)):
            touched = [each for each in pieces if each.name not in apart]
            weights.apply({each.name: list(map(each.of, deltas)) for each in touched}, 3, step)
        assert snapshot(flat) == snapshot(alone)


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.chain(optim.L1(0.1), optim.SGD(0.1)),
        optim.chain(optim.ClipByValue(1e-45), optim.SGD(1.0, maximize=True)),
        optim.Adam(0.1, amsgrad=True, weight_decay=0.1),
        optim.RMSprop(0.1, centered=True, momentum=0.5),
    ],
)
def test_a_small_piece_gets_the_bits_of_a_large_one_at_zeros_and_extremes(optimizer):
    values = np.array([0.0, -0.0, 1e-44, -1e-40, 1.0, -3e38], SINGLE)
    data, delta = (grid.ravel() for grid in np.meshgrid(values, values))
    outcomes = []
    for repeats in 1, 1000:
        weights = INDArrayWeights({"w": np.tile(data, repeats)}, optimizer)
        for step in range(2):
            weights.apply({"w": [np.tile(delta, repeats)]}, 1, step)
        found = weights["w"].data[: data.size]
        outcomes.append(np.where(np.isnan(found), np.nan, found).tobytes())
    assert outcomes[0] == outcomes[1]
