"""The values that `--set` takes."""

import pytest

from parameter_server import Async, LocalSGD, optim
from workers.runs.settings import parse_value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        ("-2", -2),
        ("false", False),
        ("None", None),
        ("relu", "relu"),
        ("data/a b.csv", "data/a b.csv"),
        ("'1'", "1"),
        ("(64, 32)", (64, 32)),
        ("Async(max_staleness=4)", Async(4)),
        ("LocalSGD(4, outer=optim.SGD(0.7))", LocalSGD(4, optim.SGD(0.7))),
    ],
)
def test_values_are_read(text, value):
    assert parse_value(text) == value
