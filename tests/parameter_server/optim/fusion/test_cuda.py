"""The generated CUDA code: it compiles, computes what the rules do, and agrees on a device."""

import numpy as np
import pytest

from parameter_server import optim
from parameter_server.compression import Half, LowRank, TopK
from parameter_server.optim.fusion import cuda
from parameter_server.optim.fusion.tracing import trace
from parameter_server.storage.weights import INDArrayWeights
from tapes.core.semigroups import SparseRows
from tapes.devices import load_device, to_host
from tests import cuda_emulator, strict_array
from tests.tapes.checking import compile_with_nvrtc

LINKS = [  # between them, every rule and every operation
    optim.L1(0.1),
    optim.L2(0.1),
    optim.ClipByValue(0.7),
    optim.Adagrad(0.5, maximize=True),
    optim.RMSprop(0.5, momentum=0.5, centered=True),
    optim.SGD(0.5, 0.9, nesterov=True),
    optim.AdamW(0.1, eps=0.1, amsgrad=True),
]


def trace_of_all_links():
    links = []
    for link in LINKS:
        state = link.init(np.zeros(1))
        counters = {"steps": state.pop("steps")} if "steps" in state else {}
        links.append((link, list(state), counters))
    return trace(links, 3.0, 0)


@pytest.mark.parametrize("kind", "fd")
@pytest.mark.needs("cupy")
def test_the_kernels_compile_with_nvrtc(kind):
    assert "sqrt" in compile_with_nvrtc(cuda.update_kernels(trace_of_all_links().program, kind))
    assert "add.f64" in compile_with_nvrtc(cuda.squares_kernels(kind))


@pytest.mark.needs("cupy")
def test_the_emulated_kernels_compute_the_plain_chain(monkeypatch):
    cuda_emulator.take_over(monkeypatch)
    traced, reference, ids = trace_of_all_links(), optim.chain(*LINKS), np.array([1, 2, 5])
    a, b, weight = np.random.default_rng(0).standard_normal((3, 7, 401))
    state = reference.init(weight)
    expected = [weight - reference.update((a + b) / 3, state, weight, 0)]
    expected += [value for value in state.values() if np.ndim(value)]
    start = np.stack([weight, *[np.zeros_like(weight)] * (len(expected) - 1)])
    dense, sparse, squares = start.copy(), start.copy(), np.zeros(2)
    cuda.update(traced, [a, b], list(dense), None)
    np.testing.assert_allclose(dense, expected, rtol=1e-11)
    cuda.update(traced, [(a + b)[ids]], list(sparse), ids)
    start[:, ids] = dense[:, ids]
    np.testing.assert_array_equal(sparse, start)
    cuda.add_squares([a, b], squares, 1)
    np.testing.assert_allclose(squares, [0, np.square(a + b).sum()])


@pytest.fixture(params=["tests.strict_array", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    try:
        return load_device(request.param)
    except RuntimeError as error:
        pytest.skip(str(error))


def test_steps_on_a_device_agree_with_the_host(device):
    def run(module):
        rng = np.random.default_rng(0)

        def draw(*shape):
            return module.asarray(rng.standard_normal(shape))

        clip = optim.ClipByGlobalNorm(1.0)
        optimizer = optim.chain(clip, optim.Adam(0.1), clip, *LINKS)
        weights = INDArrayWeights({"w": draw(9, 7), "s": draw(), "t": draw(9, 2)}, optimizer)
        for step in range(5):
            rows = SparseRows(np.array([step, 7]), draw(2, 2))
            weights.apply({"w": [draw(9, 7), draw(9, 7)], "s": [draw()], "t": rows}, 3, step)
        return np.concatenate([to_host(weight.data).ravel() for weight in weights.values()])

    np.testing.assert_allclose(run(device), run(np), atol=1e-9)


@pytest.mark.parametrize("compressor", [Half(), Half("bfloat16"), TopK(0.2), LowRank(2)])
def test_compressors_on_a_device_agree_with_the_host(device, compressor):
    def run(delta):
        payload = compressor.encode(delta, compressor.init(delta))
        return to_host(compressor.decode(payload, delta.shape, delta.dtype))

    delta = np.random.default_rng(0).standard_normal((12, 20), np.float32).round(1)
    np.testing.assert_allclose(run(device.asarray(delta)), run(delta), atol=1e-4)


def test_a_step_on_a_device_downloads_once_and_counts_on_the_host():
    arrays = {name: strict_array.ones((3, 4), np.float32) for name in "abc"}
    weights = INDArrayWeights(arrays, optim.chain(optim.ClipByGlobalNorm(1.0), optim.Adam()))
    deltas = {name: [array.copy()] for name, array in arrays.items()}
    strict_array.transfers.clear()
    weights.apply(deltas, 2, 0)
    assert strict_array.transfers == {"downloads": 1}
    assert type(weights["a"].state["adam.steps"]) is np.ndarray
    deltas["b"][0][1, 1] = np.inf
    assert not next(weights.stepping(deltas, 2, 1)).finite
