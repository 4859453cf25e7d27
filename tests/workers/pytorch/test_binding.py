"""Weights are read where they lie, and deltas written where they are wanted."""

import numpy as np
import pytest

from tapes.devices import aligned_zeros, read_only
from tests.workers.jobs import rows
from tests.workers.pytorch.modules import between, job_of, loss
from tests.workers.pytorch.test_against_pytorch import Recomputed
from workers.models import model_for


def run(make=between, shift=0):
    """The weights' and parameters' addresses, what was handed out early, and the deltas."""
    seen, early = {}, {}

    def looking(model, batch):
        seen.update((name, x.data_ptr()) for name, x in model.named_parameters())
        return loss(model, batch)

    job, weights = job_of(make, loss=looking), {}
    for name, tensor in job.model.state_dict().items():
        memory = aligned_zeros(np.empty(tensor.numel() + shift, np.float32))[shift:]
        memory[...] = tensor.ravel().numpy()
        weights[name] = read_only(memory.reshape(tensor.shape))
    into = {name: np.zeros_like(array) for name, array in weights.items()}
    model = model_for(job, job.model)
    model.prepare(np, None, None)
    model.bind_late(weights.get)
    found = model.gradients(
        rows(8), 8, np.random.default_rng, into, lambda n, x, count: early.update({n: x.copy()})
    )
    assert all(found.deltas[name] is into[name] for name in into)
    return {name: x.ctypes.data for name, x in weights.items()}, seen, early, found.deltas


def test_parameters_are_the_bound_arrays_and_deltas_come_final_from_last_to_first():
    addresses, seen, early, deltas = run()
    assert seen == addresses
    assert [name[0] for name in early] == list("2200")
    np.testing.assert_equal(early, deltas)


def test_a_misaligned_weight_is_copied_so_that_its_address_changes_no_bit():
    _, seen, _, deltas = run(shift=1)
    assert not any(address % 64 for address in seen.values())
    np.testing.assert_equal(deltas, run()[3])


@pytest.mark.slow
def test_nothing_is_handed_out_early_if_a_nested_backward_pass_may_add_to_it():
    assert not run(lambda: between(Recomputed(is_reentrant=True)))[2]
