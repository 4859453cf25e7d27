"""Validation: each slot is evaluated on its own, and the results are joined in row order."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from tapes import MEANS, Collect, Mean
from workers.data.collating import dataset_for
from workers.data.sampling import ValidationSlots
from workers.job import Job
from workers.measures import SlotMetrics
from workers.models import model_for
from workers.worker.seeding import seeded_globals


def warn_of_no_loss(column: str) -> None:
    warnings.warn(
        f"The data to evaluate lacks the column {column!r}, which the loss reads, so only the "
        "metrics are computed.",
        stacklevel=1,
    )


def summarise(slots: Iterable[SlotMetrics]) -> dict[str, float]:
    parts = defaultdict(list)
    for metrics in slots:
        for name, part in metrics.items():
            parts[name].append(part)
    return {name: float(_joined(each)) for name, each in parts.items()}


def _joined(parts: list[Any]) -> Any:
    if isinstance(parts[0], Mean):
        return reduce(MEANS.combine, parts)
    columns = zip(*(part.arrays for part in parts), strict=True)
    return Collect(parts[0].function, *map(np.concatenate, columns))


def evaluate(job: Job, module: Any, data: Any) -> dict[str, float]:
    """The job's loss and metrics on `data`, in this process."""
    model = model_for(job, module)
    slots = ValidationSlots(job, dataset_for(data, job.collate), job.micro_batches or 1)

    def evaluate_slot(slot: int) -> SlotMetrics:
        with seeded_globals(job.seed, "validation", slot):
            rows = slots.rows(slot)
            return model.evaluate(slots.load(rows), len(rows), slots.rng(slot), warn_of_no_loss)

    return summarise(map(evaluate_slot, range(len(slots))))
