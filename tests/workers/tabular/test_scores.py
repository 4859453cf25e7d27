import runpy
from pathlib import Path

import pytest
from sklearn import datasets

pytestmark = pytest.mark.slow

BENCHMARK = Path(__file__).parents[3] / "scripts" / "benchmarks" / "tables.py"


@pytest.mark.parametrize("name", ["breast_cancer", "diabetes"])
def test_the_defaults_keep_up_with_scikit_learn(name, tmp_path):
    frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
    score_both = runpy.run_path(str(BENCHMARK))["score_both"]
    ours, theirs = score_both(frame, name == "diabetes", 0, tmp_path)
    assert ours >= theirs - 0.03
