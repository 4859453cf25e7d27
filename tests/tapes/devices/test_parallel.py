import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tapes.devices.jit import kernel
from tapes.devices.parallel import parallel_for
from tapes.devices.threads import pool, usable_cpus, using_threads


@kernel
def _mark(first, last, visits, starts, room):
    scratch = np.empty(room if first else 1, np.uint8)
    scratch[0] = 1
    for i in range(first, last):
        visits[i] += scratch[0]
        starts[i] = first


@kernel
def _visit(count, grain, room):
    visits, starts = np.zeros(count, np.int64), np.zeros(count, np.int64)
    parallel_for(_mark, count, grain, (visits, starts, room))
    return visits, starts


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize(("count", "grain"), [(0, 1), (1, 1), (5, 1), (100, 40), (1000, 0)])
def test_every_index_is_visited_once_in_ranges_of_at_least_the_grain(threads, count, grain):
    with using_threads(threads):
        for _ in range(200):
            visits, starts = _visit(count, grain, 1)
            assert (visits == 1).all()
    lengths = np.unique(starts, return_counts=True)[1]
    assert len(lengths) == min(threads, count // max(grain, 1))
    assert (lengths >= grain).all()


def test_kernels_make_do_with_the_threads_that_the_system_gives(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with using_threads(7), monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        pool.resize(200)
        visits, starts = _visit(1000, 1, 1)
    assert (visits == 1).all() and 7 <= len(set(starts)) < 200


@pytest.mark.slow
def test_far_more_threads_than_cpus_still_finish_and_exit():
    program = f"""
import runpy
found = runpy.run_path({__file__!r})
with found["using_threads"](64):
    assert all((found["_visit"](640, 1, 1)[0] == 1).all() for _ in range(300))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_helpers_sleep_when_idle_and_wake_again():
    with using_threads(3):
        for _ in range(3):
            assert (_visit(99, 1, 1)[0] == 1).all()
            time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.15


def test_python_threads_may_call_kernels_at_once():
    with using_threads(3), ThreadPoolExecutor(4) as callers:
        results = callers.map(lambda _: _visit(5000, 1, 1)[0], range(400))
        assert all((visits == 1).all() for visits in results)


def test_a_failed_allocation_in_any_range_is_raised():
    with using_threads(2):
        with pytest.raises(MemoryError):
            _visit(10, 1, 1 << 60)
        assert (_visit(10, 1, 1)[0] == 1).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_computes_without_its_parents_helpers():
    with using_threads(3):
        _visit(99, 1, 1)
        if not (child := os.fork()):
            os._exit(int((_visit(99, 1, 1)[0] != 1).any()))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(("value", "limit"), [("1", 1), ("1,4", 1), ("0", None), ("many", None)])
def test_omp_num_threads_limits_the_default(monkeypatch, value, limit):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    unlimited = usable_cpus()
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert usable_cpus() == (limit or unlimited)
