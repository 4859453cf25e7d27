"""All that the trainer knows of a user's model, loss and metrics."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, Self, TypeAlias

import numpy as np

from tapes import Collect, Mean, Weight, nn
from tapes.autodiff.arguments import enclosing_rng
from tapes.autodiff.passes import Pass, differentiate, evaluate
from tapes.compiler.compiled import Compiled
from tapes.core.dispatch import value_of
from tapes.core.scope import MakeRng, Scope, inside
from tapes.core.tables import Table
from tapes.devices import Array, ArrayModule, fetch, on_host, start_fetch, to_device, to_host
from tapes.devices.recording import announce
from tapes.nn.buffers import fold_statistics, name_statistics
from workers.job import Job

Batch: TypeAlias = Mapping[str, Any]
Arrays: TypeAlias = dict[str, Array]
SlotMetrics: TypeAlias = Mapping[str, Mean | Collect]
ReadRows: TypeAlias = Callable[..., Array]  # from a table's name, and what its `source` takes
OnMissing: TypeAlias = Callable[[str], None]
OnDelta: TypeAlias = Callable[[str, Array, float], None]  # a weight's name and delta; the count


class Gradients(NamedTuple):
    value: Mean  # the loss, on the host
    is_trainable: bool  # whether the loss depends on a trainable weight
    deltas: dict[str, Any]  # of the loss's total: an array or `SparseRows` for each weight used
    statistics: Arrays  # sums on the host, which update the buffers


class Model(Protocol):
    """A user's module with the job's loss and metrics. Weights and buffers go by name.

    Results depend only on the bound weights and buffers, the batch and the generator that `rng`
    makes, so any worker gets the same bits. No method writes to a bound array.
    """

    def trainable_weights(self) -> Mapping[str, Weight]:
        """Each one's spec and initial values, in the same order in every process."""

    def statistics_folder(self) -> Callable[[Arrays, Arrays], Arrays]:
        """The leader's function from the buffers and a step's statistics to the new buffers."""

    def prepare(self, device: ArrayModule, read_rows: ReadRows, idle: Callable[[], None]) -> None:
        """Get ready to train. Call `idle` whenever the device has work queued and the host none."""

    def bind_weights(self, weights: Mapping[str, Array]) -> None:
        """Use these arrays as the dense weights, without a copy."""

    def bind_late(self, read: Callable[[str], Array]) -> None:
        """Get each dense weight from `read`, which may wait for it, only when it is first used."""

    def bind_buffers(self, buffers: Mapping[str, Array]) -> None: ...

    def gradients(
        self,
        batch: Batch,
        rows: int,
        rng: MakeRng,
        into: Arrays | None,
        on_delta: OnDelta | None = None,
    ) -> Gradients:
        """One slot's loss and, unless `into` is None, its deltas and statistics.

        A dense delta may be written to its array in `into`, which is then returned as that delta.
        On a CPU, `on_delta` may get a dense delta early and once, unless the loss counts no row.
        From then on, the model does not write to that weight's array in `into`.
        """

    def evaluate(self, batch: Batch, rows: int, rng: MakeRng, on_missing: OnMissing) -> SlotMetrics:
        """One slot's loss and metrics in evaluation mode, on the host.

        A loss that reads a column which the batch lacks is left out; `on_missing` gets the name.
        """


class TapeModel(Model):
    """A `tapes.nn.Module`, run op by op or, with `compile`, replayed.

    State: the module, which holds the bound arrays, and the compiled functions' traces.
    """

    def __init__(
        self, job: Job, module: nn.Module, compile: bool, on_eager: Callable[[str], None] | None
    ) -> None:
        self._loss, self._metrics, self._module = job.loss, job.metrics, module
        self._compile, self._on_eager = compile, on_eager
        self._differentiate: Callable[..., Pass] = _differentiate
        self._measure: Callable[..., tuple[str | None, dict[str, Any]]] = _measure
        self._weights = module.named_weights()
        self._names = {weight: name for name, weight in self._weights.items()}
        self._early = _EarlyDeltas(self._names)
        self._device: ArrayModule | None = None  # set once it is prepared for training

    def trainable_weights(self) -> dict[str, Weight]:
        return {name: weight for name, weight in self._weights.items() if weight.is_trainable}

    def statistics_folder(self) -> Callable[[Arrays, Arrays], Arrays]:
        return partial(fold_statistics, self._module)  # it is pickled, so it leaves the loss out

    def prepare(self, device: ArrayModule, read_rows: ReadRows, idle: Callable[[], None]) -> None:
        self._device, self._idle = device, idle
        self._module.train()
        if self._compile and device is np:
            title = "Part of the job"  # the same for both, so that one line gets one message
            self._differentiate = Compiled(_differentiate, title, self._on_eager, out="into")
            self._measure = Compiled(_measure, title, self._on_eager)
        for name, weight in self._weights.items():
            if not weight.is_trainable:
                weight.data = to_device(weight.data, device)
            elif isinstance(weight, Table):
                weight.source = partial(read_rows, name)

    def bind_weights(self, weights: Mapping[str, Array]) -> None:
        for name, array in weights.items():
            self._weights[name].data = array

    def bind_late(self, read: Callable[[str], Array]) -> None:
        for name, weight in self._weights.items():
            if weight.is_trainable and not weight.is_sparse:
                weight._await(partial(read, name))

    def bind_buffers(self, buffers: Mapping[str, Array]) -> None:
        self._module.bind_buffers(buffers)

    def gradients(
        self,
        batch: Batch,
        rows: int,
        rng: MakeRng,
        into: Arrays | None,
        on_delta: OnDelta | None = None,
    ) -> Gradients:
        downloads = []

        def download(loss: Mean, statistics: Mapping[Any, Array]) -> None:
            # It waits for the forward pass alone, so the host works on during the backward pass.
            downloads.append(start_fetch([loss.count, loss.total, *statistics.values()]))

        with inside(Scope(rng, is_recording=False)):
            found = self._differentiate(
                self._loss,
                self._module,
                batch,
                rows,
                into=into and {self._weights[name]: array for name, array in into.items()},
                after_forward=None if self._device is np else download,
                early=self._early.begin(on_delta) if on_delta and self._device is np else None,
            )
        loss, sums = found.value, found.statistics
        if downloads:
            self._idle()
            count, total, *values = downloads[0]()
            loss, sums = Mean(total, count), dict(zip(sums, values, strict=True))
        if into is None:
            return Gradients(loss, found.is_trainable, {}, {})
        statistics = name_statistics(self._module, sums)
        if foreign := found.deltas.keys() - self._names.keys():
            raise ValueError(
                f"The loss uses a weight of shape {foreign.pop().shape} that is not part of the "
                "model it was given, so it would never be trained. Reach weights through loss's "
                "`model` argument, and make each an attribute of the model."
            )
        deltas = {self._names[weight]: delta for weight, delta in found.deltas.items()}
        return Gradients(loss, found.is_trainable, deltas, statistics)

    def evaluate(self, batch: Batch, rows: int, rng: MakeRng, on_missing: OnMissing) -> SlotMetrics:
        module = self._module

        def run() -> SlotMetrics:
            missing, values = self._measure(self._loss, self._metrics, module, batch)
            if missing is not None:
                on_missing(missing)
            return _fetch_metrics(values, rows)

        module.eval()
        try:
            return evaluate(run, rng=rng, keep_tapes=not all(map(on_host, batch.values())))
        finally:
            if self._device is not None:
                module.train()


def model_for(
    job: Job, module: Any, *, compile: bool = False, on_eager: Callable[[str], None] | None = None
) -> Model:
    """The right kind of `Model` for `module`, which is the job's model or a copy of it.

    `on_eager` is told why a function that was to be compiled runs eagerly.
    """
    return TapeModel(job, module, compile, on_eager)


class _EarlyDeltas:
    """Hands out deltas during a backward pass. Traces refer to it, so one serves every slot.

    State: the slot's listener, and the names of the deltas that it has had.
    """

    def __init__(self, names: Mapping[Weight, str]) -> None:
        self._names = names

    def begin(self, listener: OnDelta) -> Self:
        self._listener, self._given = listener, set[str]()
        return self

    def options(self, into: Mapping[Weight, Array]) -> dict[str, Any]:
        """For `differentiate`. A pass that is run again must spare the arrays handed out."""
        counts: list[Any] = []

        def on_delta(weight: Weight, delta: Any) -> None:
            if weight in into:
                announce(self._give, self._names[weight], delta, counts[0])

        return {
            "into": {w: array for w, array in into.items() if self._names[w] not in self._given},
            "after_forward": lambda loss, _: counts.append(value_of(loss.count)),
            "on_delta": on_delta,
        }

    def _give(self, name: str, delta: Array, count: Any) -> None:
        if count and name not in self._given:
            self._given.add(name)
            self._listener(name, delta, float(count))


def _differentiate(
    loss: Any,
    module: nn.Module,
    batch: Batch,
    rows: int,
    *,
    into: Any,
    after_forward: Any,
    early: _EarlyDeltas | None,
) -> Pass:
    return differentiate(
        partial(loss, module, batch),
        rng=enclosing_rng(),
        rows=rows,
        backward=into is not None,
        **early.options(into) if early else {"into": into, "after_forward": after_forward},
    )


def _measure(
    loss: Any, metrics: Any, module: nn.Module, batch: Batch
) -> tuple[str | None, dict[str, Any]]:
    """The column that the loss needs and the batch lacks, if any; and the loss and the metrics."""
    batch, missing, values = _Batch(batch), None, {}
    try:
        values["loss"] = loss(module, batch)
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


def _fetch_metrics(values: Mapping[str, Any], rows: int) -> SlotMetrics:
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
    if getattr(value, "shape", ()) != () or not hasattr(value, "__float__"):
        found = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise TypeError(f"The metric {name!r} must be a number, a Mean or a Collect, not {found}.")
    return Mean(float(value) * rows, rows)
