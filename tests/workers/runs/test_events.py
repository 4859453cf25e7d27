import json
import math
import shutil
import struct
import sys

import pytest

from tests.workers.experiments.commands import tapefleet, write_job
from tests.workers.jobs import recoveries, simulate_crashes, small_job, train_here
from tests.workers.runs.test_mirror import URL, store  # noqa: F401
from workers import load, simulate, sweep
from workers.runs import events

event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")


def read(folder, tag="train/loss"):
    """The steps and values of a tag that TensorBoard shows."""
    data, points = b"".join(path.read_bytes() for path in sorted(folder.iterdir())), []
    while data:  # a length and its checksum, an event and its checksum
        (size,) = struct.unpack_from("<Q", data)
        event, data = event_pb2.Event.FromString(data[12 : 12 + size]), data[16 + size :]
        if event.session_log.status == event_pb2.SessionLog.START:
            points = [point for point in points if point[0] < event.step]
        points += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return points


def losses(result):
    return [(row["step"], pytest.approx(row["loss"])) for row in result.history]


def test_every_number_of_a_row_has_a_tag():
    row = {"loss": 1, "terms": {"kl": 2, "nan": None}, "lr": {"a.*": 3}, "grad_norm": 4}
    found = events.scalars(row)
    assert math.isnan(found.pop("terms/nan"))
    assert found == {"train/loss": 1, "terms/kl": 2, "lr/a.*": 3, "train/grad_norm": 4}
    assert events.scalars({"lr": 5}) == {"train/lr": 5}


def test_events_are_written_as_the_run_goes(tmp_path):
    folder, seen = tmp_path / "tensorboard", []

    def look(row):
        seen.append(row["step"] in dict(read(folder)))

    result = train_here(small_job(), run_dir=tmp_path, tensorboard=True, on_step=look)
    assert seen == [True] * 12 and read(folder) == losses(result)
    assert [step for step, _ in read(folder, "validation/accuracy")] == [3, 6, 9, 12]


def test_steps_that_a_rollback_undid_are_forgotten(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "_FILE_BYTES", 1000)
    job = small_job()
    crashed = simulate_crashes(job, workers=3)
    conditions = json.loads((crashed.run_dir / "run.json").read_text())["simulated"]
    result = simulate(job, run_dir=tmp_path, tensorboard=True, **conditions)
    assert any(each["steps_lost"] for each in recoveries(result))
    assert read(tmp_path / "tensorboard") == losses(result)
    assert read(tmp_path / "tensorboard", "simulated_time/seconds")
    assert len(list((tmp_path / "tensorboard").iterdir())) > 2


def test_a_resumed_run_has_every_step_once_in_a_store(store):  # noqa: F811
    for steps, is_on in (2, False), (2, True), (4, True), (5, False), (7, True):
        result = train_here(small_job(steps=steps), run_dir=URL, resume=True, tensorboard=is_on)
        assert not is_on or read(store.root / "run" / "tensorboard") == losses(result)


def test_a_resume_supersedes_the_steps_after_its_checkpoint(tmp_path):
    job, arguments = small_job(), {"run_dir": tmp_path, "tensorboard": True, "resume": True}
    train_here(job, checkpoint_every=4, on_step=lambda row: row["step"] < 6, **arguments)
    shutil.rmtree(max((tmp_path / "checkpoints").glob("step-*")))
    (first,) = (tmp_path / "tensorboard").iterdir()
    written, result = first.read_bytes(), train_here(job, **arguments)
    assert read(first.parent) == losses(result) and first.read_bytes() == written


def test_the_commands_write_the_same_events(tmp_path):
    job, run = write_job(tmp_path), tmp_path / "run"
    assert not tapefleet("train", job, "--workers", 0, "--run-dir", run, "--tensorboard").exit_code
    assert not tapefleet("resume", run, "--set", "steps=6").exit_code
    for _ in range(2):
        export = "--tensorboard", tmp_path / "export", "--output", tmp_path / "report.html"
        assert not tapefleet("report", run, *export).exit_code
    (exported,) = tmp_path.glob("export/run/*")
    assert read(run / "tensorboard") == read(exported.parent) == losses(load(run))
    assert load(run).steps == 6


def test_what_cannot_be_written_is_refused_at_once(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="needs a run_dir"):
        train_here(small_job(), tensorboard=True)
    with pytest.raises(TypeError, match="True or False"):
        train_here(small_job(), run_dir=tmp_path / "run", tensorboard="logs")
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match=r"tapefleet\[tensorboard\]"):
        train_here(small_job(), run_dir=tmp_path / "run", tensorboard=True)
    with pytest.raises(ImportError, match=r"tapefleet\[tensorboard\]"):
        sweep(small_job(), {"seed": [0]}, run_dir=tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()
