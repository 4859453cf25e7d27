"""A resume says what differs, and a result stays that of the job that was trained."""

import functools
import json
import types
import warnings

import numpy as np
import pytest

from parameter_server import LocalSGD, optim
from tests.workers.jobs import rows, small_job, train_here
from workers.runs import identity

RATE = 0.0


def resume(run, before, after, steps=2):
    train_here(small_job(steps=1, **before()), run_dir=run)
    return train_here(small_job(steps=steps, **after()), run_dir=run, resume=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("cat", "cut"),
        (2**60, 2**60 + 1),
        (None, "None"),
        ({"tags": {"a", "b"}}, {"tags": {"a", "c"}}),
        (np.arange(5000), np.arange(5000) % 4999),
    ],
)
def test_another_object_in_a_column_is_refused(tmp_path, old, new):
    def data(value):
        return {"train": rows(100) | {"note": np.fromiter([object()] * 99 + [value], object)}}

    with pytest.raises(ValueError, match="training data: column 'note' was"):
        resume(tmp_path, lambda: data(old), lambda: data(new))
    train_here(small_job(steps=2, **data(old)), run_dir=tmp_path, resume=True)


class Decay:
    def __init__(self, rate):
        self._rate = rate

    def __call__(self, step):
        return self._rate

    def at(self, step):
        return self._rate


def reading_a_global(rate):
    def helper():
        return RATE

    globals()["RATE"] = rate
    return lambda step: helper()


def reading_settings(rate):
    settings = types.SimpleNamespace(rates={"base": rate, "other": np.random.random()})
    settings.unread = np.random.random()
    return lambda step: settings.rates["base"]


SCHEDULES = {
    "closure": lambda rate: lambda step: rate,
    "default": lambda rate: lambda step, rate=rate: rate,
    "partial": lambda rate: functools.partial(lambda step, rate: rate, rate=rate),
    "object": Decay,
    "method": lambda rate: Decay(rate).at,
    "cached": lambda rate: functools.cache(lambda step: rate),
    "global": reading_a_global,
    "settings": reading_settings,
    "inside a warm-up": lambda rate: optim.Warmup(lambda step: rate, 3),
    "around a cosine": lambda rate: lambda step, inner=optim.Cosine(rate, 9): inner(step),  # noqa: B008
}


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.slow
def test_another_value_in_a_schedule_is_named(tmp_path, kind):
    def job(rate):
        return {"optimizer": optim.chain(optim.L2(0.1), optim.Adam(SCHEDULES[kind](rate)))}

    with warnings.catch_warnings(action="error"):
        resume(tmp_path, lambda: job(0.01), lambda: job(0.01))
    with pytest.warns(UserWarning, match=r"optimizer.*lr: \S+ was 0\.01 and is now 0\.02\. "):
        train_here(small_job(steps=3, **job(0.02)), run_dir=tmp_path, resume=True)


def test_the_outer_schedule_is_compared_too(tmp_path):
    def job(rate):
        return {"mode": LocalSGD(1, optim.SGD(lambda step: rate))}

    with pytest.warns(UserWarning, match=r"mode\.outer\.lr: rate was 1 and is now 0\.5"):
        resume(tmp_path, lambda: job(1.0), lambda: job(0.5))


def test_a_built_in_schedules_length_may_follow_the_jobs(tmp_path):
    def job(steps):
        return {"optimizer": optim.Adam(optim.Cosine(0.01, steps))}

    with warnings.catch_warnings(action="error"):
        assert resume(tmp_path, lambda: job(1), lambda: job(2)).steps == 2
    with pytest.warns(UserWarning, match=r"lr\.steps was 2 and is now 9"):
        train_here(small_job(steps=2, **job(9)), run_dir=tmp_path, resume=True)


def test_a_run_without_details_resumes_in_silence_and_no_text_is_stored(tmp_path):
    token, data = "hush-hush", rows(100) | {"note": np.full(100, "a", object)}
    job = small_job(steps=1, train=data, optimizer=optim.SGD(lambda step: 0.1 * bool(token)))
    train_here(job, run_dir=tmp_path)
    text = (tmp_path / "run.json").read_text()
    assert token not in text
    settings = json.loads(text)
    del settings["details"]
    (tmp_path / "run.json").write_text(json.dumps(settings))
    job.steps = 2
    with warnings.catch_warnings(action="error"):
        assert train_here(job, run_dir=tmp_path, resume=True).steps == 2


def test_a_first_release_run_whose_gaps_now_read_differently_resumes(tmp_path):
    def job(ids, steps):
        return small_job(steps=steps, train=rows(100) | {"id": ids})

    ids = np.ma.array(2**60 + np.arange(100), mask=np.arange(100) == 3)
    train_here(job(ids.data, 1), run_dir=tmp_path)  # the hidden values, as that release read them
    settings = json.loads((tmp_path / "run.json").read_text())
    del settings["details"]
    (tmp_path / "run.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="training data was"):
        train_here(job(ids.data + 1, 2), run_dir=tmp_path, resume=True)
    with pytest.warns(UserWarning, match="missing values"):
        resumed = train_here(job(ids, 2), run_dir=tmp_path, resume=True)
    assert resumed.fingerprint == train_here(job(ids, 2)).fingerprint


@pytest.mark.parametrize("mode", ["r", "c"])
def test_only_a_sample_of_a_mapped_column_is_read(tmp_path, monkeypatch, mode):
    data, lengths = rows(2000), []
    np.save(tmp_path / "x.npy", data["x"])
    data["x"] = np.load(tmp_path / "x.npy", mmap_mode=mode)
    monkeypatch.setattr(identity, "checksum", lambda array, _: lengths.append(len(array)) or 0)
    train_here(small_job(steps=1, train=data))
    assert set(lengths) == {256}
