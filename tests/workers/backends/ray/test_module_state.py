"""The globals of the user's own modules reach the workers."""

import importlib
import sys

import pytest

from tests.workers.jobs import train_here
from workers import train
from workers.backends.ray import pickling
from workers.runs import sources
from workers.system.process_state import environment

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.slow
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
    payload = pickling.pack(module.read, across_nodes=True)
    del sys.modules["own_paths"], sys.modules["own_lazy"]
    with environment({"OWN_FOLDER": "/node"}):
        assert payload.open()() == ("/node", {"at": "/node", "scale": 5}, 7, 2)


def test_only_the_modules_that_a_job_leads_to_are_sent(project):
    project(own_used="X = 1\ndef f(): return X", own_unused="Y = 2")
    used, _ = map(importlib.import_module, ("own_used", "own_unused"))
    assert set(pickling.pack(used.f).modules) == {"own_used"}
