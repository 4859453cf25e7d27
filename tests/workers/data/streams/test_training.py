"""Jobs that train on a stream."""

import shutil

import numpy as np
import pytest

from parameter_server import optim
from tapes import nn
from tests.workers.data.streams.logs import write, write_parts
from tests.workers.jobs import rows, small_job
from workers import Job, train
from workers.data.datasets import as_dataset
from workers.plan import Plan
from workers.readers import stream

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def logs(tmp_path):
    return write_parts(tmp_path / "logs", rows(400), 5, 60)


def run(job, workers=0, **options):
    return train(job, workers=workers, progress=False, **options)


def test_a_stream_trains_and_validates_as_its_rows_do_in_memory(logs, tmp_path):
    held_out = write_parts(tmp_path / "held-out", rows(131, seed=1), 2)
    job = small_job(train=logs, validation=str(held_out / "*.parquet"), epochs=1)
    source = Plan(job, 1, 1, 1).batches
    order = np.concatenate([source.rows(step, 0) for step in range(source.steps_per_epoch)])
    in_order = {name: column[order] for name, column in rows(400).items()}
    streamed = run(job)
    held = run(small_job(train=in_order, validation=rows(131, seed=1), shuffle=False, epochs=1))
    assert (streamed.fingerprint, streamed.metrics) == (held.fingerprint, held.metrics)


def test_a_run_resumes_in_an_epoch_from_a_copy_of_its_files(logs, tmp_path):
    run(small_job(train=logs, steps=5), run_dir=tmp_path / "run")
    job = small_job(train=shutil.copytree(logs, tmp_path / "copy"), steps=12)
    shutil.rmtree(logs)
    assert run(job, run_dir=tmp_path / "run", resume=True).fingerprint == run(job).fingerprint


def test_a_refused_resume_names_the_files(logs, tmp_path):
    run(small_job(train=logs, steps=1), run_dir=tmp_path / "run")
    (logs / "part.0.parquet").rename(logs / "part.5.parquet")
    shutil.copy(logs / "part.1.parquet", logs / "part.2.parquet")
    with pytest.raises(ValueError, match="cannot be resumed") as caught:
        run(small_job(train=logs, steps=2), run_dir=tmp_path / "run", resume=True)
    caught.match(r"part\.0\.parquet was 80 rows.* and is now absent")
    caught.match(r"part\.2\.parquet was 80 rows.* and is now 80 rows")
    caught.match(r"part\.5\.parquet was absent")
    assert "part.1" not in str(caught.value)


def bags_job(data):
    def loss(model, batch):
        return nn.mse_loss(model(*batch["tags"])[:, 0], batch["y"])

    settings = {"optimizer": optim.SGD(0.5), "batch_size": 20, "micro_batches": 2, "epochs": 12}
    model = nn.EmbeddingBag(5, 1, mode="sum", sparse=True)
    return Job(model=model, loss=loss, train=data, validation=data, **settings)


@pytest.fixture
def bags(tmp_path):
    """The target is the sum of a row's tags."""
    rng = np.random.default_rng(0)
    tags = [rng.integers(5, size=count).tolist() for count in rng.integers(4, size=120)]
    write(tmp_path / "bags" / "a.parquet", {"tags": tags, "y": np.float32(list(map(sum, tags)))})
    return tmp_path / "bags"


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_bag_takes_a_column_of_lists(bags, in_memory):
    data = as_dataset(stream(bags)[np.arange(120)]) if in_memory else bags
    np.testing.assert_allclose(run(bags_job(data)).weights["weight"][:, 0], range(5), atol=0.01)


@pytest.mark.slow
def test_workers_on_ray_reach_the_same_bits(logs, bags, ray_session):
    for job in small_job(train=logs, validation=logs, epochs=3), bags_job(bags):
        alone, together = run(job), run(job, workers=2, compile=True)
        assert (together.fingerprint, together.metrics) == (alone.fingerprint, alone.metrics)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_file_that_vanishes_stops_the_run_until_it_is_back(tmp_path, workers):
    logs = write_parts(tmp_path / "logs", rows(6000), 3)  # more than a cache holds
    path, hidden = logs / "part.1.parquet", tmp_path / "hidden"

    def hide(row):
        if row["step"] == 2:
            path.rename(hidden)

    job = small_job(train=logs, epochs=3, batch_size=96, micro_batches=2)
    with pytest.raises(FileNotFoundError, match=r"part\.1\.parquet has vanished"):
        run(job, workers, run_dir=tmp_path / "run", on_step=hide)
    hidden.rename(path)
    assert run(job, run_dir=tmp_path / "run", resume=True).fingerprint == run(job).fingerprint
