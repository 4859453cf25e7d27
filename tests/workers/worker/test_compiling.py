"""`train(compile=True)` gives the eager run's bits."""

import warnings

import numpy as np
import pytest

import tapes
from parameter_server import LocalSGD, optim
from parameter_server.compression import TopK
from tapes import nn
from tests.workers.jobs import column, loss, rows, small_job, train_here


class Everything(nn.Module):
    def __init__(self, sparse):
        self.table, self.bags = nn.Embedding(100, 4, sparse=sparse), nn.EmbeddingBag(100, 6)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, 0.1, batch_first=True)
        self.hidden, self.norm, self.out = nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Linear(16, 3)

    def forward(self, batch):
        ids = np.stack([batch["row"], batch["row"] // 2, batch["row"] % 7], axis=1)
        is_padding = (ids % 3 == 0) & (np.arange(3) > 0)
        tokens = self.encoder(self.table(ids), src_key_padding_mask=is_padding)
        x = batch["x"] + self.bags(ids)
        if self.training:
            x = x + 0.1 * tapes.rng().standard_normal(x.shape, np.float32)
        return self.out(self.norm(nn.relu(self.hidden(np.hstack([x, tokens.mean(axis=1)])))))


def everything(calls, sparse=True, **changes):
    def loss(model, batch):
        calls.append(None)
        return nn.cross_entropy(model(batch), batch["y"], ignore_index=2)

    def metrics(model, batch):
        logits = model(batch)
        return {"accuracy": nn.accuracy(logits, batch["y"]), "top": tapes.Collect(np.max, logits)}

    settings = {"optimizer": optim.Adagrad(0.05), "epochs": 12, "micro_batches": 2} | changes
    return small_job(model=Everything(sparse), loss=loss, metrics=metrics, **settings)


def outcome(result):
    return result.fingerprint, column(result, "loss"), column(result, "validation")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batches": 5},
        {"sparse": False, "mode": LocalSGD(2)},
        {"sparse": False, "compression": TopK(0.5)},
    ],
    ids=str,
)
@pytest.mark.slow
def test_every_kind_of_layer_and_a_short_last_batch_are_replayed(changes):
    eager_calls, calls = [], []
    expected = train_here(everything(eager_calls, **changes))
    assert outcome(train_here(everything(calls, **changes), compile=True)) == outcome(expected)
    assert any(column(expected, "validation"))
    assert len(calls) < len(eager_calls) / 3


def branching(model, batch):
    value = loss(model, batch)
    return value if value.item() > 1 else 2 * value


def test_a_loss_that_reads_a_value_warns_once_and_trains_as_it_would_eagerly():
    job = small_job(loss=branching, validation=None)
    with pytest.warns(UserWarning, match=r"test_compiling.py:\d+ reads .*item") as caught:
        assert outcome(train_here(job, compile=True)) == outcome(train_here(job))
    assert len(caught) == 1


def test_bad_data_raises_the_eager_error():
    data = rows(96)
    data["x"][90] = 1e3

    def loss(model, batch):
        return nn.cross_entropy(model(batch["x"]), batch["y"] + (batch["x"][:, 0] > 99) * 5)

    job = small_job(loss=loss, train=data, shuffle=False, validation=None)
    with pytest.raises(IndexError, match="out of range for 3 classes"):
        train_here(job, compile=True)


@pytest.mark.slow
def test_workers_on_ray_replay_the_same_bits(ray_session):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*eagerly")
        found = train_here(everything([]), workers=2, compile=True)
    assert outcome(found) == outcome(train_here(everything([])))
