import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.workers.inference.commands import predicted, scored, trained


def test_the_digits(tmp_path):
    run = trained("digits", tmp_path / "run")
    held_out = load_digits(as_frame=True).frame[::5]
    held_out.to_csv(data := tmp_path / "data.csv", index=False)
    accuracy = np.mean(predicted(run, data).prediction == held_out.target.to_numpy())
    assert accuracy >= 0.95
    assert scored(run)["accuracy"] == pytest.approx(accuracy)
    assert scored(run, data)["accuracy"] == pytest.approx(accuracy)
