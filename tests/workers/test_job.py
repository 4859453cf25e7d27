"""A `Job` refuses settings that make no sense."""

import numpy as np
import pytest

from parameter_server import Async, compression, optim
from tests.workers.jobs import rows, small_job
from workers import Best


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"x": np.zeros((3, 6)), "y": np.zeros(2)}}, "'x' has 3, 'y' has 2"),
        ({"train": rows(0)}, "no rows"),
        ({"validation": rows(0)}, "Job's `validation`"),
        ({"train": np.zeros(3)}, "mapping of name to array"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 8.0}, "batch_size must be a whole number"),
        ({"epochs": True}, "epochs must be a whole number"),
        ({"epochs": None}, "either epochs or steps"),
        ({"epochs": 1, "steps": 1}, "either epochs or steps"),
        ({"seed": -1}, "seed must be at least 0"),
        ({"micro_batches": 49}, "a slot needs a row"),
        ({"validate_every": 0}, "validate_every must be at least 1"),
        ({"validation": None, "best": Best()}, "best needs validation"),
        ({"best": "loss"}, "must be a Best"),
        ({"on_nonfinite": "ignore"}, "'stop' or 'skip'"),
        ({"shuffle": "no"}, "True or False"),
        ({"model": lambda x: x}, "model must be"),
        ({"loss": None}, "loss must be a function"),
        ({"optimizer": optim.Adam}, "Adam"),
        ({"mode": Async}, "mode must be"),
        ({"compression": compression.Half}, "compression must be"),
    ],
)
def test_a_job_that_makes_no_sense(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        small_job(**changes)
