"""Small PyTorch jobs, and PyTorch's own loop to check them against."""

import copy

import numpy as np
import pytest

from parameter_server import optim
from tests.workers.jobs import rows
from workers import Job

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


def loss(model, batch):
    return functional.cross_entropy(model(batch["x"]), batch["y"])


def metrics(model, batch):
    return {"accuracy": (model(batch["x"]).argmax(1) == batch["y"]).float().mean()}


def seeded(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()


def between(*layers):
    return nn.Sequential(nn.Linear(6, 8), *layers, nn.Tanh(), nn.Linear(8, 3))


def noisy():
    """Dropout, batch norm, and a convolution whose weight is channels-last."""
    convolution = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
    picture = nn.Unflatten(1, (2, 2, 2)), convolution, nn.BatchNorm2d(2), nn.Flatten()
    return between(*picture, nn.Dropout(0.2))


def job_of(make=between, **changes):
    """A short last batch, and a number of slots that is no power of two."""
    settings = {
        "model": seeded(make),
        "loss": loss,
        "optimizer": optim.SGD(0.1, momentum=0.9),
        "train": rows(60),
        "batch_size": 24,
        "micro_batches": 3,
        "steps": 6,
        "shuffle": False,
    }
    return Job(**settings | changes)


def noisy_job(**changes):
    settings = {"validation": rows(31, seed=1), "metrics": metrics, "optimizer": optim.Adam(0.01)}
    return job_of(noisy, **settings | {"shuffle": True} | changes)


def own_loop(job, model=None, optimizer=lambda x: torch.optim.SGD(x, 0.1, momentum=0.9)):
    """The module after the job's steps on whole batches, and each step's loss."""
    model = copy.deepcopy(job.model) if model is None else model
    stepper, losses = optimizer(model.parameters()), []
    starts = range(0, len(job.train["x"]), job.batch_size)
    for step in range(job.steps):
        part = slice(start := starts[step % len(starts)], start + job.batch_size)
        value = job.loss(model, {name: torch.tensor(x[part]) for name, x in job.train.items()})
        stepper.zero_grad()
        value.backward()
        stepper.step()
        losses.append(value.item())
    return model, losses


def assert_same_state(weights, model, tolerance=2e-5):
    state = model.state_dict()
    assert weights.keys() == state.keys()
    for name, tensor in state.items():
        found = torch.as_tensor(np.asarray(weights[name]))
        torch.testing.assert_close(
            found, tensor, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format
        )


class Counting(nn.Module):
    """Buffers of each kind, changed in each way, none of which depends on the rows."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("is_odd", torch.tensor([False, True]))
        self.register_buffer("decayed", torch.ones(8))
        self.register_buffer("unsaved", torch.zeros(8), persistent=False)
        self.register_buffer("large", torch.ones(1000, 8))
        self.register_buffer("late", torch.ones(1000, 8))
        self.register_buffer("mask", torch.ones(300, 300, dtype=torch.bool).tril())
        self.register_buffer("absent", None)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.is_odd = ~self.is_odd
            self.decayed.data.mul_(0.9)
            self.unsaved = self.unsaved + 0.1
            self.large.data.mul_(1.1)
            if self.calls > 3:
                self.late.add_(0.5)
        scale = self.decayed * self.large[0] * self.late[0] * self.mask[5, :8]
        return x * scale + self.unsaved + self.is_odd[0]
