"""BLAS computes on one thread during a run, and gets its threads back afterwards."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from workers.worker import arithmetic

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_blas_that_is_loaded_in_mid_run_has_one_thread():
    script = """
        from threadpoolctl import threadpool_info
        from tests.workers.jobs import loss, small_job, train_here

        def counts():
            return [each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"]

        def late(model, batch):
            if 99 not in batch["row"] and 60 in batch["row"]:
                import scipy.linalg
                during.append(counts())
            return loss(model, batch)

        (before,), during = counts(), []
        train_here(small_job(loss=late, shuffle=False, steps=2))
        assert during == [[1, 1]], during
        assert counts() == [before, before], counts()
        """
    two = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, env=two, cwd=Path(__file__).parents[3], check=True)


def test_blas_stays_on_one_thread_until_the_last_of_two_runs_ends():
    def counts():
        return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}

    entered, may_leave = threading.Event(), threading.Event()

    def other_run():
        with arithmetic.one_thread():
            entered.set()
            may_leave.wait()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as thread:
        before, other = counts(), thread.submit(other_run)
        entered.wait()
        with arithmetic.one_thread():
            may_leave.set()
            other.result()
            assert counts() == {1}
        assert counts() == before


def test_accelerate_is_pinned_and_released(monkeypatch):
    class Accelerate:
        threading = 0

        def BLASGetThreading(self):
            return self.threading

        def BLASSetThreading(self, threading):
            self.threading = threading

    accelerate = Accelerate()
    monkeypatch.setattr(arithmetic, "_accelerate", lambda: accelerate)
    with arithmetic.one_thread():
        assert (accelerate.threading, os.environ["VECLIB_MAXIMUM_THREADS"]) == (1, "1")
    assert accelerate.threading == 0
    assert arithmetic.ACTOR_VARIABLES["VECLIB_MAXIMUM_THREADS"] == "1"
