"""What a worker gets from a `Plan`."""

import numpy as np

from tests.workers.jobs import small_job
from workers.plan import Plan


def test_a_working_model_may_write_to_its_own_arrays():
    job = small_job()
    job.model[0].scratch = np.zeros(1 << 16)
    job.model[0].scratch.flags.writeable = False  # as it arrives in an actor
    Plan(job, 1, None, 0).working_model()[0].scratch += 1
    assert not job.model[0].scratch.any()
