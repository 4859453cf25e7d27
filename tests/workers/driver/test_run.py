"""How a run begins and ends."""

from contextlib import contextmanager

import numpy as np
import pytest

from tests.workers.jobs import small_job, train_here
from workers import load
from workers.backends.in_process import InProcessBackend
from workers.driver.run import Launcher, run_job
from workers.driver.supervisor import Controls
from workers.runs import RunDirectory


@pytest.mark.parametrize("error", [KeyError("oops"), KeyboardInterrupt(), SystemExit(0)])
def test_when_on_step_raises_the_run_saves_and_then_raises(tmp_path, error):
    def fail(row):
        if row["step"] >= 4:
            raise error

    with pytest.raises(type(error)) as raised:
        train_here(small_job(), run_dir=tmp_path, on_step=fail)
    assert raised.value is error
    saved, heard = load(tmp_path), []
    assert saved.fingerprint == train_here(small_job(steps=saved.steps)).fingerprint
    result = train_here(small_job(), run_dir=tmp_path, resume=True, on_step=heard.append)
    assert heard[0]["step"] == saved.steps + 1 > 4
    assert result.fingerprint == train_here(small_job()).fingerprint


def test_a_backend_that_fails_as_it_closes_costs_no_weights(tmp_path):
    @contextmanager
    def dying(plan):
        yield InProcessBackend(plan, np)
        raise ConnectionError("Ray has died")

    with pytest.raises(ConnectionError, match=r"Ray has died\. Go on with train\(job, run_dir"):
        run_job(small_job(steps=2), Launcher(0, None, dying), Controls(), tmp_path)
    assert load(tmp_path).fingerprint == train_here(small_job(steps=2)).fingerprint
    assert RunDirectory(tmp_path).status()["state"] == "finished"
