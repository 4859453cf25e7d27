"""Real actors that die, freeze and hang."""

import os
import signal
import time

import psutil
import pytest

from parameter_server import LocalSGD, compression
from scripts import chaos, tcp_faults
from scripts.chaos import Fault
from tests.workers.jobs import FreezingOnArrival, loss, small_job
from workers import train
from workers.driver import watchdog
from workers.runs import RunDirectory

pytestmark = [pytest.mark.usefixtures("ray_session"), pytest.mark.slow]


def clean_fingerprint(**changes):
    return train(small_job(**changes), workers=0, progress=False).fingerprint


def in_an_actor(action, *, row=None, once=None):
    """The usual loss, but an actor that meets `row` calls `action`: only the first, with `once`."""
    driver = os.getpid()

    def sabotaged(model, batch):
        if os.getpid() != driver and model.training and row in batch["row"]:
            try:
                if once:
                    once.touch(exist_ok=False)
            except FileExistsError:
                pass
            else:
                action()
        return loss(model, batch)

    return sabotaged


def causes(result):
    return [each["cause"] for each in RunDirectory(result.run_dir).status()["recoveries"]]


@pytest.mark.parametrize(
    ("transport", "faults"),
    [
        ("auto", [Fault("worker", signal.SIGKILL), Fault("server", signal.SIGSTOP)]),
        ("ray", [Fault("server", signal.SIGKILL), Fault("worker", signal.SIGSTOP)]),
        ("tcp", [*tcp_faults.available(), Fault("server", signal.SIGKILL)]),
        pytest.param("auto", chaos.FAULTS, marks=pytest.mark.timeout(900)),
    ],
)
def test_chaos_ends_with_the_clean_fingerprint(transport, faults):
    assert [each.fault for each in chaos.disturb(transport, faults, seed=1)] == faults


def test_chaos_on_a_stream_into_dynamic_tables_ends_with_the_clean_fingerprint():
    faults = [Fault(target, signal.SIGKILL) for target in ("worker", "server", "driver")]
    assert [each.fault for each in chaos.disturb("auto", faults, 1, "clicks")] == faults


def test_a_worker_that_is_stopped_in_mid_step_and_wakes_later_changes_nothing(tmp_path):
    frozen, seen = tmp_path / "frozen", []

    def freeze():
        frozen.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)

    def thaw(row):
        if row["step"] == 30:
            process = psutil.Process(int(frozen.read_text()))
            seen.append(process.status())
            process.resume()

    job = small_job(steps=90, loss=in_an_actor(freeze, row=7, once=frozen))
    result = train(job, workers=2, on_step=thaw, progress=False)
    assert seen == [psutil.STATUS_STOPPED]  # so the run had gone on without it
    assert result.fingerprint == clean_fingerprint(steps=90)


def test_a_worker_that_hangs_is_replaced_once_another_has_its_slot(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "SILENT_SECONDS", 0.5)
    run = RunDirectory(tmp_path / "run")
    job = small_job(steps=10**6, loss=in_an_actor(signal.pause, row=7, once=tmp_path / "hung"))
    result = train(
        job,
        workers=2,
        run_dir=run.path,
        on_step=lambda row: not run.status()["recoveries"],
        progress=False,
    )
    assert "which another worker finished" in causes(result)[0]
    assert result.fingerprint == clean_fingerprint(steps=result.steps)


def test_a_slow_step_is_not_a_failure(tmp_path):
    slow = in_an_actor(lambda: time.sleep(7), row=7, once=tmp_path / "slept")
    result = train(small_job(loss=slow), workers=1, progress=False)
    assert causes(result) == []
    assert result.fingerprint == clean_fingerprint()


def test_slot_timeout_replaces_the_only_worker(tmp_path):
    job = small_job(loss=in_an_actor(signal.pause, row=7, once=tmp_path / "hung"))
    result = train(job, workers=1, slot_timeout=0.5, progress=False)
    assert "outlasted slot_timeout" in causes(result)[0]
    assert result.fingerprint == clean_fingerprint()


def test_compiling_does_not_count_towards_slot_timeout():
    def compile_for_a_while():
        import numba

        started = time.monotonic()
        while time.monotonic() - started < 3:
            numba.njit(lambda x: (x * 2).sum()).compile("float32(float32[:])")

    job = small_job(loss=in_an_actor(compile_for_a_while, row=7), shuffle=False, steps=1)
    assert causes(train(job, workers=1, slot_timeout=0.3, progress=False)) == []


def test_an_actor_that_freezes_as_it_starts_is_replaced(tmp_path):
    job = small_job(loss=FreezingOnArrival(tmp_path / "frozen"))
    assert train(job, workers=2, progress=False).fingerprint == clean_fingerprint()
    assert (tmp_path / "frozen").exists()


def test_a_slot_that_kills_every_worker_is_named():
    job = small_job(shuffle=False, loss=in_an_actor(lambda: os._exit(1), row=48 + 17))
    with pytest.raises(RuntimeError, match="step 2, slot 2 killed every worker"):
        train(job, workers=3, progress=False)


def test_slot_state_that_dies_with_its_worker_is_recomputed(tmp_path):
    changes = {"steps": 24, "mode": LocalSGD(4), "compression": compression.TopK(0.2)}
    job = small_job(loss=in_an_actor(lambda: os._exit(1), row=7, once=tmp_path / "died"), **changes)
    result = train(job, workers=2, checkpoint_every=4, progress=False)
    assert causes(result)[0].endswith("died")
    assert result.fingerprint == clean_fingerprint(**changes)


def test_a_leader_that_dies_in_mid_update_is_restarted_without_a_run_directory(tmp_path):
    class Descent:
        """Kills its server in step 7, once."""

        def __init__(self, driver):
            self._driver = driver

        def init(self, weight):
            return {}

        def update(self, delta, state, weight, step):
            if step == 6 and os.getpid() != self._driver and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return 0.1 * delta

    optimizer = Descent(os.getpid())
    result = train(small_job(optimizer=optimizer), workers=2, checkpoint_every=4, progress=False)
    assert causes(result) == ["server-0 died"]
    assert [row["step"] for row in result.history] == list(range(1, 13))
    assert result.fingerprint == clean_fingerprint(optimizer=optimizer)
