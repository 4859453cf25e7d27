"""All that a run offers applies to a PyTorch module, with the same bits."""

import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from parameter_server import Async, LocalSGD, compression
from tests.workers.jobs import column, rows, simulate_crashes, train_here
from tests.workers.pytorch.modules import Counting, between, job_of, loss, nn, noisy_job, torch
from workers import Best, load, readers, simulate, sweep
from workers.cli import app
from workers.experiments.replay import replay

SETTINGS = {
    "sync": {},
    "local": {"mode": LocalSGD(2)},
    "compressed": {"compression": compression.TopK(0.3), "pull_compression": compression.Half()},
    "averaged": {"ema": 0.5, "best": Best(), "validate_every": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("changes", SETTINGS.values(), ids=SETTINGS)
def test_the_bits_survive_other_workers_crashes_and_resumes(changes, tmp_path):
    clean = train_here(job := noisy_job(steps=12, **changes))
    crashed = simulate_crashes(job, workers=3, servers=2, checkpoint_every=4)
    train_here(noisy_job(steps=6, **changes), run_dir=tmp_path)
    resumed = train_here(job, run_dir=tmp_path, resume=True)
    assert clean.fingerprint == crashed.fingerprint == resumed.fingerprint


def test_changed_buffers_are_resumed_and_a_large_constant_one_never_travels(tmp_path):
    def job(steps):
        return job_of(lambda: between(Counting()), steps=steps)

    train_here(job(5), run_dir=tmp_path)
    clean = train_here(job(8))
    assert train_here(job(8), run_dir=tmp_path, resume=True).fingerprint == clean.fingerprint
    manifest = next(tmp_path.glob("checkpoints/step-*8/manifest.msgpack")).read_bytes()
    assert b"1.late" in manifest and b"1.mask" not in manifest  # it has all that the leader has
    (other := job(9)).model[1].mask[0, 1] = True
    with pytest.raises(ValueError, match=r"1\.mask was bool"):
        train_here(other, run_dir=tmp_path, resume=True)


def test_an_asynchronous_run_is_replayed(tmp_path):
    job = noisy_job(mode=Async(max_staleness=2))
    result = simulate(job, workers=3, run_dir=tmp_path)
    assert max(column(result, "staleness")) > 0
    assert replay(tmp_path, job) == result.fingerprint


def test_pytorchs_thread_count_changes_no_bit_and_is_put_back():
    def job():
        data = {"x": rows(4096)["x"], "y": rows(4096)["y"]}
        norms = nn.BatchNorm1d(8), nn.LayerNorm(8)
        return job_of(lambda: between(*norms), train=data, batch_size=4096, steps=2)

    before, found = torch.get_num_threads(), set()
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            found.add(train_here(job(), threads=count).fingerprint)
            assert torch.get_num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert len(found) == 1


def test_each_slot_has_draws_of_its_own_and_the_users_generator_is_left_alone():
    draws = []

    def drawing(model, batch):
        draws.append(torch.rand(()).item())
        return loss(model, batch)

    state = torch.get_rng_state()
    for seed in 0, 1:
        train_here(job_of(loss=drawing, seed=seed))
    assert len(set(draws)) == 2 * 6 * 3 and torch.equal(state, torch.get_rng_state())


class Frozen(nn.Module):
    """Frozen parameters of dtypes that cannot be trained."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8).bfloat16().requires_grad_(False)
        self.turn = nn.Parameter(torch.randn(8, dtype=torch.complex64), requires_grad=False)
        self.codes = nn.Parameter(torch.arange(8, dtype=torch.int8), requires_grad=False)
        self.register_buffer("shift", torch.randn(8).bfloat16())

    def forward(self, x):
        return (self.layer(x.bfloat16() + self.shift).float() * self.turn).real + self.codes / 8


def test_a_warm_start_takes_trained_and_frozen_weights_and_optimizer_state(tmp_path):
    from safetensors.torch import load_file

    def make():
        return between(Frozen(), nn.BatchNorm1d(8), Counting())

    train_here(job_of(make, steps=3), run_dir=tmp_path / "first")
    job = job_of(lambda: [make(), make()][1], steps=3, warm_start=tmp_path / "first")
    job.model[3].unsaved += 1  # the checkpoint has this too
    result = train_here(job, run_dir=tmp_path / "second")
    assert result.fingerprint == train_here(job_of(make, steps=6)).fingerprint
    assert replay(result.run_dir, job) == result.fingerprint
    saved = load_file(result.run_dir / "weights.safetensors")
    torch.testing.assert_close(saved, dict(load(result.run_dir, job).model.state_dict()))
    assert torch.equal(saved["1.layer.weight"], job_of(make).model[1].layer.weight)


def test_stored_bfloat16_opens_without_pytorch(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    train_here(job_of(lambda: between(Frozen()), steps=1), run_dir=first)
    train_here(job_of(lambda: between(Frozen()), steps=1, warm_start=first), run_dir=second)
    frozen = second / "checkpoints" / "frozen"
    for reading in (
        f"load({str(second)!r}).weights['1.layer.weight']",
        f"Checkpoint(Path({str(frozen)!r})).read('weights/')['1.layer.weight']",
    ):
        program = f"""if True:
            import sys
            from pathlib import Path
            from parameter_server.storage.checkpoints import Checkpoint
            from workers import load
            assert {reading}.dtype.name == "bfloat16" and "torch" not in sys.modules
        """
        subprocess.run([sys.executable, "-c", program], check=True)


def test_a_bfloat16_column_comes_as_float32():
    job = job_of()
    x, y = torch.as_tensor(job.train["x"]).bfloat16(), job.train["y"]
    expected = train_here(job_of(train={"x": x.float(), "y": y})).fingerprint
    for data in {"x": x, "y": y}, torch.utils.data.TensorDataset(x, torch.as_tensor(y)):
        assert train_here(job_of(train=data)).fingerprint == expected


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(5000))

    def forward(self, x):
        if self.training:
            self.memory += 1
        return x + self.memory[0] / 10


def test_a_warm_start_takes_a_large_buffer_from_an_unfinished_run(tmp_path):
    def job(**changes):
        return job_of(lambda: between(Remembering()), **changes)

    with pytest.raises(KeyError):
        train_here(
            job(steps=9),
            run_dir=tmp_path,
            checkpoint_every=1,
            on_step=lambda row: row["step"] < 4 or {}["stop"],
        )
    memory = train_here(job(steps=2, warm_start=tmp_path)).weights["1.memory"]
    assert memory.min() == memory.max() >= 5


def test_an_embedding_may_grow_at_a_warm_start(tmp_path):
    def job(size, **changes):
        data = {"x": np.arange(60) % 4, "y": np.arange(60) % 3}
        return job_of(lambda: nn.Embedding(size, 3), train=data, **changes)

    first = train_here(job(5), run_dir=tmp_path).weights["weight"]
    grown = train_here(larger := job(7, warm_start=tmp_path)).weights["weight"]
    np.testing.assert_array_equal(grown[4:], [first[4], *larger.model.weight[5:].detach().numpy()])


def test_another_module_is_not_restored():
    result = train_here(job_of())
    with pytest.raises(ValueError, match=r"no weights for \['1.bias', '1.weight'"):
        result.restore(between(nn.Linear(8, 8)))
    with pytest.raises(ValueError, match=r"'0.bias' has shape \(9,\)"):
        result.restore(nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(8, 3)))


@pytest.mark.slow
def test_a_sweep_gives_the_runs_of_train(tmp_path):
    found = sweep(noisy_job, {"seed": [0, 1]}, workers=0, run_dir=tmp_path, progress=False)
    expected = [train_here(noisy_job(seed=seed)).fingerprint for seed in (0, 1)]
    assert [each["fingerprint"] for each in found] == expected


def test_a_data_set_of_tensors_and_a_collate_that_gives_them_train_as_arrays_do():
    x, y = (torch.tensor(rows(60)[name]) for name in "xy")
    data, expected = torch.utils.data.TensorDataset(x, y), train_here(job_of()).fingerprint

    def collate(some):
        return dict(zip("xy", torch.utils.data.default_collate(some), strict=True))

    def flipped_twice(batch, rng):
        return {"x": batch["x"][::-1].copy()[::-1], "y": torch.as_tensor(batch["y"])}

    for changes in {}, {"collate": collate}, {"transform": flipped_twice}:
        assert train_here(job_of(train=data, **changes)).fingerprint == expected
    assert train_here(job_of(train={"x": x, "y": y})).fingerprint == expected


def test_text_stays_text_and_a_ragged_column_is_two_tensors():
    def bagged(model, batch):
        lengths = torch.tensor([len(text) for text in batch["text"]])
        return (model(*batch["ids"])[:, 0] - lengths).square().mean()

    ids = readers.Ragged(np.repeat([0, 1], [30, 60]), np.r_[0:30, 30:90:2])
    data = {"ids": ids, "text": ["a"] * 30 + ["abc"] * 30}
    job = job_of(lambda: nn.EmbeddingBag(2, 1), loss=bagged, train=data, batch_size=60, steps=150)
    np.testing.assert_allclose(train_here(job).weights["weight"], [[1], [3]], atol=0.01)


JOB_FILE = """
    from tests.workers.pytorch.modules import noisy_job

    def job():
        made = noisy_job(predict=lambda model, batch: {"score": model(batch["x"])[:, 0]})
        made.model[0].requires_grad_(False)
        return made
"""


@pytest.mark.slow
@pytest.mark.needs("onnxruntime")
def test_the_commands_train_evaluate_predict_and_export(project, monkeypatch):
    def command(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False).stdout

    monkeypatch.chdir(project(torch_job=JOB_FILE))
    np.savez("rows.npz", **(data := rows(31, seed=1)))
    trained = json.loads(command("train torch_job.py --workers 0 --run-dir run --json"))
    evaluated = json.loads(command("evaluate run rows.npz --json"))
    assert evaluated["metrics"] == pytest.approx(trained["metrics"])
    _, *scores = csv.reader(command("predict run rows.npz").splitlines())
    expected = (model := load("run").model)(torch.tensor(data["x"]))[:, :1].detach()
    np.testing.assert_allclose(np.array(scores, float), expected, atol=1e-6)
    command("export run --trainable --output trained.npz")
    assert set(np.load("trained.npz")) == {
        n for n, x in model.named_parameters() if x.requires_grad
    }
    with pytest.raises(ValueError, match="ONNX export traces tapes"):
        command("export run --output model.onnx")


@pytest.mark.slow
def test_the_commands_never_import_pytorch_for_tapes(tmp_path):
    program = """if True:
        import os, sys
        from workers.cli import app
        os.chdir(sys.argv[1])
        for line in "train digits --workers 0 --run-dir run", "evaluate run", "export run":
            app(line.split(), standalone_mode=False)
        assert os.path.exists("run.safetensors") and "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
