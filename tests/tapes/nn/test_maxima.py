"""The max pool as one op gives the bits of its decomposition, which the checker's shapes take."""

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.kernels import plain_only
from tests.tapes.kernels.test_kernels import normal

POOLS = {
    "1-d": (nn.MaxPool1d(2, return_indices=True), (3, 15, 40)),
    "unbatched": (nn.MaxPool2d(2, 2, 1, 2, True), (21, 9, 11)),
    "bins": (nn.AdaptiveMaxPool2d((4, 3), True), (2, 39, 9, 10)),
    "bins of a line": (nn.AdaptiveMaxPool1d(3, True), (2, 3, 1000)),
    "bins of a volume": (nn.AdaptiveMaxPool3d((2, None, 3), True), (2, 7, 5, 4, 8)),
}


@pytest.mark.parametrize(("pool", "shape"), POOLS.values(), ids=POOLS)
@pytest.mark.filterwarnings("error::UserWarning", "ignore:invalid value")
def test_a_fused_pool_matches_the_plain_one_eagerly_and_compiled(pool, shape):
    x = normal(*shape).round()  # with ties
    x.flat[:50], x.flat[77] = -np.inf, np.nan
    delta = (normal(*pool(x)[0].shape) * 8).round()  # so that the sums are exact

    def results(x):
        return *pool(x), tapes.grad(lambda x: (pool(x)[0] * delta).sum())(x)

    with plain_only():
        expected = results(x)
    compiled = tapes.compile(results)
    for run in results, compiled, compiled, compiled:
        np.testing.assert_equal(run(x), expected)


@pytest.mark.parametrize(("pool", "shape"), POOLS.values(), ids=POOLS)
def test_a_fused_pool_has_a_second_derivative(pool, shape):
    x = normal(*shape)
    slope = tapes.grad(lambda x: (pool(x)[0] ** 2).sum())
    wins = tapes.grad(lambda x: pool(x)[0].sum())(x)
    np.testing.assert_array_equal(tapes.grad(lambda x: slope(x).sum())(x), 2 * wins)


@pytest.mark.parametrize("name", ["1-d", "bins", "bins of a volume"])
@pytest.mark.parametrize("part", [0, 1], ids=["maxima", "indices"])
@pytest.mark.needs("onnxruntime")
def test_a_fused_pool_is_exported(name, part, tmp_path):
    from tests.tapes.export import running

    pool, shape = POOLS[name]

    class Model(nn.Module):
        def forward(self, x):
            return pool(x)[part]

    path, x = running.exported(Model(), normal(*shape), tmp_path), normal(7, *shape[1:])
    running.assert_same(*running.run(path, x).values(), pool(x)[part])
