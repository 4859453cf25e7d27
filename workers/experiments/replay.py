"""Computing a run's weights again, in this process, whatever order its updates came in."""

import copy
import os
from dataclasses import replace

from parameter_server.protocol.scheduler import Recorded
from workers.driver.warm_start import WarmStart
from workers.job import Job
from workers.plan import Plan
from workers.result import load
from workers.runs.captured import plateaus_of
from workers.runs.directory import RunDirectory
from workers.runs.history import Row
from workers.runs.identity import differences, identity, warn_of_changes
from workers.training import train


def replay(run_dir: str | os.PathLike[str], job: Job, *, progress: bool = False) -> str:
    """The fingerprint that `job` reaches along the run's history. The run is only read."""
    result, settings = load(run_dir, job), RunDirectory(run_dir).settings()
    slots, steps = settings["job"]["micro_batches"], settings["result"]["weights_step"]
    started = copy.copy(job)
    if job.warm_start is not None:
        warm_start = WarmStart(job, RunDirectory(run_dir), settings.get("warm_start"))
        started.model = warm_start.model()
    plan = Plan(started, job.micro_batches or slots, None, 1)
    if changed := differences(settings, given := identity(plan, settings)):
        raise ValueError(
            f"This is not the job that was trained in {run_dir}: {'; '.join(changed[:10])}. "
            "Change that back, or name the right file with --job FILE."
        )
    warn_of_changes(settings, given)
    mode = job.mode
    if mode.updates_per_slot:
        mode = Recorded(None, mode.damping, _updates(result.history[:steps], steps, slots))
    again = replace(job, mode=mode, micro_batches=slots, steps=steps, epochs=None, best=None)
    if plateaus_of(job):
        _require_same_validations(plan, result.history[:steps])
    else:  # validation only chose the step, which is known now
        again = replace(again, validation=None, validate_every=None)
    device = settings.get("placement", {}).get("device", "cpu")
    return train(again, workers=0, device=device, progress=progress).fingerprint


def _require_same_validations(plan: Plan, history: list[Row]) -> None:
    validated = {row["step"] for row in history if "validation" in row}
    step = plan.next_validation(0)
    while step is not None and step < min(len(history), plan.steps):
        if step not in validated:
            raise ValueError(
                f"The job validates at step {step:,}, and the run did not. ReduceOnPlateau follows "
                "the validations, so a replay needs the validate_every of the whole run."
            )
        step = plan.next_validation(step)


def _updates(history: list[Row], steps: int, slots: int) -> tuple[tuple[int, int, int], ...]:
    updates = tuple(
        (step - 1, slot, staleness)
        for row in history
        for step, slot, staleness in row.get("updates", ())
    )
    expected = [(step, slot) for step in range(steps) for slot in range(slots)]
    is_complete = sorted(update[:2] for update in updates) == expected
    if not is_complete or not all(0 <= each[2] <= place for place, each in enumerate(updates)):
        raise ValueError(
            f"The run's history.jsonl is damaged: it does not list each slot of the first "
            f"{steps:,} steps once, with a possible staleness. It cannot be replayed."
        )
    return updates
