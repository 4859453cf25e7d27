"""`RowWiseAdagrad` against its definition."""

import numpy as np
import pytest

from parameter_server import optim
from parameter_server.storage.weights import INDArrayWeights
from tapes.core.semigroups import SparseRows

LINKS = {  # the second takes the kernel too, and the third the rule's own `update`
    "alone": lambda rule: rule,
    "last": lambda rule: optim.chain(optim.ClipByValue(100), rule),
    "first": lambda rule: optim.chain(rule, optim.ClipByValue(100)),
}


@pytest.mark.parametrize("chain", LINKS.values(), ids=LINKS)
@pytest.mark.parametrize("shape", [(), (5,), (37, 17), (3, 2, 4), (0, 3)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("d", 1e-12), ("f", 1e-5), ("e", 2e-2)])
def test_each_row_has_one_sum_of_mean_squares(chain, shape, dtype, tolerance):
    rng = np.random.default_rng(0)
    data = np.array(rng.standard_normal(shape), dtype)
    expected, sums = data.astype(float), np.zeros(shape[:1] + (1,) * (len(shape) - 1))
    rule = optim.RowWiseAdagrad(lambda step: 0.1 / (1 + step), eps=0.01)
    weights = INDArrayWeights({"w": data}, chain(rule))
    for step in range(5):
        parts = [np.array(rng.standard_normal(shape), dtype) for _ in "ab"]
        delta = sum(part.astype(float) for part in parts) / 3
        sums += np.mean(delta**2, tuple(range(1, len(shape))), keepdims=True)
        expected -= 0.1 / (1 + step) * delta / (np.sqrt(sums) + 0.01)
        weights.apply({"w": parts}, 3, step)
    np.testing.assert_allclose(data, expected, 0, tolerance)
    state = weights["w"].state["rowwiseadagrad.sum_square"]
    np.testing.assert_allclose(state, sums.reshape(shape[:1]), tolerance)


@pytest.mark.parametrize("chain", LINKS.values(), ids=LINKS)
def test_some_rows_get_the_bits_of_a_dense_delta_that_is_zero_elsewhere(chain):
    rng, arrays = np.random.default_rng(0), {name: np.ones((99, 7), "f") for name in "ab"}
    weights = INDArrayWeights(arrays, chain(optim.RowWiseAdagrad(0.1)))
    for step, count in enumerate([40, 0, 3]):
        ids = np.sort(rng.permutation(99)[:count])
        delta = SparseRows(ids, rng.standard_normal((count, 7), "f"))
        weights.apply({"a": delta, "b": delta.to_dense(99)}, 2, step)
    assert np.array_equal(arrays["a"], arrays["b"]) and (arrays["a"] != 1).any()


def test_a_bad_setting_is_named():
    with pytest.raises(ValueError, match="eps"):
        optim.RowWiseAdagrad(eps=-1)
