"""Buffers change by statistics that slots emit, never inside a pass."""

import functools

import numpy as np
import pytest

import tapes
from tapes import nn
from tapes.autodiff.passes import differentiate
from tapes.devices import to_host
from tapes.nn.buffers import fold_statistics, name_statistics
from tests import strict_array

ROWS = np.random.default_rng(0).normal(5, 2, (11, 3))


def emitted(model, x):
    done = differentiate(lambda: model(x).sum(), rng=np.random.default_rng)
    return {name: to_host(sums) for name, sums in name_statistics(model, done.statistics).items()}


def step(model, slots):
    """The buffers after a step, as the trainer makes them."""
    before = {name: array.copy() for name, array in model.named_buffers().items()}
    sums = functools.reduce(tapes.Named(tapes.ARRAYS).combine, (emitted(model, x) for x in slots))
    folded = fold_statistics(model, model.named_buffers(), sums)
    np.testing.assert_equal(model.named_buffers(), before)
    return folded


@pytest.mark.parametrize("upload", [np.asarray, strict_array.asarray])
def test_batch_norm_pools_unequal_slots_exactly(upload):
    model = nn.Sequential(nn.BatchNorm1d(3, dtype=np.float64))
    model.bind_buffers(step(model, map(upload, np.split(ROWS, [1, 4]))))
    np.testing.assert_allclose(model[0].running_mean, 0.1 * ROWS.mean(0), 1e-12)
    np.testing.assert_allclose(model[0].running_var, 0.9 + 0.1 * ROWS.var(0, ddof=1), 1e-12)
    assert model[0].num_batches_tracked == 1


def test_one_row_leaves_the_variance():
    buffers = step(nn.BatchNorm1d(3), [ROWS[:1]])
    np.testing.assert_array_equal(buffers["running_var"], np.ones(3, np.float32), strict=True)


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.needs("torch")
def test_running_statistics_follow_pytorch(momentum):
    import torch

    ours, theirs = nn.BatchNorm2d(3, momentum=momentum), torch.nn.BatchNorm2d(3, momentum=momentum)
    batches = np.random.default_rng(0).normal(100, 1, (2, 8, 3, 30, 30)).astype(np.float32)
    ours(batches[0])
    tapes.grad(lambda model: model(batches[1]).sum())(ours)
    for batch in batches:
        theirs(torch.tensor(batch))
    for name, array in ours.state_dict().items():
        np.testing.assert_allclose(array, theirs.state_dict()[name].numpy(), 1e-5, strict=True)


class Tracker(nn.Module):
    def __init__(self):
        self.register_buffer("level", np.zeros(3, np.float32))
        self.register_buffer("calls", np.array(0))

    def forward(self, x):
        self.level = x.mean(axis=0)
        self.calls = self.calls + 1
        self.calls = self.calls + 1
        return x - self.level


def test_assigned_buffers_are_averaged_over_slots():
    buffers = step(nn.Sequential(Tracker()), [ROWS[:4], ROWS[4:8]])
    np.testing.assert_allclose(buffers["0.level"], ROWS[:8].mean(0), 1e-6)
    np.testing.assert_array_equal(buffers["0.calls"], np.array(2), strict=True)


def test_a_local_pass_reads_and_keeps_its_assignments():
    model = Tracker()
    value, _ = tapes.value_and_grad(lambda x: model(x).sum())(ROWS)
    assert value == pytest.approx(0, abs=1e-4)
    assert model.calls == 2


def test_a_write_in_place_is_refused_with_the_fix():
    class Counter(Tracker):
        def forward(self, x):
            self.calls += 1

    with pytest.raises(ValueError, match="Assign instead"):
        emitted(Counter(), ROWS)


def test_statistics_of_a_stray_layer_are_not_dropped():
    stray = nn.BatchNorm1d(3)
    done = differentiate(lambda: stray(ROWS).sum(), rng=np.random.default_rng)
    with pytest.raises(ValueError, match="not part of the model"):
        name_statistics(nn.Linear(1, 1), done.statistics)
