"""Warnings for a job whose own code makes its weights depend on the workers.

One probe serves every check: the loss of the first slot, from the initial weights. It is computed
twice before the run, once by a worker as part of it, and after it if `on_step` could change it.
"""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from parameter_server.optim import describe
from tapes.core.tables import Table
from tapes.kernels import plain_only
from workers.driver.reporter import OnStep
from workers.job import Job
from workers.models import kind_of
from workers.plan import Plan
from workers.runs.captured import generator_states, optimizers_of, schedule_values
from workers.runs.checksums import checksum
from workers.worker.replica import Replica

_REPEATS_OF_A_TRANSFORM = 3  # so that even a single coin flip is likely to show
_CHECK_SECONDS = 2.0


class _Probe(NamedTuple):
    batch: dict[str, int]  # each column's checksum
    loss: float


def initial_replica(plan: Plan) -> Replica:
    """The model at step 0, in this process. No table is built."""
    seed, weights = plan.job.seed, plan.server_config.weights
    tables = {n: w.initial_lookup(seed, n) for n, w in weights.items() if isinstance(w, Table)}
    replica = Replica(plan, np, lambda name, *asked: tables[name](*asked))
    replica.bind_weights({name: weights[name].initial(seed, name) for name in plan.layout.dense})
    return replica


def first_loss(plan: Plan, replica: Replica) -> float | None:
    """The probe's value; or None, with a warning, if it does not repeat."""
    repeats = _REPEATS_OF_A_TRANSFORM if plan.job.transform or plan.job.collate else 1
    functions = {name: getattr(plan.job, name) for name in ("collate", "transform", "loss")}
    before = generator_states(functions)
    first, *others = (_probe(plan, replica) for _ in range(1 + repeats))
    after = generator_states(functions)
    if drawn := [name for name, state in after.items() if before.get(name) != state]:
        part, _, name = drawn[0].partition(": ")
        fault = f"{part} draws from a generator of its own, {name}, as each worker's copy would"
    elif any(each.batch != first.batch for each in others):
        part = "collate, transform" if plan.job.collate else "transform"
        fault = f"{part} or data set gave two results for the same rows"
    elif not all(_is_close(each.loss, first.loss, 0) for each in others):
        fault = "loss or model gave two results for the same rows"
    else:
        return first.loss
    warnings.warn(
        f"The job's {fault}, so the weights will depend on the workers, and on crashes. Keep no "
        "state between calls, and draw from tapes.rng(), a transform's `rng`, np.random or random, "
        "which are seeded for each slot.",
        stacklevel=2,
    )
    return None


def compare_with_worker(plan: Plan, loss: float, device: str) -> None:
    """The driver's kernels are the plain ones, so the two agree only to rounding."""
    if plan.first_loss is None or plan.job.warm_start:  # the driver has only initial values
        return
    if device != "cpu" and not plan.model.draws_alike_on_devices:
        return
    is_rough = device != "cpu" or any(s.dtype.itemsize < 4 for s in plan.layout.dense.values())
    if not _is_close(plan.first_loss, loss, 2e-2 if is_rough else 1e-4):
        warnings.warn(
            f"A worker found a loss of {loss:.6g} for the first slot, and the driver "
            f"{plan.first_loss:.6g}, so the weights will not be those of workers=0. The job reads "
            "something that differs there, such as an environment variable, a file, a global that "
            "cannot be sent, or the state of an installed package. Read it in job(), and let the "
            "loss capture the value.",
            stacklevel=2,
        )


@contextmanager
def warning_of_changes(job: Job, plan: Plan, on_step: OnStep) -> Iterator[OnStep]:
    """Yield a wrapped `on_step` that warns if it changes `job`, from which `plan` was made."""
    before, checked_at = _settings(job), time.monotonic()

    def check_settings() -> None:
        nonlocal checked_at
        checked_at = time.monotonic()
        if changed := [name for name, value in _settings(job).items() if before.get(name) != value]:
            checked_at = math.inf
            warnings.warn(
                f"on_step changed {changed[0]} during the run. Workers never see such a change, "
                "and workers=0 does not as a rule. Make a rate a function of the step; for "
                "other changes, stop the run and start another from its weights.",
                stacklevel=1,
            )

    def checked(row: dict[str, Any]) -> object:
        answer = on_step(row)
        if time.monotonic() - checked_at > _CHECK_SECONDS:
            check_settings()
        return answer

    yield checked
    if checked_at < math.inf:
        check_settings()
    if plan.first_loss is None:  # the job was reported before the run
        return
    now = plan.first_loss
    with suppress(Exception), plain_only():  # the run has ended well, whatever happens here
        now = _probe(plan, initial_replica(plan)).loss
    if not _is_close(now, plan.first_loss, 0):
        warnings.warn(
            "Something that the job's loss or transform reads changed during the run, perhaps in "
            "on_step. Such a change reaches the job with workers=0 only, so the weights depend on "
            "the workers. To change a job on any workers, stop the run and resume it.",
            stacklevel=2,
        )


def _settings(job: Job) -> dict[str, str]:
    captured, lengths = schedule_values(job)
    settings = captured | lengths | {f"the {k}": describe(v) for k, v in optimizers_of(job).items()}
    weights = kind_of(job.model).trainable(job.model).items()
    return settings | {f"whether {name!r} is frozen": str(answer) for name, answer in weights}


def _probe(plan: Plan, replica: Replica) -> _Probe:
    rows = plan.batches.rows(0, 0)
    batch = replica.load(rows, 0, 0)
    checksums = {name: checksum(x) for name, x in batch.items() if isinstance(x, np.ndarray)}
    value = replica.run_on(batch, len(rows), 0, 0, backward=False).value
    return _Probe(checksums, float(value.total) / float(value.count) if value.count else 0.0)


def _is_close(a: float, b: float, tolerance: float) -> bool:
    """A loss that is not finite is reported elsewhere. One near zero is mostly rounding."""
    is_finite = math.isfinite(a) and math.isfinite(b)
    return not is_finite or math.isclose(a, b, rel_tol=tolerance, abs_tol=tolerance / 100)
