"""`Job(collate=...)`: batches made by the user's function from rows of unequal length."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from parameter_server import optim
from tapes import nn
from tests.workers.jobs import assert_close, loss, simulate_crashes, train_here
from workers import Job
from workers.data.collating import collated, dataset_for
from workers.inference.predictions import predictions
from workers.readers import Ragged, from_rows
from workers.worker.evaluation import evaluate

TOKENS = [[1 + (row + at) % 8 for at in range(1 + row % 4)] for row in range(20)]
COLUMNS = {"x": TOKENS, "y": [row % 3 for row in range(20)]}
PAIRS = list(zip(*COLUMNS.values(), strict=True))
ROWS = [{"x": x, "y": y} for x, y in PAIRS]


class Indexable:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index]


def pad(rows):
    width = max(len(row["x"]) for row in rows)
    x = [np.pad(row["x"], (0, width - len(row["x"]))) for row in rows]
    return {"x": x, "y": [row["y"] for row in rows]}


def job_on(data, collate=pad, **changes):
    model = nn.Sequential(nn.EmbeddingBag(9, 4, mode="sum", padding_idx=0), nn.Linear(4, 3))
    settings = {"batch_size": 8, "micro_batches": 3, "epochs": 3, "shuffle": False} | changes
    functions = {"loss": loss, "collate": collate, "optimizer": optim.SGD(0.1)}
    return Job(model=model, train=data, validation=data, **functions | settings)


@pytest.fixture(scope="module")
def expected():
    return train_here(job_on(ROWS))


def test_it_trains_as_rows_that_were_padded_beforehand_do(expected):
    padded = train_here(job_on(pad(ROWS), collate=None))
    assert_close(expected.weights, padded.weights, 1e-6)
    assert expected.metrics == pytest.approx(padded.metrics)


@pytest.mark.parametrize("data", [COLUMNS, Indexable(), from_rows(PAIRS), pa.table(COLUMNS)])
def test_any_data_comes_as_rows(data, expected):
    assert train_here(job_on(data)).fingerprint == expected.fingerprint


def test_a_stream_comes_as_rows(expected, tmp_path):
    pq.write_table(pa.table(COLUMNS), tmp_path / "rows.parquet", row_group_size=7)
    assert train_here(job_on(tmp_path)).fingerprint == expected.fingerprint


@pytest.mark.needs("torch")
def test_a_pytorch_data_sets_rows_come_as_they_are():
    import torch

    data = torch.utils.data.Subset([(torch.tensor(x), y) for x, y in PAIRS], range(20))

    def collate(rows):
        return {"x": torch.nn.utils.rnn.pad_sequence([x for x, _ in rows], batch_first=True)}

    batch = collated(dataset_for(data, collate)[np.array([1, 0])], collate)
    assert batch["x"].tolist() == [[2, 3], [1, 0]]


def test_a_batch_may_be_written_to_and_hold_lists():
    own = Ragged(np.arange(3), np.arange(2))
    batch = collated({"x": np.zeros(2)}, lambda rows: {"tags": own})
    batch["tags"].values[:] = 7
    assert own.values.tolist() == [0, 1, 2]


def test_one_that_draws_keeps_its_bits_when_compiled_and_through_crashes():
    def masking(rows):
        batch = pad(rows)
        return batch | {"x": batch["x"] * (np.random.random(np.shape(batch["x"])) < 0.8)}

    job = job_on(ROWS, masking, shuffle=True)
    results = train_here(job), train_here(job, compile=True), simulate_crashes(job, workers=3)
    assert len({result.fingerprint for result in results}) == 1


def test_evaluation_and_prediction_collate(expected):
    job = replace(job_on(ROWS), predict=lambda model, batch: {"logits": model(batch["x"])})
    assert evaluate(job, expected.model, ROWS) == pytest.approx(expected.metrics)
    found = [each["logits"] for each in predictions(job, expected.model, dataset_for(ROWS, pad))]
    np.testing.assert_allclose(np.vstack(found), expected.model(np.array(pad(ROWS)["x"])), 1e-5)


def test_a_resume_notices_other_rows(tmp_path):
    train_here(job_on(ROWS, epochs=1), run_dir=tmp_path)
    with pytest.raises(ValueError, match="not the job that was trained"):
        train_here(job_on(ROWS[::-1]), run_dir=tmp_path, resume=True)


@pytest.mark.parametrize(
    ("data", "collate", "message"),
    [
        (ROWS, "pad", "collate must be a function"),
        (ROWS, tuple, "collate must return named arrays"),
        (ROWS, lambda rows: {"x": [row["x"] for row in rows]}, "'x' differ in shape"),
        ([], pad, "no rows"),
    ],
)
def test_mistakes_are_refused_before_the_run(data, collate, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        train_here(job_on(data, collate), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_plain_pair_of_arrays_is_not_stacked():
    batch = dataset_for(ROWS, len)[np.arange(2)]
    with pytest.raises(TypeError, match=r"'ids'.*Ragged"):
        collated(batch, lambda rows: {"ids": (np.array([5, 6]), np.array([0, 1]))})
