"""Tapes keep their share of the functions that HIPS autograd differentiates."""

import pytest

from scripts.benchmarks import reach


@pytest.mark.needs("autograd")
def test_only_functions_that_never_hand_over_their_arguments_are_missing():
    working, missing = reach.survey()
    assert len(working) >= 157
    others = "scipy.stats", "scipy.linalg", "scipy.signal", "scipy.integrate"
    names = {paths[0].split(".")[-1] for paths in missing if not paths[0].startswith(others)}
    assert names == {"array", "full", "logsumexp", "multigammaln", "polygamma"}
