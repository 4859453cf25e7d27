"""A run gives what PyTorch's own loop does, step by step, whatever the module holds."""

import copy

import numpy as np
import pytest

import tapes
from parameter_server import LocalSGD, optim
from tests.workers.jobs import column, rows, train_here
from tests.workers.pytorch.modules import (
    Counting,
    assert_same_state,
    between,
    functional,
    job_of,
    nn,
    own_loop,
    seeded,
    torch,
)


class Odd(nn.Module):
    """Tied, frozen, unused, empty, 0-d and transposed parameters, and a layer used twice."""

    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.tied.weight, self.again = self.first.weight, self.first
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.scale, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(0))
        self.turned = nn.Parameter(torch.randn(8, 8).T)

    def forward(self, x):
        assert self.turned.stride() == (1, 8)
        x = self.again(self.tied(self.frozen(self.first(x))))
        return x @ self.turned * self.scale + self.empty.sum()


class Recomputed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.layer, self.is_reentrant = nn.Linear(8, 8), is_reentrant

    def forward(self, x):
        from torch.utils.checkpoint import checkpoint

        for _ in range(2):
            x = checkpoint(self.layer, x, use_reentrant=self.is_reentrant)
        return self.layer(x)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm = nn.Embedding(20, 4, sparse=True), nn.LSTM(4, 4, batch_first=True)
        self.block = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)

    def forward(self, x):
        self.lstm.flatten_parameters()
        ids = (x * 5).long().abs() % 20
        return self.block(self.lstm(self.table(ids))[0])[:, -1, :3]


def convolved():
    layers = nn.Conv2d(2, 4, 1), nn.Conv2d(4, 2, 3, padding=1)
    module = between(nn.Unflatten(1, (2, 2, 2)), *layers, nn.Flatten())
    return module.to(memory_format=torch.channels_last)


def parametrized():
    kinds = nn.utils.parametrizations
    return between(kinds.weight_norm(nn.Linear(8, 8)), kinds.spectral_norm(nn.Linear(8, 8)))


def pruned():
    from torch.nn.utils import prune

    return between(prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5))


def held_norm():
    module = between(nn.BatchNorm1d(8).eval(), nn.Dropout(0.5).eval())
    module[1].running_mean += 0.5
    return module


MODULES = {
    "odd parameters": lambda: between(Odd()),
    "buffers": lambda: between(Counting()),
    "channels last": convolved,
    "parametrized": parametrized,
    "pruned": pruned,
    "layers in eval mode": held_norm,
    "sequences": Sequences,
    "recomputed": pytest.param(lambda: between(Recomputed(False)), marks=pytest.mark.slow),
    "reentrant": pytest.param(lambda: between(Recomputed(True)), marks=pytest.mark.slow),
}
every_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)


@every_module
def test_steps_and_weights_are_those_of_pytorchs_loop(make):
    from safetensors.torch import load_file

    job = job_of(make, validation=rows(10), validate_every=2)
    result, (expected, losses) = train_here(job), own_loop(job, seeded(make))
    np.testing.assert_allclose(column(result, "loss"), losses, rtol=2e-5)
    assert_same_state(result.weights, expected)
    assert_same_state(job.model.state_dict(), seeded(make), tolerance=0)
    assert all(each.grad is None for each in job.model.parameters())
    job.model.load_state_dict(load_file(result.run_dir / "weights.safetensors"), strict=True)
    for model in job.model, result.model:
        assert_same_state(result.weights, model, tolerance=0)
    assert type(result.model) is type(job.model) and not result.model.training
    assert [x.stride() for x in result.model.parameters()] == [
        x.stride() for x in job.model.parameters()
    ]


def test_adamw_in_groups_decays_neither_an_unused_weight_nor_a_tied_one_twice():
    def theirs(_):
        named = dict(model.named_parameters())
        biases = [named.pop(name) for name in list(named) if name.endswith("bias")]
        return torch.optim.AdamW([{"params": named.values()}, {"params": biases, "lr": 0.1}], 0.01)

    ours = optim.groups({"*bias": optim.AdamW(0.1), "*": optim.AdamW(0.01)})
    job = job_of(lambda: between(Odd()).double(), train=rows(60, dtype=float), optimizer=ours)
    model = copy.deepcopy(job.model)
    assert_same_state(train_here(job).weights, own_loop(job, model, theirs)[0], tolerance=1e-9)


class Twice(nn.Module):
    def __init__(self, momentum):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(6, momentum=momentum, affine=False), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.norm(x + 3) + self.norm(input=x * 2))


@pytest.mark.parametrize("momentum", [0.1, None, 0.0, 1.0])
@pytest.mark.parametrize("mode", [{}, {"mode": LocalSGD(2)}], ids=["sync", "local"])
def test_running_statistics_are_those_of_the_whole_batch(momentum, mode):
    job = job_of(lambda: Twice(momentum), micro_batches=5, **mode)
    weights = {
        k.removeprefix("norm."): x for k, x in train_here(job).weights.items() if "norm" in k
    }
    assert_same_state(weights, own_loop(job)[0].norm, tolerance=1e-5)


def test_with_one_slot_batch_norm_trains_as_in_pytorch():
    job = job_of(lambda: between(nn.BatchNorm1d(8)), micro_batches=1)
    assert_same_state(train_here(job).weights, own_loop(job)[0])


def test_a_model_that_is_wholly_in_eval_mode_is_trained_in_training_mode():
    job = job_of(lambda: between(nn.BatchNorm1d(8)).eval())
    assert train_here(job).weights["1.num_batches_tracked"] == 6
    assert not job.model.training


def test_a_masked_loss_with_terms_is_the_mean_over_the_whole_batch():
    def masked(model, batch):
        each = functional.cross_entropy(model(batch["x"]), batch["y"], reduction="none")
        kept = (batch["row"] % 24 > 7) & (batch["y"] > 0)  # the first slot has no such row
        mean = tapes.Mean(each[kept].sum(), kept.sum())
        penalty = model[0].weight.square().mean()
        return {
            "loss": penalty + mean,
            "fit": mean,
            "step": tapes.current_step(),
            "all": each.mean(),
        }

    def plainly(model, batch):
        mean = masked(model, batch)["loss"]
        return mean.total / mean.count

    result = train_here(job_of(loss=masked))
    expected, losses = own_loop(job_of(loss=plainly))
    np.testing.assert_allclose(column(result, "loss"), losses, rtol=1e-5)
    assert_same_state(result.weights, expected)
    assert [terms["step"] for terms in column(result, "terms")] == list(range(6))


def test_a_loss_may_differentiate_its_inputs():
    def penalised(model, batch):
        x = batch["x"].requires_grad_()
        (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slopes - 1).square().mean()

    job = job_of(loss=penalised)
    assert_same_state(train_here(job).weights, own_loop(job)[0])


def test_each_kind_of_metric_is_that_of_all_the_rows():
    def metrics(model, batch):
        logits, labels = model(batch["x"]), batch["y"]
        return {
            "number": (logits.argmax(1) == labels).float().mean(),
            "mean": tapes.Mean(logits[labels > 0, 0].sum(), (labels > 0).sum()),
            "median": tapes.Collect(np.median, logits[:, 0]),
            "log_loss": tapes.metrics.log_loss(logits, labels),
            "auc": tapes.metrics.auc(logits[:, 1], labels == 1),
        }

    data = rows(31, seed=1)
    result = train_here(job_of(validation=data, metrics=metrics))
    with torch.no_grad():
        logits, labels = result.model(torch.tensor(data["x"])).numpy(), data["y"]
    expected = {
        "loss": result.metrics["log_loss"],
        "number": (logits.argmax(1) == labels).mean(),
        "mean": logits[labels > 0, 0].mean(),
        "median": np.median(logits[:, 0]),
        "log_loss": float(tapes.metrics.log_loss(logits, labels)),
        "auc": (logits[labels == 1, 1, None] > logits[labels != 1, 1]).mean(),
    }
    assert result.metrics == pytest.approx(expected, rel=1e-5)
