"""The job decides the weights; where its own code breaks that, the run says so."""

import importlib
import itertools
import os
import random
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import tapes
from parameter_server import LocalSGD, optim
from tests.workers.jobs import loss, rows, small_job, train_here
from workers import load, train
from workers.backends.ray import pickling
from workers.plan import Plan
from workers.runs import sources
from workers.system.process_state import environment
from workers.worker import arithmetic

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules of the user's own, which are forgotten after the test."""
    monkeypatch.syspath_prepend(tmp_path)
    names = [sources.JOB_MODULE]

    def write(**modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
            names.append(name)
        importlib.invalidate_caches()
        return tmp_path

    yield write
    for name in names:
        sys.modules.pop(name, None)


def globally_noisy_job():
    def transform(batch, _rng):
        return batch | {"x": batch["x"] + np.random.normal(size=batch["x"].shape).astype("f")}

    def noisy(model, batch):
        return loss(model, batch) * (1 + random.random() + np.random.rand())

    return small_job(transform=transform, loss=noisy, steps=6)


def test_the_state_of_the_users_modules_and_cached_helpers_reach_the_workers(project, ray_session):
    folder = project(
        own_config="""
            import threading
            SCALE, TABLE, LOCK, UNSET = 1.0, {"shift": 0.0}, threading.Lock(), object()
            class Options:
                class Inner:
                    power = 1
            """,
        own_late="FACTOR = 1.0",
        own_losses="""
            import own_config
            from own_config import TABLE, UNSET
            from tests.workers.jobs import loss
            def scaled(model, batch):
                from own_late import FACTOR
                assert UNSET is own_config.UNSET
                with own_config.LOCK:
                    value = loss(model, batch) * own_config.SCALE * FACTOR + TABLE["shift"]
                return value ** own_config.Options.Inner.power * own_config.ADDED(1)
            """,
        own_job="""
            import functools
            import own_config, own_late, own_losses
            from parameter_server import optim
            from tests.workers.jobs import small_job

            @functools.cache
            def halved(times):
                return 1.0 if times == 0 else halved(times - 1) / 2

            class Rate:
                @functools.cached_property
                def base(self):
                    return 0.01
                @functools.lru_cache(maxsize=4)
                def __call__(self, step):
                    return self.base * halved(step)

            def job():
                own_config.SCALE, own_late.FACTOR = 3.0, 0.5
                own_config.Options.Inner.power = 2
                own_config.TABLE["shift"] = 0.25
                own_config.ADDED = lambda x: x / 4
                loss = lambda model, batch: own_losses.scaled(model, batch) * halved(1)
                return small_job(loss=loss, optimizer=optim.SGD(Rate()), steps=4)
            """,
    )
    job = sources.build(sources.file_source(folder / "own_job.py"))
    assert train(job, workers=2, progress=False).fingerprint == train_here(job).fingerprint


def test_what_belongs_to_a_process_or_a_node_stays_its_own(project):
    project(
        own_lazy="""
            import sqlite3
            connection, is_open = None, False
            def query():
                global connection, is_open
                if not is_open:
                    connection, is_open = sqlite3.connect(":memory:"), True
                return connection.execute("select 7").fetchone()[0]
            """,
        own_paths="""
            import os, threading, types, own_lazy
            HERE, OUTPUT, HALF = os.environ["OWN_FOLDER"], "out", None
            SETTINGS = types.SimpleNamespace(lock=threading.Lock(), more={"at": HERE, "scale": 1})
            def read():
                return HERE, SETTINGS.more, own_lazy.query(), HALF(4)
            """,
    )
    with environment({"OWN_FOLDER": "/driver"}):
        module = importlib.import_module("own_paths")
    module.SETTINGS.more["scale"] = 5
    module.OUTPUT, module.HALF = "/driver/out", lambda x: x / 2
    module.read()
    crate = pickling.crate(module.read, across_nodes=True)
    del sys.modules["own_paths"], sys.modules["own_lazy"]
    with environment({"OWN_FOLDER": "/node"}):
        assert crate.open()() == ("/node", {"at": "/node", "scale": 5}, 7, 2)


def test_only_the_modules_that_a_job_leads_to_are_sent(project):
    project(own_used="X = 1\ndef f(): return X", own_unused="Y = 2")
    used, _ = map(importlib.import_module, ("own_used", "own_unused"))
    assert set(pickling.crate(used.f).modules) == {"own_used"}


def test_global_generators_are_seeded_on_workers_as_in_the_driver(ray_session):
    job = globally_noisy_job()
    there, here = train(job, workers=2, progress=False), train_here(job)
    assert (there.fingerprint, there.metrics) == (here.fingerprint, here.metrics)


def test_a_worker_that_finds_another_loss_is_reported(ray_session, monkeypatch):
    monkeypatch.setenv("SCALE_OF_THE_LOSS", "3")  # after Ray has started

    def scaled(model, batch):
        return loss(model, batch) * float(os.environ.get("SCALE_OF_THE_LOSS", 1))

    with pytest.warns(UserWarning, match="A worker found a loss of .* environment variable"):
        train(small_job(loss=scaled, steps=1), workers=1, progress=False)


def test_global_generators_give_each_slot_its_own_draws_and_are_put_back():
    drawn = {}

    def transform(batch, _rng):
        drawn[tuple(batch["row"])] = np.random.rand(), random.random()
        return batch

    def seed():
        np.random.seed(5)
        random.seed(5)
        np.random.normal()  # which leaves a spare one

    seed()
    expected = np.random.normal(size=3).tolist(), random.random()
    seed()
    train_here(small_job(transform=transform, steps=2))
    assert (np.random.normal(size=3).tolist(), random.random()) == expected
    assert len(set(drawn.values())) >= 12


def test_a_data_set_that_draws_from_a_global_generator_resumes(tmp_path):
    class Jittered:
        data = rows(100)

        def __len__(self):
            return 100

        def __getitem__(self, row):
            return {
                "x": self.data["x"][row] + np.float32(random.random()),
                "y": self.data["y"][row],
            }

    train_here(small_job(train=Jittered(), steps=2), run_dir=tmp_path)
    job = small_job(train=Jittered(), steps=4)
    assert train_here(job, run_dir=tmp_path, resume=True).fingerprint == train_here(job).fingerprint


def test_runs_in_two_threads_do_not_disturb_each_others_draws():
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(train_here, [globally_noisy_job(), globally_noisy_job()]))
    assert {each.fingerprint for each in results} == {train_here(globally_noisy_job()).fingerprint}


@pytest.mark.parametrize("generator", [np.random.default_rng(0), random.Random(0)])
@pytest.mark.parametrize("part", ["transform", "loss"])
def test_a_captured_generator_is_reported(generator, part):
    functions = {
        "transform": lambda batch, _rng: batch | {"x": batch["x"] * generator.random()},
        "loss": lambda model, batch: loss(model, batch) * generator.random(),
    }
    with pytest.warns(UserWarning, match=rf"job's {part}.*tapes\.rng\(\)"):
        train_here(small_job(steps=1, **{part: functions[part]}))


def test_so_is_one_that_seldom_changes_the_result():
    coin = np.random.default_rng(0)
    job = small_job(steps=1, transform=lambda batch, _: batch if coin.random() < 2 else {})
    with pytest.warns(UserWarning, match="transform draws from a generator of its own, coin"):
        train_here(job)


def test_state_between_calls_is_reported():
    calls = itertools.count(1)
    with pytest.warns(UserWarning, match="loss or model gave two results"):
        train_here(small_job(steps=1, loss=lambda model, batch: loss(model, batch) * next(calls)))


@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_on_step_cannot_freeze_or_thaw_a_layer(frozen_at_first):
    job = small_job(steps=8)
    job.model[0].freeze(frozen_at_first)
    expected = train_here(job).fingerprint
    with pytest.warns(UserWarning, match="on_step changed whether '0.weight' is frozen"):
        result = train_here(job, on_step=lambda row: job.model[0].freeze(not frozen_at_first))
    assert result.fingerprint == expected


def test_a_working_model_may_write_to_its_own_arrays():
    job = small_job()
    job.model[0].scratch = np.zeros(1 << 16)
    job.model[0].scratch.flags.writeable = False  # as it arrives in an actor
    Plan(job, 1, None, 0).working_model()[0].scratch += 1
    assert not job.model[0].scratch.any()


def test_on_step_may_change_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_here(small_job(steps=3), run_dir="run", on_step=lambda row: os.chdir("/"))
    assert load(tmp_path / "run").steps == 3


def test_the_jobs_own_streams_and_harmless_side_effects_are_not_reported():
    seen = []

    def noting(model, batch):
        seen.append(len(batch["y"]))
        return loss(model, batch) * tapes.rng().random()

    job = small_job(loss=noting, transform=lambda b, rng: b | {"x": b["x"] * rng.random()}, steps=2)
    assert train_here(job, on_step=lambda row: seen.clear()).steps == 2


@pytest.mark.parametrize("mode", [{}, {"mode": LocalSGD(2)}])
@pytest.mark.parametrize("kind", ["attribute", "closure"])
def test_on_step_cannot_change_a_schedule_on_one_placement_only(kind, mode):
    class Schedule:
        rate = 0.1

        def __call__(self, step):
            return self.rate

    held = Schedule()
    schedule = held if kind == "attribute" else lambda step: held.rate
    job = small_job(optimizer=optim.SGD(schedule), steps=8, **mode)
    expected = train_here(job).fingerprint
    with pytest.warns(UserWarning, match="on_step changed optimizer.*rate"):
        result = train_here(job, on_step=lambda row: setattr(held, "rate", 0.0))
    assert result.fingerprint == expected


def test_on_step_cannot_change_a_global_that_a_schedule_reads(project):
    project(own_rates="RATE = 0.1\ndef rate(step): return RATE")
    rates = importlib.import_module("own_rates")
    job = small_job(optimizer=optim.SGD(rates.rate), steps=8)
    expected = train_here(job).fingerprint
    with pytest.warns(UserWarning, match="on_step changed optimizer.*RATE"):
        result = train_here(job, on_step=lambda row: setattr(rates, "RATE", 0.0))
    assert result.fingerprint == expected


def test_attributes_that_a_schedule_does_not_read_may_change():
    class Trainer:
        def __init__(self):
            self.losses, self.base = [], 0.1

        def scaled(self):
            return self.base

        def rate(self, step):
            return self.scaled()

    trainer = Trainer()
    job = small_job(optimizer=optim.SGD(trainer.rate), steps=3)
    train_here(job, on_step=lambda row: trainer.losses.append(row["loss"]))
    with pytest.warns(UserWarning, match="on_step changed optimizer.*base"):
        train_here(job, on_step=lambda row: setattr(trainer, "base", 0.2))


def test_on_step_changing_what_the_loss_reads_is_reported():
    settings = {"weight": 1.0}
    job = small_job(loss=lambda model, batch: loss(model, batch) * settings["weight"], steps=3)
    with pytest.warns(UserWarning, match="loss or transform reads changed"):
        train_here(job, on_step=lambda row: settings.update(weight=0.5))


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


def test_validation_without_a_column_that_only_the_loss_reads():
    def weighted(model, batch):
        return loss(model, batch) * batch["weight"].mean()

    data = rows(100) | {"weight": np.ones(100, np.float32)}
    with pytest.warns(UserWarning, match="lacks the column 'weight'.*only the metrics"):
        result = train_here(small_job(loss=weighted, train=data, steps=2))
    assert result.metrics == {"accuracy": train_here(small_job(steps=2)).metrics["accuracy"]}
    with pytest.raises(KeyError, match=r"column 'weight'.*has only \['x', 'y', 'row'\]"):
        train_here(small_job(loss=weighted, train=data, metrics=None))
