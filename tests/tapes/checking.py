"""One checker for every op and layer: value, dtype and derivatives, on the host and on devices.

CASES = [Case("tanh", np.tanh, (2, 3), torch=lambda torch, x: torch.tanh(x))]

@pytest.mark.parametrize(("case", "check"), checks_of(CASES))
def test_case(case, check):
    check(case)
"""

import copy
import functools
import warnings

import numpy as np
import pytest

import tapes
from tapes.autodiff.passes import differentiate, evaluate
from tapes.devices import array_module, cuda, load_device, to_device, to_host
from tests import strict_array

TOLERANCES = {np.float32: {"rtol": 2e-4, "atol": 2e-5}, np.float64: {"rtol": 1e-9, "atol": 1e-10}}


class Case:
    """A function and its inputs.

    An input is a shape, for normal draws, or an array. Floating-point inputs are differentiated
    and the others are constants. `function` on plain arrays is the expected value, unless there is
    a `reference`. `torch(torch, *tensors)` is the same function in PyTorch. `smooth=False` marks
    a kink, where finite differences say nothing. `downloads` bounds a device's synchronisations:
    the one allowed by default is the range checks at the scope's end. `traceable=False` marks a
    shape that follows the values.
    """

    def __init__(
        self,
        name,
        function,
        *inputs,
        torch=None,
        reference=None,
        smooth=True,
        downloads=1,
        traceable=True,
    ):
        self.traceable = traceable
        self.name, self.function, self.torch = name, function, torch
        self.reference, self.smooth, self.downloads = reference or function, smooth, downloads
        rng = np.random.default_rng(0)
        self.inputs = [
            rng.standard_normal(x) if isinstance(x, tuple) else np.asarray(x) for x in inputs
        ]

    def __str__(self):
        return self.name

    def arrays(self, dtype):
        """Read-only copies of the inputs, so that any write to one fails."""
        return [read_only(x.astype(dtype if is_float(x) else x.dtype)) for x in self.inputs]


def is_float(array):
    return array.dtype.kind == "f"


def read_only(array):
    array.flags.writeable = False
    return array


def strided(array):
    """The same values, transposed in memory and with gaps between them."""
    view = np.empty((*array.shape[::-1], 2), array.dtype)[..., 0].T
    view[...] = array
    return read_only(view)


def joined(result):
    """A function's several results as one."""
    if isinstance(result, tapes.Mean):
        return result.total / result.count
    if isinstance(result, list | tuple):
        return np.concatenate([part.reshape(-1) for part in result])
    return result


def cotangent(shape, dtype):
    return np.asarray(np.random.default_rng(1).uniform(0.5, 1.5, shape), dtype)


def run(case, arrays, *, only=None, with_buffers=False):
    """The value and each input's gradient (None for a constant), on the arrays' own device."""
    module, values, weights = array_module(*arrays), [], {}
    for position, array in enumerate(arrays):
        if is_float(array) and only in (None, position):
            weights[position] = tapes.Weight(array)
            weights[position].data = array  # Keep its strides and its write protection.
    buffers = {w: module.full(w.shape, np.nan, w.dtype) for w in weights.values() if with_buffers}

    def forward():
        result = joined(case.function(*(weights.get(i, x) for i, x in enumerate(arrays))))
        values.append(tapes.stop_gradient(result))
        return np.sum(result * to_device(cotangent(result.shape, result.dtype), module))

    deltas = differentiate(forward, rng=lambda: np.random.default_rng(0), into=buffers).deltas
    gradients = [None] * len(arrays)
    for position, weight in weights.items():
        delta = deltas.get(weight, module.zeros(weight.shape, weight.dtype))
        assert array_module(delta) is module
        assert (delta.shape, delta.dtype) == (weight.shape, weight.dtype)
        gradients[position] = delta
    return values[0], gradients


def assert_close(actual, expected, dtype):
    actual, expected = to_host(actual), to_host(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, equal_nan=False, **TOLERANCES[dtype])


def assert_same_results(actual, expected, dtype):
    assert_close(actual[0], expected[0], dtype)
    for gradient, wanted in zip(actual[1], expected[1], strict=True):
        if gradient is not None:
            assert_close(gradient, wanted, dtype)


def check_on_host(case):
    """The value is NumPy's, the gradient is the slope, and neither depends on how inputs come."""
    arrays = case.arrays(np.float64)
    expected = run(case, arrays)
    assert_close(expected[0], joined(case.reference(*arrays)), np.float64)
    if case.smooth:
        tapes.gradcheck(lambda *inputs: joined(case.function(*inputs)), *arrays)

    single = run(case, case.arrays(np.float32))
    assert single[0].dtype == np.float32
    assert_same_results(single, expected, np.float32)
    assert_same_results(run(case, [strided(x) for x in arrays]), expected, np.float64)
    assert_same_results(run(case, arrays, with_buffers=True), expected, np.float64)
    for position in (i for i, x in enumerate(arrays) if is_float(x)):
        assert_same_results(run(case, arrays, only=position), expected, np.float64)

    plain = joined(case.function(*(tapes.Weight(x) if is_float(x) else x for x in arrays)))
    assert isinstance(plain, np.ndarray | np.generic), "outside a scope, results are plain"
    assert_close(plain, expected[0], np.float64)


def curved(case, arrays):
    """The case as a scalar function of a list of its floats, and that list.

    The result is squared, so that the deltas which the rules get depend on the inputs too.
    """
    module = array_module(*arrays)

    def function(floats):
        given = iter(floats)
        result = joined(case.function(*(next(given) if is_float(x) else x for x in arrays)))
        scale = to_device(cotangent(result.shape, result.dtype), module)
        return np.sum(scale * result * (1 + 0.1 * result))

    return function, [x for x in arrays if is_float(x)]


def directions_for(floats, seed):
    rng, module = np.random.default_rng(seed), array_module(*floats)
    return [to_device(rng.uniform(-1, 1, x.shape).astype(x.dtype), module) for x in floats]


def slope_along(function, directions):
    """The function's derivative in one direction, as a function that can be differentiated."""

    def slope(floats):
        pairs = zip(tapes.grad(function)(floats), directions, strict=True)
        return sum(np.sum(gradient * direction) for gradient, direction in pairs)

    return slope


def seeded(function, *arguments):
    return evaluate(lambda: function(*arguments), rng=lambda: np.random.default_rng(0))


def second_derivative(case, arrays):
    function, floats = curved(case, arrays)
    return seeded(tapes.grad(slope_along(function, directions_for(floats, 2))), floats)


def check_higher_derivatives(case):
    """The second and third derivatives are the slopes of the first and second."""
    function, floats = curved(case, case.arrays(np.float64))
    fused = seeded(tapes.grad(function), floats)
    decomposed = seeded(lambda: tapes.vjp(function, floats)[1](1.0)[0])
    for actual, expected in zip(decomposed, fused, strict=True):
        assert_close(actual, expected, np.float64)
    if not case.smooth:
        return
    for order in 2, 3:
        directions, step = directions_for(floats, order), 1e-6
        above, below = (
            seeded(
                tapes.grad(function), [x + h * d for x, d in zip(floats, directions, strict=True)]
            )
            for h in (step, -step)
        )
        function = slope_along(function, directions)
        found = seeded(tapes.grad(function), floats)
        for actual, high, low in zip(found, above, below, strict=True):
            np.testing.assert_allclose(actual, (high - low) / (2 * step), 1e-5, 1e-6, False)
        if order == 2:
            singles = second_derivative(case, case.arrays(np.float32))
            for single, double in zip(singles, found, strict=True):
                assert single.dtype == np.float32
                assert_roughly(single, double)


def assert_roughly(actual, expected):
    """To float32's precision, in a sum whose terms may cancel."""
    expected = to_host(expected)
    tolerance = 1e-3 * (1 + np.abs(expected).max(initial=0))
    np.testing.assert_allclose(to_host(actual), expected, 0, tolerance, False)


def check_recomputed(case):
    """A checkpoint changes no bit of the first or the second derivative."""
    arrays, again = case.arrays(np.float32), copy.copy(case)
    again.function = tapes.checkpoint(case.function)
    np.testing.assert_equal(run(again, arrays), run(case, arrays))
    if case.smooth:
        np.testing.assert_equal(second_derivative(again, arrays), second_derivative(case, arrays))


def check_compiled(case):
    """A replay has the eager bits, in evaluation and in first and second derivatives."""
    function, floats = curved(case, arrays := case.arrays(np.float32))
    weights = [tapes.Weight(x) if is_float(x) else x for x in arrays]
    calls = [(lambda *x: tapes.value_and_grad(curved(case, x)[0])(curved(case, x)[1]), arrays)]
    calls += [(lambda *x: joined(case.function(*x)), weights)]
    if case.smooth:
        calls += [(tapes.grad(slope_along(function, directions_for(floats, 2))), [floats])]
    for eager, arguments in calls:
        runs = []

        def counted(*arguments, eager=eager, runs=runs):
            runs.append(None)
            return eager(*arguments)

        compiled, expected = tapes.compile(counted), seeded(eager, *arguments)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(3):
                np.testing.assert_equal(seeded(compiled, *arguments), expected)
        messages = [str(each.message) for each in caught if "compiled" in str(each.message)]
        assert (len(runs), len(messages)) == (2, 0) or (messages and not case.traceable), messages


def check_against_torch(case):
    import torch

    arrays = case.arrays(np.float64)
    tensors = [torch.tensor(x, requires_grad=is_float(x)) for x in arrays]
    result = case.torch(torch, *tensors)
    if isinstance(result, list | tuple):
        result = torch.cat([part.reshape(-1) for part in result])
    result.backward(torch.tensor(cotangent(result.shape, np.float64)).to(result.dtype))
    gradients = [np.zeros(t.shape) if t.grad is None else t.grad.numpy() for t in tensors]
    assert_same_results(run(case, arrays), (result.detach().numpy(), gradients), np.float64)


def check_on_device(case, module):
    arrays = case.arrays(np.float32)
    expected = run(case, arrays)
    uploaded = [to_device(x, module) for x in arrays]
    strict_array.transfers.clear()
    actual = run(case, uploaded, with_buffers=True)
    assert strict_array.transfers["downloads"] <= case.downloads
    assert array_module(actual[0]) is module
    assert actual[0].dtype == np.float32
    assert_same_results(actual, expected, np.float32)
    for array, original in zip(uploaded, arrays, strict=True):
        np.testing.assert_array_equal(to_host(array), original)
    if case.smooth:
        pairs = zip(second_derivative(case, uploaded), second_derivative(case, arrays), strict=True)
        for on_device, on_host in pairs:
            assert_roughly(tapes.stop_gradient(on_device), on_host)


def check_on_strict_device(case):
    check_on_device(case, strict_array)


@functools.cache
def _cupy_or_reason():
    try:
        return load_device("cuda")
    except RuntimeError as error:
        return str(error)


def cupy_or_skip():
    cupy = _cupy_or_reason()
    if isinstance(cupy, str):
        pytest.skip(cupy)
    return cupy


def compile_with_nvrtc(kernels):
    """The PTX of some `tapes.devices.cuda.Kernels`. This needs no GPU."""
    from cupy_backends.cuda.libs import nvrtc

    try:
        nvrtc.getVersion()
    except (ImportError, RuntimeError):
        pytest.skip("needs NVRTC")
    program = nvrtc.createProgram(kernels.source, "kernels.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*cuda.OPTIONS, "-arch=compute_75"])
        return nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


def check_on_gpu(case):
    check_on_device(case, cupy_or_skip())


CHECKS = [
    pytest.param(check_on_host, id="host"),
    pytest.param(check_higher_derivatives, id="higher"),
    pytest.param(check_recomputed, id="recomputed"),
    pytest.param(check_compiled, id="compiled"),
    pytest.param(check_against_torch, id="torch", marks=pytest.mark.needs("torch")),
    pytest.param(check_on_strict_device, id="strict"),
    pytest.param(check_on_gpu, id="gpu", marks=pytest.mark.gpu),
]


def checks_of(cases, is_slow=lambda case, check: False):
    """Each case with each check that applies to it. `is_slow` is given a check's id."""
    return [
        pytest.param(
            case,
            *check.values,
            id=f"{check.id}-{case}",
            marks=[*check.marks, *[pytest.mark.slow] * is_slow(case, check.id)],
        )
        for case in cases
        for check in CHECKS
        if case.torch or check.id != "torch"
    ]
