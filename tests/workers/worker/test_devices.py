"""Whole runs on a device: on the strict stand-in everywhere, and on a GPU where there is one."""

import gc
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import tapes
from parameter_server import Async, LocalSGD, compression, optim
from tapes import nn
from tapes.devices import load_device
from tests import strict_array
from tests.tapes.checking import cupy_or_skip
from tests.workers.jobs import loss, rows, small_job
from workers import train
from workers.backends import in_process
from workers.worker import prefetch
from workers.worker.worker_io import WorkerIO

STAND_IN = "tests.strict_array"


@pytest.fixture(params=[STAND_IN, pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        cupy_or_skip()
    return request.param


class Scaled(nn.Module):
    """A frozen layer, batch norm, and a NumPy constant in `forward`."""

    def __init__(self):
        self.first, self.norm = nn.Linear(6, 8).freeze(), nn.BatchNorm1d(8)
        self.last, self.scale = nn.Linear(8, 3), np.linspace(1, 2, 8, dtype=np.float32)

    def forward(self, x):
        return self.last(np.tanh(self.norm(self.first(x)) * self.scale))


class Lookup(nn.Module):
    def __init__(self):
        self.table, self.head = nn.Embedding(40, 6, padding_idx=3, sparse=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(x + self.table((abs(x) * 9).astype(np.int64) % 40).mean(axis=1))


class Keyed(nn.Module):
    def __init__(self):
        self.table, self.head = nn.DynamicEmbedding(6, std=1, min_count=2), nn.Linear(6, 3)
        self.bags = nn.DynamicEmbeddingBag(6, std=1)

    def forward(self, x):
        ids = (x * 9).astype(np.int64)
        pooled = self.bags(ids.ravel(), np.arange(len(x)) * 6)
        return self.head(x + self.table(ids).mean(axis=1) + pooled)


def jitter(batch, rng):
    batch["x"] += rng.normal(0, 0.1, batch["x"].shape).astype(np.float32)
    return batch


def every_kind_of_metric(model, batch):
    scores = model(batch["x"]) * np.array([1, 2, 3], np.float32)
    return {
        "number": (scores.argmax(axis=1) == batch["y"]).mean(),
        "mean": tapes.Mean(scores.sum(), (batch["y"] > 0).sum()),
        "collected": tapes.Collect(np.median, scores[:, 0]),
        "constant": 2,
    }


def masked_loss(model, batch):
    centred = batch["x"] - tapes.Literal(np.arange(6, dtype=np.float32) / 9)
    return nn.cross_entropy(model(centred), batch["y"], ignore_index=1)


def with_terms(model, batch):
    fit = nn.cross_entropy(model(batch["x"]), batch["y"])
    return {"loss": fit / (1 + tapes.current_step()), "fit": fit}


JOBS = {
    "plain": {},
    "clipped": {"optimizer": optim.chain(optim.ClipByGlobalNorm(0.1), optim.SGD(0.5, 0.9))},
    "async": {"mode": Async(max_staleness=2)},
    "local": {"mode": LocalSGD(2)},
    "half": {"compression": compression.Half(), "optimizer": optim.SGD(0.1)},
    "top-k": {"compression": compression.TopK(0.3)},
    "low-rank": {"compression": compression.LowRank(1), "mode": LocalSGD(2)},
    "table": {"model": Lookup(), "optimizer": optim.Adagrad(0.1)},
    "dynamic table": {
        "model": Keyed(),
        "optimizer": optim.chain(optim.ClipByGlobalNorm(0.1), optim.RowWiseAdagrad(0.1)),
    },
    "batch-norm": {"model": Scaled(), "metrics": every_kind_of_metric},
    "transform": {"transform": jitter, "loss": masked_loss},
    "steered": {"loss": with_terms, "ema": 0.5},
    "text-column": {"train": rows(100) | {"name": np.arange(100).astype(str)}},
}


def job_for(name, **changes):
    return small_job(**{"steps": 7, "micro_batches": 3} | JOBS[name] | changes)


def run(job, **where):
    return train(job, **{"workers": 0, "progress": False} | where)


def assert_alike(found, expected):
    assert found.weights.keys() == expected.weights.keys()
    for name, array in found.weights.items():
        assert type(array) is np.ndarray
        np.testing.assert_allclose(array, expected.weights[name], 1e-4, 2e-5, strict=True)
    assert found.metrics == pytest.approx(expected.metrics, rel=1e-4)
    losses = [[row["loss"] for row in each.history] for each in (found, expected)]
    np.testing.assert_allclose(*losses, rtol=1e-5)
    norms = [[row["grad_norm"] for row in each.history] for each in (found, expected)]
    np.testing.assert_allclose(*norms, rtol=1e-3)


@pytest.mark.parametrize("name", JOBS)
def test_a_run_agrees_with_the_cpus(device, name):
    servers = 1 + len(name) % 2
    assert_alike(run(job_for(name), device=device, servers=servers), run(job_for(name)))


@pytest.mark.parametrize("name", ["low-rank", "table", "batch-norm"])
def test_a_run_moves_between_cpu_and_device(device, name, tmp_path):
    for where, stop in (device, 2), ("cpu", 4), (device, None):
        moved = run(
            job_for(name, steps=8),
            device=where,
            run_dir=tmp_path,
            resume=True,
            on_step=lambda row, stop=stop: row["step"] != stop,
        )
        assert (moved.steps == 8) == (stop is None)
    assert_alike(moved, run(job_for(name, steps=8)))


@pytest.mark.usefixtures("ray_session")
@pytest.mark.slow
def test_two_workers_share_the_device_and_the_checkpoint_needs_none(device, tmp_path):
    model = nn.Sequential(Lookup(), nn.Tanh(), nn.BatchNorm1d(3))
    job = job_for("transform", model=model, optimizer=optim.SGD(0.1))
    found = run(job, workers=2, device=device, run_dir=tmp_path)
    assert_alike(found, run(job))
    code = (
        "import sys; sys.modules['cupy'] = None\n"
        "from safetensors.numpy import load_file\n"
        "from workers.runs import RunDirectory\n"
        "from parameter_server.storage.checkpoints import Checkpoint\n"
        "run = RunDirectory(sys.argv[1])\n"
        "assert Checkpoint(run.checkpoints.path(7)).read('') and load_file(run.weights_path)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code, tmp_path], env=environment, check=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("ray_session")
@pytest.mark.parametrize(("name", "transport"), [("plain", "ray"), ("low-rank", "auto")])
def test_ray_workers_on_a_gpu_agree_with_the_cpu(name, transport):
    cupy_or_skip()
    found = run(job_for(name), workers=2, servers=2, device="cuda", transport=transport)
    assert_alike(found, run(job_for(name)))


@pytest.fixture
def server_on_the_host(monkeypatch):
    """As on Ray, but in this process, where transfers can be counted."""
    monkeypatch.setattr(
        in_process.InProcessBackend, "_allocate", lambda _, size: np.zeros(size, np.uint8)
    )
    monkeypatch.setattr(in_process, "WorkerIO", lambda *io, is_remote: WorkerIO(*io, True))


@pytest.mark.usefixtures("server_on_the_host")
@pytest.mark.parametrize("name", JOBS)
def test_a_server_on_the_host_changes_nothing(device, name):
    assert_alike(run(job_for(name), device=device, servers=2), run(job_for(name)))


def transfers_a_step(name, **changes):
    """Starting and ending cost both runs the same."""
    counts = []
    for steps in 4, 6:
        strict_array.transfers.clear()
        run(job_for(name, steps=steps, **{"validation": None} | changes), device=STAND_IN)
        counts.append(Counter(strict_array.transfers))
    return {kind: count / 2 for kind, count in (counts[1] - counts[0]).items()}


def test_a_slot_costs_its_row_numbers_up_and_one_download():
    # The server, on the device too, adds one download: whether the step is finite.
    assert transfers_a_step("plain") == {"uploads": 3, "downloads": 3 + 1}
    assert transfers_a_step("clipped", micro_batches=1) == {"uploads": 1, "downloads": 1 + 1}


def test_all_buffers_go_up_together_and_statistics_come_down_with_the_loss():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3), nn.BatchNorm1d(3))
    assert transfers_a_step("plain", model=model) == {"uploads": 3 + 1, "downloads": 3 + 1}


def test_data_that_is_large_goes_up_a_batch_at_a_time(monkeypatch):
    monkeypatch.setattr(prefetch, "RESIDENT_SHARE", 1e-9)
    assert transfers_a_step("plain")["uploads"] == 3 * len(rows(1))


@pytest.mark.usefixtures("server_on_the_host")
def test_weights_and_deltas_cross_once_a_step():
    assert transfers_a_step("plain") == {"uploads": 3 + 1, "downloads": 3 + 1}
    # Two validation slots, which need no upload of the weights beyond the next step's.
    both = transfers_a_step("plain", validation=rows(31), validate_every=1)
    assert both == {"uploads": 3 + 1 + 2, "downloads": 3 + 1 + 2}


@pytest.mark.usefixtures("server_on_the_host")
@pytest.mark.slow
def test_the_buffer_that_crosses_is_pinned_while_the_run_lasts():
    gc.collect()
    seen = set()
    run(job_for("plain"), device=STAND_IN, on_step=lambda _: seen.update(strict_array.pinned))
    gc.collect()
    assert len(seen) == 1 and not strict_array.pinned


@pytest.mark.parametrize("name", ["plain", "local"])
def test_a_batch_is_loaded_once_and_before_the_last_one_is_waited_for(name):
    downloads_at_load = []

    def note(batch, rng):
        downloads_at_load.append(strict_array.transfers["downloads"])
        return batch

    def noting_loss(model, batch):
        downloads_at_use.append(strict_array.transfers["downloads"])
        return loss(model, batch)

    downloads_at_use = []
    job = job_for(name, steps=8, transform=note, loss=noting_loss, validation=None)
    run(job, device=STAND_IN)
    assert len(downloads_at_load) == len(downloads_at_use)
    assert downloads_at_load[-6:] == downloads_at_use[-7:-1]


def test_an_error_in_a_batch_loaded_ahead_is_raised_in_its_own_step():
    def fail_late(batch, rng):
        if 70 in batch["row"]:
            raise KeyError("row 70")
        return batch

    job = small_job(transform=fail_late, shuffle=False, batch_size=10, micro_batches=1, steps=9)
    with pytest.raises(KeyError, match="row 70") as raised:
        run(job, device=STAND_IN)
    assert "step 8" in raised.value.__notes__[-1]


def test_a_bad_label_is_reported_from_the_device(device):
    def corrupt(batch, rng):
        return batch | {"y": np.where(batch["row"] == 60, 5, batch["y"])}

    with pytest.raises(IndexError, match="label 5 is out of range"):
        run(small_job(transform=corrupt, shuffle=False), device=device)


def test_a_constant_that_meets_the_batch_gets_advice(device):
    job = small_job(loss=lambda model, batch: model(batch["x"] - np.ones(6)).mean())
    with pytest.raises(TypeError) as raised:
        run(job, device=device)
    assert "tapes.Literal(constant)" in raised.value.__notes__[0]


@pytest.mark.needs("cupy")
def test_running_out_of_memory_names_the_fix(device):
    import cupy

    def greedy(model, batch):
        if not isinstance(batch["x"], np.ndarray):
            if device == STAND_IN:
                raise cupy.cuda.memory.OutOfMemoryError(1 << 42, 0)
            load_device(device).empty(1 << 42, np.uint8)
        return loss(model, batch)

    with pytest.raises(MemoryError, match=r"The GPU ran out of memory.*4,398.*micro_batches"):
        run(small_job(loss=greedy), device=device)
