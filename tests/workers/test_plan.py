"""What a worker gets from a `Plan`."""

import pickle

import numpy as np

from tapes import Weight, nn
from tests.workers.jobs import small_job, train_here
from workers.plan import Plan


def test_a_working_model_may_write_to_its_own_arrays():
    job = small_job()
    job.model[0].scratch = np.zeros(1 << 16)
    job.model[0].scratch.flags.writeable = False  # as it arrives in an actor
    Plan(job, 1, None, 0).working_model()[0].scratch += 1
    assert not job.model[0].scratch.any()


def test_servers_are_not_sent_frozen_weights():
    job = small_job(model=nn.Sequential(nn.Linear(6, 3), nn.BatchNorm1d(3)))
    job.model.frozen = Weight(np.ones(1 << 18, np.float32))
    job.model.frozen.is_trainable = False
    assert len(pickle.dumps(Plan(job, 1, None, 0).server_config)) < 1 << 15


class Restoring(nn.Linear):
    def __setstate__(self, state):
        vars(self).update(state, width=state["weight"].shape[1])


def test_a_model_may_read_its_weights_as_it_is_copied():
    assert train_here(small_job(model=Restoring(6, 3), steps=2)).model.width == 6
