"""Code that is emitted, compiled and cached without Numba."""

import ctypes

import numpy as np
import pytest
from llvmlite import ir

from tapes.devices.emitter import Function, Int, Mutable, loop, when
from tapes.devices.native import Library

emitted = []


def sum_odd_products(out: Int, count: Int, *, step: int) -> None:
    total = Mutable(Int.of(7))
    for i in loop(0, count):
        for j in loop(i, count, step):
            with when(i * j % 2 == 1):
                total.value += i * j
    total.value.store(out)


def emit(step):
    emitted.append(step)
    Function.define(module := ir.Module(), "sum", sum_odd_products, step=step)
    return module


def run(library, count):
    out = np.zeros(1, np.int64)
    call = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(library.address("sum"))
    call(out.ctypes.data, count)
    return out[0]


@pytest.mark.parametrize("count", [-1, 0, 1, 12])
def test_variables_pass_through_loops_and_branches(count):
    products = [i * j for i in range(count) for j in range(i, count, 3)]
    assert run(Library("sum", emit, 3), count) == 7 + sum(x for x in products if x % 2)


def test_code_is_emitted_once_for_each_argument(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    emitted.clear()
    results = [run(Library("sum", emit, step), 4) for step in (1, 3, 1, 3)]
    assert (emitted, results) == ([1, 3], [20, 17, 20, 17])


def test_python_cannot_branch_on_a_compiled_value():
    with pytest.raises(TypeError, match="when"):
        bool(Int.of(1))
