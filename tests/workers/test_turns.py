"""A loss that knows the step: a GAN whose two optimizers take turns."""

import numpy as np
import pytest

import tapes
from parameter_server import Async, LocalSGD, optim
from parameter_server.compression import TopK
from parameter_server.storage.checkpoints import Checkpoint
from tapes import nn
from tests.workers.jobs import (
    assert_close,
    column,
    initial_weights,
    loss,
    rows,
    simulate_crashes,
    small_job,
    train_here,
)
from workers import Job


class GAN(nn.Module):
    def __init__(self):
        self.generator = nn.Linear(2, 6)
        self.critic = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))


def gan_loss(model, batch):
    if tapes.current_step() % 2 == 0:
        with tapes.no_grad():
            fake = model.generator(batch["z"])
        gap = (model.critic(batch["x"]) - model.critic(fake)).mean()
        return {"loss": -gap, "gap": gap}
    with tapes.no_grad(model.critic):
        return -model.critic(model.generator(batch["z"])).mean()


def gan(**changes):
    optimizer = optim.groups({"critic.*": optim.AdamW(0.02), "generator.*": optim.AdamW(0.01)})
    data = {"x": rows(12)["x"] + 1, "z": rows(12, seed=1)["x"][:, :2]}
    usual = {"optimizer": optimizer, "steps": 10, "batch_size": 12, "micro_batches": 3}
    return Job(model=GAN(), loss=gan_loss, train=data, **usual | changes)


@pytest.mark.needs("torch")
def test_two_optimizers_take_turns_as_in_pytorch():
    import torch

    job, layers = gan(), torch.nn
    critic = layers.Sequential(layers.Linear(6, 8), layers.Tanh(), layers.Linear(8, 1))
    peer = layers.ModuleDict({"generator": (generator := layers.Linear(2, 6)), "critic": critic})
    peer.load_state_dict({name: torch.tensor(x) for name, x in initial_weights(job).items()})
    turns = [torch.optim.AdamW(m.parameters(), lr) for m, lr in [(critic, 0.02), (generator, 0.01)]]
    x, z = (torch.tensor(job.train[name]) for name in "xz")
    for step in range(job.steps):
        peer.zero_grad()
        fake = critic(generator(z)).mean()
        (-fake if step % 2 else fake - critic(x).mean()).backward()
        turns[step % 2].step()
    expected = {name: x.numpy() for name, x in peer.state_dict().items()}
    del expected["critic.2.bias"]  # its gradient is rounding noise, which Adam magnifies
    result = train_here(job)
    assert_close(result.weights, expected, 1e-5)
    assert ["terms" in row for row in result.history] == [True, False] * 5
    assert result.history[0]["lr"] == {"critic.*": 0.02, "generator.*": 0.01}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"compression": TopK(0.3), "pull_compression": TopK(0.1)},
        {"mode": LocalSGD(1)},
        {"mode": Async(damping=0.5)},
    ],
    ids=str,
)
def test_the_idle_part_and_its_state_stand_still(changes, tmp_path):
    train_here(gan(steps=5, **changes), run_dir=tmp_path, checkpoint_every=1, servers=2)
    states = [Checkpoint(each).read("") for each in sorted(tmp_path.glob("checkpoints/step-*"))]
    for idle, before, after in zip(["critic", "generator"], states, states[1:], strict=False):
        moved = {key for key in before if not np.array_equal(before[key], after[key])}
        assert moved and not [key for key in moved if idle in key]


@pytest.mark.filterwarnings("error")
def test_turns_keep_their_bits_when_compiled_and_through_crashes():
    expected = train_here(gan())
    for result in train_here(gan(), compile=True), simulate_crashes(gan(), workers=3, servers=2):
        assert result.fingerprint == expected.fingerprint
        assert column(result, "terms") == column(expected, "terms")


@pytest.mark.parametrize(
    "table", [nn.Embedding(100, 6, sparse=True), nn.DynamicEmbedding(6, std=1)]
)
def test_a_held_table_stands_still(table):
    def held_later(model, batch):
        with tapes.no_grad(model[0] if tapes.current_step() else model[1]):
            return nn.cross_entropy(model(batch["row"]), batch["y"])

    model = nn.Sequential(table, nn.Linear(6, 3))
    settings = {"model": model, "loss": held_later, "validation": None}
    first, later = (train_here(small_job(steps=n, **settings)).weights for n in (1, 3))
    np.testing.assert_equal(later["0.weight"], first["0.weight"])
    assert (later["1.weight"] != first["1.weight"]).all()


@pytest.mark.parametrize("changes", [{}, {"mode": LocalSGD(3)}, {"mode": Async()}], ids=str)
def test_the_loss_the_transform_and_the_metrics_see_the_step(changes):
    def stamped(model, batch):
        seen = batch["step"].mean() if model.training else -1
        return {"loss": loss(model, batch), "step": tapes.current_step(), "transform": seen}

    job = small_job(
        loss=stamped,
        transform=lambda batch, _: batch | {"step": np.full(1, tapes.current_step())},
        **changes,
    )
    result = train_here(job, compile=True)
    assert column(result, "terms") == [{"step": n, "transform": n} for n in range(12)]
    validated = [row for row in result.history if "validation" in row]
    assert [row["validation"]["step"] for row in validated] == [3, 6, 9, 12]


def test_a_module_is_held_through_a_gradient_inside_the_block():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), np.ones((3, 2), np.float32)
    gradient = tapes.compile(tapes.grad(lambda model: model(x).sum()))
    free = [gradient(model) for _ in range(3)][-1]
    with tapes.no_grad(model[1]):
        held = gradient(model)
    assert free["1.weight"].any() and not np.any(held.get("1.weight", 0))
    assert (held["0.weight"] == free["0.weight"]).all()
