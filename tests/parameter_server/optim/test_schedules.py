"""Learning-rate schedules."""

import math

import pytest

from parameter_server import optim


def test_schedules():
    cosine = optim.Cosine(1.0, 4, final=0.2)
    assert [cosine(step) for step in (0, 2, 4, 9)] == pytest.approx([1, 0.6, 0.2, 0.2])
    assert cosine(1) == pytest.approx(0.2 + 0.4 * (1 + math.sqrt(0.5)))
    assert list(map(optim.StepDecay(8, 2, 0.5), range(5))) == [8, 8, 4, 4, 2]
    assert list(map(optim.Warmup(1.0, 4), range(6))) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert list(map(optim.Warmup(cosine, 2), (0, 1, 2, 4))) == pytest.approx([0.5, 1, 1, 0.6])
