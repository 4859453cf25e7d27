"""A run directory's path, and its run.json."""

from pathlib import Path

import pytest

from tests.workers.jobs import small_job, train_here
from tests.workers.runs.files import tapefleet
from workers import load, simulate, sweep


@pytest.mark.parametrize("key", ["job", "steps", "fingerprint", "weights_step"])
def test_a_run_json_that_lacks_a_key_is_called_damaged(tmp_path, key):
    train_here(small_job(steps=1), run_dir=tmp_path)
    path = tmp_path / "run.json"
    path.write_text(path.read_text().replace(f'"{key}"', '"other"'))
    with pytest.raises(ValueError, match=f"run.json is damaged: it lacks '{key}'"):
        train_here(small_job(steps=2), run_dir=tmp_path, resume=True)


@pytest.mark.parametrize("url", ["s4://bucket/run", Path("nowhere://bucket")])
def test_a_url_of_an_unknown_kind_is_refused_everywhere(tmp_path, monkeypatch, url):
    run = train_here(job := small_job(steps=1))
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: train_here(job, run_dir=url, resume=True),
        lambda: simulate(job, workers=1, run_dir=url),
        lambda: sweep(job, {"seed": [0]}, run_dir=url, workers=0),
        lambda: load(url),
        lambda: tapefleet("train", "digits", "--workers", 0, "--run-dir", url),
        lambda: tapefleet("sweep", "digits", "--workers", 0, "--set", "seed=0", "--run-dir", url),
        *(lambda name=name: tapefleet(name, url) for name in ("resume", "status", "report")),
        lambda: tapefleet("report", run.run_dir, "--output", f"{url}/page.html"),
        lambda: tapefleet("report", run.run_dir, "--tensorboard", url),
        lambda: tapefleet("export", run.run_dir, "--output", f"{url}/weights.npz"),
    ):
        with pytest.raises(ValueError, match=r"://.* is a URL"):
            call()
    assert not list(tmp_path.iterdir())


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    result = train_here(job := small_job(steps=1), run_dir="~/x")
    assert result.run_dir == home / "x"
    assert load("~/x").fingerprint == result.fingerprint
    sweep(job, {"seed": [0]}, run_dir="~/sweep", workers=0)
    tapefleet("train", "digits", "--workers", 0, "--set", "steps=1", "--run-dir=~/y")
    tapefleet("resume", "~/y", "--set", "steps=2")
    assert "step 2 of 2" in tapefleet("status", "~/y")
    tapefleet("export", "~/y", "--output=~/y.npz")
    tapefleet("report", "~/x", "~/y", "--output=~/page.html")
    written = {path.name for path in home.glob("[!.]*")}  # Matplotlib makes hidden folders
    assert written == {"x", "sweep", "y", "y.npz", "page.html"}
    assert list(tmp_path.iterdir()) == [home]
