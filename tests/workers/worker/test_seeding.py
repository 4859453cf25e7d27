"""`np.random` and `random` are seeded for each slot, and restored afterwards."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.workers.jobs import loss, rows, small_job, train_here
from workers import train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def globally_noisy_job():
    def transform(batch, _rng):
        return batch | {"x": batch["x"] + np.random.normal(size=batch["x"].shape).astype("f")}

    def noisy(model, batch):
        return loss(model, batch) * (1 + random.random() + np.random.rand())

    return small_job(transform=transform, loss=noisy, steps=6)


@pytest.mark.slow
def test_global_generators_are_seeded_on_workers_as_in_the_driver(ray_session):
    job = globally_noisy_job()
    there, here = train(job, workers=2, progress=False), train_here(job)
    assert (there.fingerprint, there.metrics) == (here.fingerprint, here.metrics)


def test_global_generators_give_each_slot_its_own_draws_and_are_put_back():
    drawn = {}

    def transform(batch, _rng):
        drawn[tuple(batch["row"])] = np.random.rand(), random.random()
        return batch

    def seed():
        np.random.seed(5)
        random.seed(5)
        np.random.normal()  # which leaves a spare one

    seed()
    expected = np.random.normal(size=3).tolist(), random.random()
    seed()
    train_here(small_job(transform=transform, steps=2))
    assert (np.random.normal(size=3).tolist(), random.random()) == expected
    assert len(set(drawn.values())) >= 12


def test_a_data_set_that_draws_from_a_global_generator_resumes(tmp_path):
    class Jittered:
        data = rows(100)

        def __len__(self):
            return 100

        def __getitem__(self, row):
            return {
                "x": self.data["x"][row] + np.float32(random.random()),
                "y": self.data["y"][row],
            }

    train_here(small_job(train=Jittered(), steps=2), run_dir=tmp_path)
    job = small_job(train=Jittered(), steps=4)
    assert train_here(job, run_dir=tmp_path, resume=True).fingerprint == train_here(job).fingerprint


def test_runs_in_two_threads_do_not_disturb_each_others_draws():
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(train_here, [globally_noisy_job(), globally_noisy_job()]))
    assert {each.fingerprint for each in results} == {train_here(globally_noisy_job()).fingerprint}
