"""Seeded schedules of faults; scripts/schedules.py runs any number more."""

import pytest

from scripts import schedules


@pytest.mark.parametrize("first", range(0, 200, 50))
@pytest.mark.slow
def test_schedules_keep_the_invariants_and_the_bits(first):
    for seed in range(first, first + 50):
        try:
            assert schedules.run_schedule(seed).steps == schedules.STEPS
        except Exception as error:
            error.add_note(f"Replay it: python scripts/schedules.py --seed {seed}")
            raise


def test_a_seed_replays_its_schedule():
    def timeline(seed):
        return [(row["seconds"], row["updates"]) for row in schedules.run_schedule(seed).history]

    seed = schedules.KINDS.index("async")
    assert timeline(seed) == timeline(seed) != timeline(seed + len(schedules.KINDS))


def test_schedules_catch_a_server_that_restarts_from_fresh_weights(monkeypatch):
    monkeypatch.setattr("workers.driver.supervisor.scatter", lambda *_: None)
    with pytest.raises(AssertionError, match="differ"):
        for seed in range(50):
            schedules.run_schedule(seed)


def test_many_losses_in_one_step_do_not_leave_its_timeouts_long():
    """This seed loses two workers and several frames in one step."""
    assert schedules.run_schedule(7634).history[-1]["seconds"] < 1000
