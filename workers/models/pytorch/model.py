"""A PyTorch module with the job's loss and metrics, as a worker runs it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from tapes import Mean
from tapes.core.scope import MakeRng, Scope, inside
from tapes.devices import Array, ArrayModule
from workers.job import Job
from workers.measures import Batch, SlotMetrics, fetch_metrics, measure, split_loss
from workers.models.model import Arrays, Gradients, Model, OnDelta, OnMissing, ReadRows
from workers.models.pytorch import refusals, settings
from workers.models.pytorch.buffers import Buffers
from workers.models.pytorch.parameters import Parameters
from workers.models.pytorch.snapshot import TorchSnapshot, tensors_of
from workers.models.pytorch.tensors import column_on, plain
from workers.models.pytorch.writes import WriteWatcher


class TorchModel(Model):
    """The caller seeds PyTorch's CPU generator for each slot, and keeps PyTorch on one thread.

    State: a private module, with its parameters and buffers; the layers that stay in evaluation
    mode; whether the last pass trained; and whether this is a dry run, which watches every op.
    """

    def __init__(self, job: Job, snapshot: TorchSnapshot) -> None:
        self._job, self._snapshot = job, snapshot
        self._module = module = snapshot.empty_module()
        self._xp: ArrayModule = np
        self._device = torch.device("cpu")
        self._idle: Callable[[], None] = lambda: None
        self._is_dry = self._is_training = False
        # A model that is in evaluation mode as a whole has just been loaded, or trained.
        self._eval_layers = [x for x in module.modules() if module.training and not x.training]

    @cached_property
    def _parameters(self) -> Parameters:
        return Parameters(self._module, self._snapshot, self._xp, self._device)

    @cached_property
    def _buffers(self) -> Buffers:
        return Buffers(self._module, self._snapshot, self._device)

    def prepare(self, device: ArrayModule, read_rows: ReadRows, idle: Callable[[], None]) -> None:
        refusals.check_callers_modes()
        self._xp, self._idle = device, idle
        settings.adopt(self._snapshot.settings)
        if device is not np:
            if not torch.cuda.is_available():
                raise RuntimeError(
                    f"device='cuda' needs a PyTorch that can use the GPU, and {torch.__version__} "
                    "cannot. Install a build for the driver's CUDA, or use device='cpu'."
                )
            self._device = torch.device("cuda", device.cuda.runtime.getDevice())
            torch.cuda.init()  # type: ignore[no-untyped-call]

    def bind_weights(self, weights: Mapping[str, Array]) -> None:
        self._parameters.bind(weights)

    def bind_late(self, read: Callable[[str], Array]) -> None:
        """Nothing tells when PyTorch first uses a parameter, so this waits for them all."""
        self.bind_weights({name: read(name) for name in self._parameters.trained})

    def bind_buffers(self, buffers: Mapping[str, Array]) -> None:
        self._buffers.bind(buffers)

    def gradients(
        self,
        batch: Batch,
        rows: int,
        rng: MakeRng,
        into: Arrays | None,
        on_delta: OnDelta | None = None,
    ) -> Gradients:
        self._is_dry = into is None
        with self._on_device(), inside(Scope(rng, is_recording=False)), torch.enable_grad():
            with self._forward_pass(training=True):
                value, terms = split_loss(self._loss(self._module, self._tensors(batch)))
            loss, scale, mean = _parts_of(value, rows)
            means = fetch_metrics({name: plain(term) for name, term in terms.items()}, rows)
            statistics, deltas = self._buffers.statistics(), {}
            is_trainable = isinstance(loss, torch.Tensor) and loss.requires_grad
            if is_trainable and into is None:
                self._parameters.refuse_foreign(loss)
            elif is_trainable and into is not None and mean.count:

                def give(name: str, delta: Array) -> None:
                    assert on_delta
                    on_delta(name, delta, mean.count)

                is_early = on_delta and self._xp is np
                deltas = self._parameters.backward(loss, scale, into, give if is_early else None)
        if self._xp is not np:
            self._idle()
        return Gradients(mean, is_trainable, deltas, statistics, means)

    def evaluate(self, batch: Batch, rows: int, rng: MakeRng, on_missing: OnMissing) -> SlotMetrics:
        with self._evaluating(rng):
            job, tensors = self._job, self._tensors(batch)
            missing, values = measure(self._loss, job.metrics, self._module, tensors)
            if missing is not None:
                on_missing(missing)
            return fetch_metrics({name: plain(value) for name, value in values.items()}, rows)

    def predict(self, function: Callable[..., Any], batch: Batch, rng: MakeRng) -> Any:
        with self._evaluating(rng):
            outputs = function(self._module, self._tensors(batch))
            return (
                {k: plain(x) for k, x in outputs.items()}
                if isinstance(outputs, Mapping)
                else outputs
            )

    def _loss(self, module: nn.Module, batch: Batch) -> Any:
        """A Hugging Face output also holds logits and caches, which are no terms."""
        returned: Any = self._job.loss(module, batch)
        if isinstance(returned, Mapping) and dataclasses.is_dataclass(returned):
            return {k: x for k, x in returned.items() if k == "loss" or getattr(x, "ndim", 1) == 0}
        return returned

    def _tensors(self, batch: Batch) -> Batch:
        return {name: column_on(self._device, column) for name, column in batch.items()}

    @contextmanager
    def _evaluating(self, rng: MakeRng) -> Iterator[None]:
        scope = Scope(rng, is_recording=False)
        with self._on_device(), inside(scope), torch.no_grad(), self._forward_pass(training=False):
            try:
                yield
            except RuntimeError as error:
                if "require grad" in str(error):
                    error.add_note(
                        "Validation and prediction run under torch.no_grad(). Take a gradient "
                        "there inside `with torch.enable_grad():`, or only if model.training."
                    )
                raise

    @contextmanager
    def _forward_pass(self, *, training: bool) -> Iterator[None]:
        self._parameters.begin_pass()
        self._buffers.begin_pass()
        with ExitStack() as stack:
            if self._is_dry:
                stack.enter_context(WriteWatcher(tensors_of(self._module), self._snapshot.compared))
            if not (training and self._is_training):  # a user's `train` may write, so it is watched
                self._is_training = training
                self._module.train(training)
                for layer in self._eval_layers:
                    layer.training = False
            yield
        self._parameters.check_pass()
        self._buffers.check_pass()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """On a GPU, PyTorch queues its work behind CuPy's, and draws from the slot's seed."""
        with ExitStack() as stack:
            if self._xp is not np:
                generator = torch.cuda.default_generators[self._device.index]
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(torch.initial_seed())
                stream = torch.cuda.default_stream(self._device)
                if pointer := self._xp.cuda.get_current_stream().ptr:
                    stream = torch.cuda.ExternalStream(pointer, self._device)  # type: ignore[no-untyped-call]
                stack.enter_context(torch.cuda.stream(stream))
            yield


def _parts_of(value: Any, rows: int) -> tuple[Any, int, Mean]:
    """What to differentiate, the factor that makes it a total, and the loss on the host."""
    loss, count, scale = (
        (value.total, value.count, 1) if isinstance(value, Mean) else (value, rows, rows)
    )
    is_tensor = isinstance(loss, torch.Tensor)
    if not (loss.numel() == 1 if is_tensor else isinstance(loss, int | float)):
        found = f"shape {tuple(loss.shape)}" if is_tensor else type(loss).__name__
        raise ValueError(
            f"The loss must be a scalar tensor or a tapes.Mean, but it returned {found}. "
            "Return one number, such as the .mean() over the rows."
        )
    if getattr(count, "requires_grad", False):
        raise ValueError("A Mean's count gets no gradient: pass count.detach().")
    return loss, scale, Mean(scale * float(loss.item() if is_tensor else loss), float(count))
