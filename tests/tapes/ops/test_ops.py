"""Every op, through the one checker."""

import numpy as np
import pytest

import tapes
from tapes.core.dispatch import OPS
from tests.tapes.checking import check_on_gpu, checks_of, run
from tests.tapes.ops import composed_table, op_table, special_table
from tests.tapes.ops.op_table import CASES

# These take long to trace, and most are made of the others. By default, every tenth is traced.
LONG = {
    case.name
    for family in (*op_table.MIXING, composed_table.arrays, special_table.special)
    for number, case in enumerate(family())
    if number % 10
}


def is_slow(case, check):
    return case.name in LONG and check in ("compiled", "recomputed")


@pytest.mark.parametrize(("case", "check"), checks_of(CASES, is_slow))
def test_op(case, check):
    if check is check_on_gpu and case.name.startswith("special-host"):
        with pytest.raises(NotImplementedError, match=r"CuPy has no scipy\.special\.jv"):
            check(case)
    else:
        check(case)


def test_the_table_reaches_every_differentiable_op(monkeypatch):
    wanted = {op for op in OPS.values() if op.__module__ != "tapes.ops.constants"}
    reached = set()

    class Watched(dict):
        def get(self, function):
            reached.add(super().get(function))
            return super().get(function)

    monkeypatch.setattr("tapes.core.dispatch.OPS", Watched(OPS))
    for case in CASES:
        run(case, case.arrays(np.float64))
    assert [f for f, op in OPS.items() if op in wanted - reached] == []


@pytest.mark.parametrize("exponent", [-3, -2, -1.5, -1, -0.5, 0.5, 1.5, 2, 3, 4])
def test_a_simple_float32_power_is_that_of_float64(exponent):
    x = np.linspace(0.1, 9, 50)
    value, pullback = tapes.vjp(lambda t: t**exponent, x.astype(np.float32))
    np.testing.assert_allclose(value, x**exponent, 1e-6)
    np.testing.assert_allclose(pullback(np.ones(50))[0], exponent * x ** (exponent - 1), 1e-6)
