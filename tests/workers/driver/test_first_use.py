"""The line that says that kernels are being compiled."""

import time

import pytest

from tapes.devices import code_cache
from tests.workers.jobs import loss, small_job
from workers import train
from workers.driver import first_use


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(first_use, "_LOOK_SECONDS", 0.02)


@pytest.mark.parametrize(("progress", "is_cold", "lines"), [(1, 1, 1), (0, 1, 0), (1, 0, 0)])
@pytest.mark.slow
def test_a_cold_run_that_shows_progress_says_so_once(
    capsys, monkeypatch, tmp_path, progress, is_cold, lines
):
    def compiling_loss(model, batch):
        with code_cache.claim("entry") as code:
            time.sleep(0.3 * (code is None))
        return loss(model, batch)

    train(job := small_job(steps=1, micro_batches=1), workers=0, progress=False)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    if not is_cold:
        code_cache.write("entry", b"code")
    job.loss = compiling_loss
    train(job, workers=0, progress=bool(progress))
    assert capsys.readouterr().err.count(first_use.NOTICE) == lines
