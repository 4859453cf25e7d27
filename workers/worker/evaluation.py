"""Validation: each slot is evaluated on its own, and the results are joined in row order."""

import warnings
from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np

from tapes import MEANS, Collect, Mean, Named, Semigroup
from workers.data.datasets import as_dataset
from workers.data.sampling import ValidationSlots
from workers.job import Job
from workers.models import model_for
from workers.models.base import SlotMetrics
from workers.worker.seeding import seeded_globals


class _MeansOrLists(Semigroup[Any]):
    def combine(self, left: Any, right: Any) -> Any:
        return MEANS.combine(left, right) if isinstance(left, Mean) else left + right


def warn_of_no_loss(column: str) -> None:
    warnings.warn(
        f"The data to evaluate lacks the column {column!r}, which the loss reads, so only the "
        "metrics are computed.",
        stacklevel=1,
    )


def summarise(slots: Iterable[SlotMetrics]) -> dict[str, float]:
    totals = reduce(Named(_MeansOrLists()).combine, slots)
    return {
        name: float(_joined(total) if isinstance(total, list) else total)
        for name, total in totals.items()
    }


def _joined(parts: list[Collect]) -> Collect:
    columns = zip(*(part.arrays for part in parts), strict=True)
    return Collect(parts[0].function, *map(np.concatenate, columns))


def evaluate(job: Job, module: Any, data: Any) -> dict[str, float]:
    """The job's loss and metrics on `data`, in this process."""
    model = model_for(job, module)
    slots = ValidationSlots(job, as_dataset(data), job.micro_batches or 1)

    def evaluate_slot(slot: int) -> SlotMetrics:
        with seeded_globals(job.seed, "validation", slot):
            rows = slots.rows(slot)
            return model.evaluate(slots.data[rows], len(rows), slots.rng(slot), warn_of_no_loss)

    return summarise(map(evaluate_slot, range(len(slots))))
