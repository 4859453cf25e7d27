"""PyTorch modules on a GPU, whose memory CuPy holds."""

import numpy as np
import pytest

import tapes
from parameter_server import LocalSGD, compression
from tests.tapes.checking import cupy_or_skip
from tests.workers.jobs import column, rows, train_here
from tests.workers.pytorch.modules import between, job_of, loss, metrics, nn, noisy_job, torch
from tests.workers.pytorch.test_against_pytorch import every_module
from tests.workers.pytorch.test_runs import Frozen
from workers import readers, train

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def exact_gpu(monkeypatch):
    cupy_or_skip()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


def assert_as_on_the_cpu(job, tolerance=2e-4, **where):
    found = train(job, device="cuda", progress=False, **{"workers": 0} | where)
    expected = train_here(job)
    np.testing.assert_allclose(column(found, "loss"), column(expected, "loss"), atol=tolerance)
    assert found.metrics == pytest.approx(expected.metrics, abs=tolerance)
    states = (each.model.state_dict() for each in (found, expected))
    torch.testing.assert_close(*states, rtol=0, atol=tolerance)


def normed():
    return between(nn.BatchNorm1d(8))


@every_module
def test_a_module_trains_as_on_the_cpu(make):
    assert_as_on_the_cpu(job_of(make, validation=rows(10), validate_every=2))


@pytest.mark.parametrize(
    "changes", [{}, {"mode": LocalSGD(2)}, {"compression": compression.Half()}], ids=str
)
def test_batch_norm_trains_as_on_the_cpu(changes):
    assert_as_on_the_cpu(job_of(normed, validation=rows(31), **changes), tolerance=1e-3)


def test_frozen_bfloat16_trains_as_on_the_cpu():
    assert_as_on_the_cpu(job_of(lambda: between(Frozen())), tolerance=2e-2)


def test_every_kind_of_column_and_metric_reaches_the_gpu_and_comes_back():
    def scores(model, batch):
        assert batch["ids"].values.device == batch["x"].device and batch["text"][0] == "a"
        logits = model(batch["x"])
        return metrics(model, batch) | {
            "mean": tapes.Mean(logits.sum(), (batch["y"] > 0).sum()),
            "median": tapes.Collect(np.median, logits[:, 0]),
            "auc": tapes.metrics.auc(logits[:, 1], batch["y"] == 1),
        }

    more = {"ids": readers.Ragged(np.arange(31), np.arange(31)), "text": ["a"] * 31}
    assert_as_on_the_cpu(job_of(validation=rows(31) | more, metrics=scores))


def test_weights_lie_in_cupys_memory_and_a_module_on_the_gpu_stays_as_it_was():
    def looking(model, batch):
        weight = model[0].weight
        is_borrowed = weight.is_cuda and not weight.untyped_storage().resizable()
        return {"loss": loss(model, batch), "borrowed": is_borrowed}

    job = job_of(lambda: between().cuda(), loss=looking)
    before = job.model[0].weight.clone()
    assert train_here(job, device="cuda").history[-1]["terms"] == {"borrowed": 1}
    assert torch.equal(job.model[0].weight, before)


def test_dropout_follows_the_slot_and_leaves_the_users_generator_alone(tmp_path):
    train_here(noisy_job(steps=3), device="cuda", run_dir=tmp_path)
    torch.cuda.manual_seed(5)
    state = torch.cuda.get_rng_state()
    resumed = train_here(noisy_job(), device="cuda", run_dir=tmp_path, resume=True)
    assert torch.equal(state, torch.cuda.get_rng_state())
    torch.cuda.manual_seed(6)
    assert resumed.fingerprint == train_here(noisy_job(), device="cuda").fingerprint


@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize("workers", [1, 2])
def test_ray_workers_train_as_the_cpu_does_and_draw_as_the_driver_does(workers):
    where = {"workers": workers, "worker_resources": {"GPU": 0.5}}
    assert_as_on_the_cpu(job_of(normed, validation=rows(31)), **where)
    found = train(noisy_job(), device="cuda", progress=False, **where)
    expected = train_here(noisy_job(), device="cuda")
    np.testing.assert_allclose(column(found, "loss"), column(expected, "loss"), atol=1e-3)
