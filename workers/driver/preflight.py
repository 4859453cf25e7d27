"""Checks that refuse a job that is bound to fail, before any process starts."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from parameter_server.modes import Async, LocalSGD, Sync
from parameter_server.optim.combining import check_optimizer, rates_at
from parameter_server.optim.schedules import after_cuts
from tapes.kernels import plain_only
from workers.data.datasets import Dataset
from workers.driver import determinism
from workers.job import Job, usual_goal
from workers.plan import Plan
from workers.runs.captured import plateaus_of
from workers.worker.evaluation import warn_of_no_loss
from workers.worker.replica import Replica

_BLOCK_ELEMENTS = 1 << 20


def check(plan: Plan) -> None:
    job, layout = plan.job, plan.layout
    if not layout.dense and not layout.tables:
        raise ValueError(
            "The model has no trainable weight: it has none at all, or all are frozen."
        )
    check_optimizer(job.optimizer, list(layout.dense), list(layout.tables))
    if layout.tables and not isinstance(job.mode, Sync):
        raise ValueError(
            f"The sparse table {next(iter(layout.tables))!r} needs mode=Sync(): its rows are read "
            f"from the servers during a step, so {job.mode!r} has no snapshot of them to work from."
        )
    if layout.tables and job.ema:
        raise ValueError(
            f"ema cannot be used with the sparse table {next(iter(layout.tables))!r}: a step would "
            "have to move the average of every row. Use sparse=False, or freeze the table."
        )
    if job.ema and (share := job.ema**plan.steps) > 0.5:
        warnings.warn(
            f"With ema={job.ema} and {plan.steps:,} steps, {share:.0%} of the result is still the "
            "initial weights. Lower ema, or train for longer.",
            stacklevel=5,
        )
    if isinstance(job.mode, LocalSGD):
        check_optimizer(job.mode.outer, list(layout.dense), [])
    if isinstance(job.mode, Async) and plan.has_residuals:
        raise ValueError(
            f"{job.compression!r} cannot be used with Async: its state passes from one step of a "
            "slot to the next, and Async computes those steps at the same time. Use Half(), or "
            "Sync or LocalSGD."
        )
    with plain_only():
        _dry_run(plan)


def check_plateaus(job: Job, optimizers: Mapping[str, Any]) -> None:
    """`optimizers` are copies of the job's, whose schedules may be called."""
    plateaus = plateaus_of(job)
    if plateaus and job.validation is None:
        raise ValueError("ReduceOnPlateau needs validation data: give the Job `validation`.")
    with after_cuts(dict.fromkeys(plateaus, 0)):  # one that was not found raises when it is called
        for optimizer in optimizers.values():
            rates_at(optimizer, 0)


def _dry_run(plan: Plan) -> None:
    """Run the user's functions once, forward only, on the rows likeliest to be out of range."""
    job, replica = plan.job, determinism.initial_replica(plan)
    slots = _with_extremes(plan.batches.rows(0, 0), job.train)
    passes = [replica.run(rows, 0, 0, backward=False) for rows in slots]
    counted = [each for each in passes if each.value.count]  # a slot may be masked out entirely
    if counted and not any(each.is_trainable for each in counted):
        raise ValueError(
            "The loss touches no trainable weight, so nothing would be learned. Compute it "
            "from the `model` that it is given, with no .value or .item() on the way."
        )
    if not plan.model.trains_on_one_row:
        _try_one_row(plan, replica)
    plan.first_loss = determinism.first_loss(plan, replica)
    if job.validation is None:
        return
    names: Mapping[str, Any] = {}
    for rows in _with_extremes(plan.batches.validation.rows(0), job.validation):
        names = replica.validate(0, 0, rows, on_missing=warn_of_no_loss)
    for watcher in filter(None, [job.best, *plateaus_of(job).values()]):
        kind, metric = type(watcher).__name__, watcher.metric
        if metric not in names:
            raise ValueError(f"{kind} watches {metric!r}, but the metrics are {list(names)}.")
        if watcher.goal == "min" and usual_goal(metric) == "max":
            warnings.warn(
                f"{kind} takes the lowest {metric} for the best. Did you mean goal='max'?",
                stacklevel=5,
            )


def _try_one_row(plan: Plan, replica: Replica) -> None:
    """An epoch's last batch may leave a slot a single row, which PyTorch's batch norm refuses."""
    last = len(plan.job.train) % plan.job.batch_size
    if not 0 < last < 2 * plan.slots or plan.steps < plan.batches.steps_per_epoch:
        return
    try:
        replica.run(plan.batches.rows(0, 0)[:1], 0, 0, backward=False)
    except Exception as error:
        error.add_note(
            f"An epoch's last batch has {last} rows, so one of its {plan.slots} slots has a single "
            f"row. Drop those rows, or choose a batch_size that leaves at least {2 * plan.slots}."
        )
        raise


def _with_extremes(rows: np.ndarray, data: Dataset) -> list[np.ndarray]:
    """Slots like `rows` that between them hold the least and greatest of each integer column."""
    extremes: set[int] = set()
    for column in (data.columns or {}).values():
        # Bytes are pixels or text, and there can be a great many.
        if column.dtype.kind in "iu" and column.size and (column.itemsize > 1 or column.ndim == 1):
            extremes |= {_row_of(column, np.min), _row_of(column, np.max)}
    wanted = list(dict.fromkeys([*sorted(extremes), *rows.tolist()]))
    ends = range(len(rows), max(len(extremes), 1) + len(rows), len(rows))
    return [np.array(wanted[:end][-len(rows) :]) for end in ends]


def _row_of(column: np.ndarray, extreme: Callable[[np.ndarray], Any]) -> int:
    """A block at a time, since `argmin` would copy a read-only or strided column whole."""
    width = column.size // len(column)
    size = max(_BLOCK_ELEMENTS // width, 1)
    found = np.array([extreme(column[at : at + size]) for at in range(0, len(column), size)])
    start = int((found == extreme(found)).argmax()) * size
    return start + int((column[start : start + size] == extreme(found)).argmax()) // width
