"""The named values that a job's loss and metrics return, checked and brought to the host."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

from tapes import Collect, Mean
from tapes.core.dispatch import value_of
from tapes.devices import fetch, to_host

Batch: TypeAlias = Mapping[str, Any]
SlotMetrics: TypeAlias = Mapping[str, Mean | Collect]


def split_loss(returned: Any) -> tuple[Any, dict[str, Any]]:
    """What is to be minimised, and the plain values of the terms that are only reported."""
    if not isinstance(returned, Mapping):
        return returned, {}
    if "loss" not in returned:
        raise ValueError(
            f"The loss returned the terms {list(returned)}, but none is named 'loss'. That is the "
            "one to minimise, as in {'loss': fit + penalty, 'fit': fit}."
        )
    return returned["loss"], {k: _term(k, x) for k, x in returned.items() if k != "loss"}


def _term(name: str, value: Any) -> Any:
    if isinstance(value, Mean):
        return Mean(value_of(value.total), value.count)
    if isinstance(value, Collect):
        raise TypeError(f"The loss's term {name!r} is a Collect. Return that from `metrics`.")
    _require_number(
        value := value_of(value), f"The loss's term {name!r} must be a number or a Mean"
    )
    return value


def _require_number(value: Any, rule: str) -> None:
    if getattr(value, "shape", ()) != () or not hasattr(value, "__float__"):
        found = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"{rule}, not {found}.")


def measure(
    loss: Any, metrics: Any, module: Any, batch: Batch
) -> tuple[str | None, dict[str, Any]]:
    """The column that the loss needs and the batch lacks, if any; and all the named values."""
    batch, missing, values = _Batch(batch), None, {}
    try:
        value, terms = split_loss(loss(module, batch))
        values = {"loss": value, **terms}
    except _MissingColumnError as error:
        if not metrics:
            raise
        missing = error.args[0]
    named = metrics(module, batch) if metrics else {}
    if not isinstance(named, Mapping):
        raise TypeError(
            "metrics must return named values, as in {'accuracy': ...}, "
            f"not {type(named).__name__}."
        )
    return missing, {**values, **named}


class _MissingColumnError(KeyError):
    def __str__(self) -> str:
        name, present = self.args
        return f"The job reads the column {name!r}, but the data to evaluate has only {present}."


class _Batch(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise _MissingColumnError(name, list(self))


def fetch_metrics(values: Mapping[str, Any], rows: int) -> SlotMetrics:
    """From a device, all the numbers come in one transfer."""
    parts = {name: _numbers_in(value) for name, value in values.items()}
    fetched = iter(fetch([value_of(number) for numbers in parts.values() for number in numbers]))
    metrics = {}
    for name, value in values.items():
        if numbers := [next(fetched) for _ in parts[name]]:
            value = Mean(*numbers) if isinstance(value, Mean) else numbers[0]
        metrics[str(name)] = _as_metric(name, value, rows)
    return metrics


def _numbers_in(value: Any) -> list[Any]:
    if isinstance(value, Mean):
        return [value.total, value.count]
    return [] if isinstance(value, Collect) else [value]


def _as_metric(name: str, value: Any, rows: int) -> Mean | Collect:
    if isinstance(value, Collect):
        return Collect(value.function, *(to_host(value_of(x)) for x in value.arrays))
    if isinstance(value, Mean):
        return Mean(float(value.total), float(value.count))
    _require_number(value, f"The metric {name!r} must be a number, a Mean or a Collect")
    return Mean(float(value) * rows, rows)
