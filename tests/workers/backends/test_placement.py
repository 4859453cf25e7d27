"""`threads` and `compile`, from `train` to the workers."""

import warnings

import pytest

from tapes.devices.threads import pool
from tests.workers import jobs
from tests.workers.jobs import simulate_crashes, small_job, train_here
from workers import train
from workers.backends import placement
from workers.backends.placement import Placement
from workers.models import model_for
from workers.worker import arithmetic, replica


@pytest.fixture(autouse=True)
def seven_cpus(monkeypatch):
    monkeypatch.setattr(placement, "available_cpus", lambda: 7)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("arguments", "reserved", "variable", "expected"),
    [
        ({"workers": 0}, None, "", 7),
        ({"workers": 2}, None, "", 3),
        ({"workers": (1, 3)}, None, "", 2),
        ({"workers": 9}, None, "0", 1),
        ({"workers": 2}, 16.0, "", 16),
        ({"workers": 2}, 0.5, "", 1),
        ({"workers": 0}, None, "4,2", 4),
        ({"workers": 2}, 16.0, "2", 2),
        ({"workers": 2, "threads": 12}, None, "2", 12),
    ],
)
def test_a_workers_threads(arguments, reserved, variable, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with arithmetic.one_thread():
        assert Placement.of(**arguments).worker_threads(reserved) == expected


def threads_as_metric(model, batch):
    from tapes.devices.threads import pool

    return {"threads": pool.wanted}


def test_a_run_in_this_process_sets_the_threads_and_puts_them_back():
    before = pool.wanted
    result = train_here(small_job(steps=1, metrics=threads_as_metric), threads=3)
    assert (result.metrics["threads"], pool.wanted) == (3, before)


@pytest.mark.usefixtures("ray_session")
@pytest.mark.slow
def test_actors_get_their_threads():
    job = small_job(steps=1, metrics=threads_as_metric)
    assert train(job, workers=2, progress=False).metrics["threads"] == 3


@pytest.mark.parametrize("name", ["threads", "compile"])
@pytest.mark.parametrize("value", [0, 1.5, "no"])
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} must be"):
        train_here(small_job(), **{name: value})


def test_only_workers_compile(monkeypatch):
    def recording(job, module, *, compile, on_eager):
        asked.append(compile)
        return model_for(job, module)

    asked = []
    monkeypatch.setattr(replica, "model_for", recording)
    train_here(small_job(steps=1), compile=True)
    assert asked == [False, True]


def test_each_reason_to_run_eagerly_is_given_once(monkeypatch):
    def untraceable(job, module, *, compile, on_eager):
        for message in ("line 3", "line 8", "line 3") if on_eager else ():
            on_eager(message)
        return model_for(job, module)

    def simulate(*arguments, **conditions):
        caught.clear()
        return real(*arguments, **conditions)

    real = jobs.simulate
    monkeypatch.setattr(jobs, "simulate", simulate)
    monkeypatch.setattr(replica, "model_for", untraceable)
    with warnings.catch_warnings(record=True, action="always") as caught:
        simulate_crashes(small_job(), workers=3)
    assert [str(each.message) for each in caught] == ["line 3", "line 8"]
