"""What modules and scripts often do: closures, kept results, nested batches, and mistakes."""

from collections import UserDict

import cloudpickle
import pytest

import tapes
from tests.workers.jobs import rows, train_here
from tests.workers.pytorch.modules import (
    assert_same_state,
    between,
    functional,
    job_of,
    loss,
    nn,
    own_loop,
    seeded,
    torch,
)
from tests.workers.pytorch.test_refusals import assert_refused
from workers.models import snapshot_of


class Capturing(nn.Module):
    """Each function reaches the module in another way."""

    def __init__(self):
        super().__init__()
        self.net, self.norm, self.seen = between(), nn.BatchNorm1d(6, affine=False), {}
        self.steps = [lambda x: self.norm(x)]
        self.net[1].register_forward_hook(lambda _, x, y, seen=self.seen: seen.update(hidden=y))
        forward = self.net[2].forward
        self.net[2].forward = torch.enable_grad()(lambda x: 2 * forward(x))

    def forward(self, x):
        return self.net(self.steps[0](x)) + self.seen["hidden"][:, :3]


def test_functions_that_captured_the_module_use_the_runs_copy():
    job = job_of(Capturing, micro_batches=1)
    result, (expected, _) = train_here(job), own_loop(job, seeded(Capturing))
    assert_same_state(result.weights, expected)
    x = torch.tensor(rows(4)["x"])
    torch.testing.assert_close(result.model(x), expected.eval()(x))
    assert not job.model.seen
    assert job.model.norm.num_batches_tracked == 0


def test_they_use_a_workers_copy_too():
    module, x = Capturing().eval(), torch.ones(2, 6)
    sent = cloudpickle.loads(cloudpickle.dumps(snapshot_of(module))).module()
    assert torch.equal(sent(x), module(x))


def test_a_hook_and_the_loss_still_share_what_is_outside_the_module():
    seen = {}
    job = job_of(loss=lambda model, batch: loss(model, batch) + seen["hidden"].square().mean())
    job.model[1].register_forward_hook(lambda _, x, y: seen.update(hidden=y))
    assert_same_state(train_here(job).weights, own_loop(job)[0])


def test_a_module_may_hold_results_of_an_earlier_pass():
    expected = train_here(job := job_of()).fingerprint
    job.model.state = [(job.model(torch.ones(6)), None)]
    assert train_here(job).fingerprint == expected


@pytest.mark.parametrize("kind", [dict, UserDict])
def test_collate_may_return_mappings_and_none(kind):
    def collate(rows):
        batch = torch.utils.data.default_collate(rows)
        return {"inputs": kind(input=batch["x"]), "y": batch["y"], "weight": None}

    def nested(model, batch):
        return functional.cross_entropy(model(**batch["inputs"]), batch["y"], batch["weight"])

    found = train_here(job_of(collate=collate, loss=nested))
    assert found.fingerprint == train_here(job_of()).fingerprint


def test_collate_may_return_a_packed_sequence():
    def pack(x, y, **_):
        sequences = [torch.as_tensor(row)[: 2 + n, None] for row, n in zip(x, y, strict=True)]
        return nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False)

    def collate(rows):
        x, y = ([row[name] for row in rows] for name in "xy")
        return {"x": pack(x, y), "y": y}

    def packed(model, batch):
        return functional.cross_entropy(model(batch["x"])[1][0], batch["y"])

    found = train_here(job_of(lambda: nn.GRU(1, 3), collate=collate, loss=packed))
    plain = job_of(lambda: nn.GRU(1, 3), loss=lambda m, b: packed(m, b | {"x": pack(**b)}))
    assert_same_state(found.weights, own_loop(plain)[0])


class Centring(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("centre", None, persistent=persistent)

    def forward(self, x):
        if self.centre is None:
            self.centre = torch.zeros(8)
        return x - self.centre


def test_a_buffer_that_forward_makes_is_refused_unless_it_is_a_cache(tmp_path):
    assert_refused(job_of(lambda: between(Centring(True))), "makes the buffer '1.centre'", tmp_path)
    cached, plain = (job_of(lambda x=x: between(x)) for x in (Centring(False), nn.Identity()))
    assert train_here(cached).fingerprint == train_here(plain).fingerprint


def test_a_late_write_through_data_to_a_large_buffer_stops_the_run():
    def writing(model, batch):
        if tapes.current_step() == 2:
            model.queue.data[0] = 1
        return loss(model, batch)

    job = job_of(loss=writing)
    job.model.register_buffer("queue", torch.zeros(5000))
    with pytest.raises(ValueError, match="written to the large buffer 'queue'"):
        train_here(job)


def test_a_large_buffer_of_nans_is_not_taken_for_a_written_one():
    (job := job_of()).model.register_buffer("gaps", torch.full([5000], torch.nan))
    assert train_here(job).steps == job.steps


@pytest.mark.parametrize(
    ("name", "mode"),
    [("autocast", lambda: torch.autocast("cpu")), ("inference_mode", torch.inference_mode)],
)
def test_a_mode_around_the_run_is_refused(name, mode, tmp_path):
    job = job_of()
    with mode():
        assert_refused(job, f"inside torch.{name}", tmp_path)


def test_a_gradient_in_a_validation_is_explained():
    def penalty(model, batch):
        x = batch["x"].requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    with pytest.raises(RuntimeError, match=r"torch\.enable_grad"):
        train_here(job_of(loss=penalty, validation=rows(8)))
    assert train_here(job_of(loss=torch.enable_grad()(penalty), validation=rows(8))).metrics["loss"]


def test_a_criterion_and_a_data_loader_are_refused_by_name():
    with pytest.raises(TypeError, match="which CrossEntropyLoss does not take"):
        job_of(loss=nn.CrossEntropyLoss())
    with pytest.raises(TypeError, match="Give its `dataset`"):
        job_of(train=torch.utils.data.DataLoader([1, 2]))


def test_a_resume_with_other_random_constants_names_the_seed(tmp_path):
    first, second = job_of(), job_of()
    for job in first, second:
        job.model.register_buffer("projection", torch.rand(5000))
    train_here(first, run_dir=tmp_path)
    with pytest.raises(ValueError, match=r"torch\.manual_seed"):
        train_here(second, run_dir=tmp_path, resume=True)
