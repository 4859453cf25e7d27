"""Validation: each slot is measured on its own, and the measures are joined in row order."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tapes import MEANS, Collect, Mean, Named, Semigroup, nn
from tapes.autodiff import passes
from tapes.core.dispatch import value_of
from tapes.devices import fetch, on_host, to_host
from workers.data.sampling import ValidationSlots
from workers.job import Job
from workers.readers import as_dataset
from workers.worker.seeding import seeded_globals

Measures: TypeAlias = Mapping[str, Mean | list[Collect]]


class _Measures(Semigroup[Any]):
    def combine(self, left: Any, right: Any) -> Any:
        return MEANS.combine(left, right) if isinstance(left, Mean) else left + right


class _MissingColumnError(KeyError):
    def __str__(self) -> str:
        name, present = self.args
        return f"The job reads the column {name!r}, but the data to evaluate has only {present}."


class _Batch(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise _MissingColumnError(name, list(self))


def measure(
    job: Job,
    model: nn.Module,
    batch: Mapping[str, Any],
    rows: int,
    rng: passes.MakeRng,
    on_missing: Callable[[str], None] = lambda _: None,
) -> Measures:
    """The loss and metrics of one slot, on the host.

    A loss that reads a column which the batch lacks is left out, and `on_missing` is told the name.
    """
    batch = _Batch(batch)

    def run() -> Measures:
        try:
            loss = {"loss": job.loss(model, batch)}
        except _MissingColumnError as error:
            if not job.metrics:
                raise
            on_missing(error.args[0])
            loss = {}
        metrics = job.metrics(model, batch) if job.metrics else {}
        if not isinstance(metrics, Mapping):
            raise TypeError(
                "metrics must return named values, as in {'accuracy': ...}, "
                f"not {type(metrics).__name__}."
            )
        return _as_measures({**loss, **metrics}, rows)

    return passes.evaluate(run, rng=rng, keep_tapes=not all(map(on_host, batch.values())))


def _as_measures(values: Mapping[str, Any], rows: int) -> Measures:
    """From a device, all the numbers come in one transfer."""
    parts = {name: _numbers_in(value) for name, value in values.items()}
    fetched = iter(fetch([value_of(number) for numbers in parts.values() for number in numbers]))
    measures = {}
    for name, value in values.items():
        if numbers := [next(fetched) for _ in parts[name]]:
            value = Mean(*numbers) if isinstance(value, Mean) else numbers[0]
        measures[str(name)] = _as_measure(name, value, rows)
    return measures


def _numbers_in(value: Any) -> list[Any]:
    if isinstance(value, Mean):
        return [value.total, value.count]
    return [] if isinstance(value, Collect) else [value]


def _as_measure(name: str, value: Any, rows: int) -> Mean | list[Collect]:
    if isinstance(value, Collect):
        return [Collect(value.function, *(to_host(value_of(x)) for x in value.arrays))]
    if isinstance(value, Mean):
        return Mean(float(value.total), float(value.count))
    if getattr(value, "shape", ()) != () or not hasattr(value, "__float__"):
        found = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"The metric {name!r} must be a number, a Mean or a Collect, not {found}.")
    return Mean(float(value) * rows, rows)


def warn_of_no_loss(column: str) -> None:
    warnings.warn(
        f"The data to evaluate lacks the column {column!r}, which the loss reads, so only the "
        "metrics are computed.",
        stacklevel=1,
    )


def summarise(slots: Iterable[Measures]) -> dict[str, float]:
    totals = reduce(Named(_Measures()).combine, slots)
    return {
        name: float(_joined(total) if isinstance(total, list) else total)
        for name, total in totals.items()
    }


def _joined(parts: list[Collect]) -> Collect:
    columns = zip(*(part.arrays for part in parts), strict=True)
    return Collect(parts[0].function, *map(np.concatenate, columns))


def evaluate(job: Job, model: nn.Module, data: Any) -> dict[str, float]:
    """The job's loss and metrics on `data`, in this process."""
    slots = ValidationSlots(job, as_dataset(data), job.micro_batches or 1)

    def measured(slot: int) -> Measures:
        with seeded_globals(job.seed, "validation", slot):
            rows = slots.rows(slot)
            return measure(
                job, model, slots.data[rows], len(rows), slots.rng(slot), warn_of_no_loss
            )

    return summarise(map(measured, range(len(slots))))
