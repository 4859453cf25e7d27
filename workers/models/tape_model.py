"""A `tapes.nn.Module` behind the model seam."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self

import numpy as np

from tapes import Mean, Weight, nn
from tapes.autodiff.arguments import enclosing_rng
from tapes.autodiff.passes import Pass, differentiate, evaluate
from tapes.compiler.compiled import Compiled
from tapes.core.dispatch import value_of
from tapes.core.scope import MakeRng, Scope, inside
from tapes.core.tables import Table
from tapes.devices import Array, ArrayModule, on_host, start_fetch, to_device
from tapes.devices.recording import announce
from tapes.nn.buffers import name_statistics
from workers.job import Job
from workers.measures import Batch, SlotMetrics, fetch_metrics, measure, split_loss
from workers.models.model import Arrays, Gradients, Model, OnDelta, OnMissing, ReadRows


class TapeModel(Model):
    """A `tapes.nn.Module`, run op by op or, with `compile`, replayed.

    State: the module, which holds the bound arrays, and the compiled functions' traces.
    """

    def __init__(
        self, job: Job, module: nn.Module, compile: bool, on_eager: Callable[[str], None] | None
    ) -> None:
        self._loss, self._metrics, self._module = job.loss, job.metrics, module
        self._compile, self._on_eager = compile, on_eager
        self._differentiate: Callable[..., tuple[Pass, dict[str, Any]]] = _differentiate
        self._measure: Callable[..., tuple[str | None, dict[str, Any]]] = measure
        self._weights = module.named_weights()
        self._names = {weight: name for name, weight in self._weights.items()}
        self._early = _EarlyDeltas(self._names)
        self._device: ArrayModule | None = None  # set once it is prepared for training

    def prepare(self, device: ArrayModule, read_rows: ReadRows, idle: Callable[[], None]) -> None:
        self._device, self._idle = device, idle
        self._module.train()
        if self._compile and device is np:
            title = "Part of the job"  # the same for both, so that one line gets one message
            self._differentiate = Compiled(_differentiate, title, self._on_eager, out="into")
            self._measure = Compiled(measure, title, self._on_eager)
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
            found, terms = self._differentiate(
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
        means = fetch_metrics(terms, rows) if terms else {}
        if into is None:
            return Gradients(loss, found.is_trainable, {}, {}, means)
        statistics = name_statistics(self._module, sums)
        if foreign := found.deltas.keys() - self._names.keys():
            raise ValueError(
                f"The loss uses a weight of shape {foreign.pop().shape} that is not part of the "
                "model it was given, so it would never be trained. Reach weights through loss's "
                "`model` argument, and make each an attribute of the model."
            )
        deltas = {self._names[weight]: delta for weight, delta in found.deltas.items()}
        return Gradients(loss, found.is_trainable, deltas, statistics, means)

    def evaluate(self, batch: Batch, rows: int, rng: MakeRng, on_missing: OnMissing) -> SlotMetrics:
        module = self._module

        def run() -> SlotMetrics:
            missing, values = self._measure(self._loss, self._metrics, module, batch)
            if missing is not None:
                on_missing(missing)
            return fetch_metrics(values, rows)

        module.eval()
        try:
            return evaluate(run, rng=rng, keep_tapes=not all(map(on_host, batch.values())))
        finally:
            if self._device is not None:
                module.train()

    def predict(self, function: Callable[..., Any], batch: Batch, rng: MakeRng) -> Any:
        return evaluate(partial(function, self._module, batch), rng=rng)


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
) -> tuple[Pass, dict[str, Any]]:
    terms: dict[str, Any] = {}

    def minimised() -> Any:
        value, others = split_loss(loss(module, batch))
        terms.update(others)
        return value

    found = differentiate(
        minimised,
        rng=enclosing_rng(),
        rows=rows,
        backward=into is not None,
        **early.options(into) if early else {"into": into, "after_forward": after_forward},
    )
    return found, terms
