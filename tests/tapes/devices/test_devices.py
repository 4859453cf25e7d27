"""Tapes on a device, and the stand-in that plays one."""

import inspect
import pickle
import sys

import numpy as np
import pytest

from tapes import Weight, grad
from tapes.autodiff.passes import differentiate, evaluate
from tapes.devices import array_module, load_device, on_host, to_device, to_host
from tests import strict_array
from tests.strict_array import transfers
from tests.tapes.checking import cupy_or_skip


@pytest.fixture(params=["strict", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return load_device("tests.strict_array") if request.param == "strict" else cupy_or_skip()


def test_a_device_array_never_mixes_with_numpys(device):
    array = to_device(np.arange(3.0), device)
    assert array_module(1, np.ones(1), array) is device and not on_host(array)
    for mix in np.asarray, lambda x: x + np.ones(3), lambda x: np.ones(3) * x, lambda x: x + [1]:  # noqa: RUF005
        with pytest.raises(TypeError):
            mix(array)
    assert isinstance(array.sum(), device.ndarray) and isinstance(array[0], device.ndarray)
    assert float(array[device.asarray([4])][0]) == 1
    assert to_host(pickle.loads(pickle.dumps(array))).tolist() == [0, 1, 2]


def test_numpy_constants_are_uploaded(device):
    def function(x):
        joined = np.concatenate([np.ones(2) * x, [1.0], np.eye(2) @ x])
        return np.where(np.arange(5) > 0, joined, np.zeros(5))[[1, 3, 3]].sum() * (x > [0, 0]).sum()

    gradient = grad(function)(device.ones(2))
    assert array_module(gradient) is device and to_host(gradient).tolist() == [4, 2]


def test_an_index_out_of_range_is_raised_when_the_scope_ends(device):
    weight, ids, reached = Weight(device.ones((2, 3))), device.asarray([0, 3]), []

    def forward():
        total = weight[..., ids].sum()
        reached.append(True)
        return total

    for scope in differentiate, evaluate:
        with pytest.raises(IndexError, match=r"axis 1 of \(2, 3\), index 3 is out of range"):
            scope(forward, rng=None)
    with pytest.raises(IndexError, match="index 3"):
        forward()
    assert len(reached) == 2


def test_all_range_checks_of_a_pass_cost_one_transfer():
    weight, ids = Weight(strict_array.ones(3)), strict_array.asarray([0, 2])
    transfers.clear()
    differentiate(lambda: np.tanh(weight * 2).mean(), rng=None)
    assert not transfers
    differentiate(lambda: sum(weight[ids].sum() for _ in range(5)), rng=None)
    assert transfers == {"downloads": 1}


def test_a_missing_device_names_the_fix(monkeypatch):
    with pytest.raises(ValueError, match="'cpu' or 'cuda'"):
        load_device("gpu")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match="pip install"):
        load_device("cuda")


@pytest.mark.needs("cupy")
def test_a_missing_gpu_names_the_fix(monkeypatch):
    import cupy

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 0)
    with pytest.raises(RuntimeError, match="nvidia-smi"):
        load_device("cuda")


def parameters(function):
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Written in C, with no signature to compare.
        return []


@pytest.mark.needs("cupy")
def test_the_stand_in_offers_nothing_that_cupy_lacks():
    import cupy

    ufuncs = {name for name, found in vars(np).items() if isinstance(found, np.ufunc)}
    assert ufuncs - strict_array.MISSING_UFUNCS <= set(dir(cupy))
    assert set(strict_array.METHODS) <= set(dir(cupy.ndarray))
    assert set(strict_array.LINALG) <= set(dir(cupy.linalg))
    assert set(vars(strict_array.cuda.runtime)) <= set(dir(cupy.cuda.runtime))
    assert set(vars(strict_array.cuda)) <= set(dir(cupy.cuda))
    refused = strict_array.MISSING_ARGUMENTS
    for name in strict_array.FUNCTIONS:
        theirs = parameters(getattr(cupy, name))
        if theirs and theirs[-1].kind is not inspect.Parameter.VAR_KEYWORD:
            ours = {p.name for p in parameters(getattr(np, name))[1:]} - {"kwargs"}
            assert ours - refused["*"] - refused.get(name, set()) <= {p.name for p in theirs}, name
