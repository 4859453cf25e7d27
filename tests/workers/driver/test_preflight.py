"""Bad input is refused, with its cause, before anything starts or is written."""

import threading

import numpy as np
import pytest

from parameter_server import Async, LocalSGD, compression, optim
from tapes import nn
from tests.workers.jobs import loss, rows, small_job, train_here
from workers import Best, simulate, train


@pytest.fixture(autouse=True)
def nothing_starts(monkeypatch):
    def fail(*_):
        pytest.fail("the run was started")

    monkeypatch.setattr("workers.driver.run._supervise", fail)


def labelled(label):
    data = rows(100)
    data["y"][77] = label
    return data


def locked_model():
    model = nn.Linear(6, 3)
    model.lock = threading.Lock()
    return model


def looking_up(ids, table_rows=10, **changes):
    model = nn.Sequential(nn.Embedding(table_rows, 3, sparse=True))
    data = {"x": np.array([1] * 60 + ids), "y": np.zeros(60 + len(ids), int)}
    return {"model": model, "train": data, "validation": None, "shuffle": False, **changes}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda model, batch: model(batch["x"])}, r"scalar.*\(8, 3\)"),
        ({"loss": lambda model, batch: None}, "None"),
        ({"loss": lambda model, batch: batch["x"].mean()}, "touches no trainable weight"),
        ({"loss": lambda model, batch: loss(model, batch).item()}, "touches no trainable weight"),
        ({"model": nn.Linear(6, 3).freeze()}, "no trainable weight"),
        ({"model": nn.Linear(5, 3)}, "5"),
        ({"model": locked_model()}, "model cannot be pickled.*lock"),
        ({"train": labelled(3)}, "label 3"),
        ({"train": labelled(-1)}, "label -1"),
        ({"validation": labelled(3)}, "label 3"),
        ({"metrics": lambda model, batch: 1.0}, "named values"),
        ({"metrics": lambda model, batch: {"hits": batch["y"]}}, "metric 'hits'"),
        ({"transform": lambda batch, rng: None}, "transform must return the batch"),
        ({"best": Best("acuracy")}, r"'acuracy', but the metrics are \['loss', 'accuracy'\]"),
        ({"optimizer": optim.groups({"0.*": optim.SGD(1)})}, r"3\.weight"),
        ({"mode": Async(), "compression": compression.TopK(0.1)}, "cannot be used with Async"),
        (looking_up([-1]), r"'0\.weight'.*id -1"),
        (looking_up([10]), r"'0\.weight'.*id 10"),
        (looking_up([1.5]), r"'0\.weight'.*not an integer"),
        (looking_up([], mode=LocalSGD(2)), r"'0\.weight' needs mode=Sync"),
        (looking_up([], 10**13), r"do not fit.*GB.*'0\.weight', 360,000\.0 GB"),
    ],
)
def test_a_job_that_cannot_run(tmp_path, changes, message):
    with pytest.raises((TypeError, ValueError, IndexError, MemoryError), match=message):
        train_here(small_job(**changes), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"workers": -1}, "workers must be at least 0"),
        ({"workers": 1.5}, "whole number"),
        ({"workers": (3, 2)}, "most workers must be at least 3"),
        ({"servers": 0}, "servers must be at least 1"),
        ({"device": "tpu"}, "tpu"),
        ({"transport": "udp"}, "'auto', 'tcp' or 'ray'"),
        ({"address": "auto"}, "cannot be given an address"),
        ({"resume": True}, "needs the run_dir"),
        ({"on_step": 3}, "on_step must be a function"),
        ({"checkpoint_every": 0}, "checkpoint_every must be at least 1"),
        ({"slot_timeout": 0}, "positive number of seconds"),
        ({"worker_resources": {"CPU": -1}}, "worker_resources"),
        ({"run_dir": __file__}, "is a file"),
    ],
)
def test_arguments_that_make_no_sense(arguments, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        train_here(small_job(), **arguments)


def test_fields_are_checked_again_after_assignment():
    job = small_job()
    job.steps = 5
    with pytest.raises(ValueError, match="not both"):
        simulate(job, workers=1)


def test_the_job_function_is_not_the_job():
    with pytest.raises(TypeError, match=r"train\(job\(\)\)"):
        train(small_job, workers=0)
