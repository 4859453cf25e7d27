"""A job with nothing left open: its slots, its steps, and where its weights go."""

import copy
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from parameter_server.modes import LocalSGD
from parameter_server.protocol.config import ServerConfig
from parameter_server.storage.sharding import Layout, WeightSpec
from parameter_server.storage.weights import is_elementwise
from tapes import Weight, nn
from tapes.nn.buffers import fold_statistics
from workers.data.datasets import as_dataset
from workers.data.sampling import BatchSampler
from workers.job import Job

_BYTES_PER_SHARD = 4 << 20  # below this, a second shard costs more in messages than it saves
_TABLE_BYTES_PER_SHARD = 1 << 30  # a step touches few rows, so tables are spread only for room
_MOST_DEFAULT_SHARDS = 8
_SHARED_BYTES = 1 << 16  # a snapshot of a model copies only the arrays smaller than this


class Plan:
    def __init__(self, job: Job, slots: int, shards: int | None, workers: int) -> None:
        """With `shards` left open, they follow the model's size, up to one a worker."""
        self.job = job = copy.copy(job)
        self.job.model = snapshot(job.model)  # which nothing that happens in the run can change
        self.job.train = as_dataset(job.train)
        self.job.validation = None if job.validation is None else as_dataset(job.validation)
        self.slots = slots
        self.first_loss: float | None = None  # what the checks before a run found for slot 0
        self.batches = BatchSampler(self.job, slots)
        self.steps = int(job.steps or (job.epochs or 0) * self.batches.steps_per_epoch)

        weights = {name: w for name, w in job.model.named_weights().items() if w.is_trainable}
        dense = {name: _spec(w) for name, w in weights.items() if not w.is_sparse}
        tables = {name: _spec(w) for name, w in weights.items() if w.is_sparse}
        optimizer = job.mode.outer if isinstance(job.mode, LocalSGD) else job.optimizer
        if shards is None:
            wanted = max(
                sum(spec.nbytes for spec in dense.values()) // _BYTES_PER_SHARD,
                sum(spec.nbytes for spec in tables.values()) // _TABLE_BYTES_PER_SHARD,
            )
            shards = max(1, min(wanted, workers, _MOST_DEFAULT_SHARDS))
        # A compressed delta can only be decoded whole.
        split = is_elementwise(optimizer) and job.compression is None
        self.layout = Layout(dense, tables, shards, split=split)
        self.server_config = ServerConfig(
            layout=self.layout,
            weights=weights,
            seed=job.seed,
            optimizer=optimizer,
            mode=job.mode,
            slots=slots,
            compression=job.compression,
            skip_nonfinite=job.on_nonfinite == "skip",
            fold_statistics=partial(fold_statistics, job.model),
        )

    @cached_property
    def has_residuals(self) -> bool:
        compression, dense = self.job.compression, self.layout.dense.values()
        return compression is not None and any(compression.init(np.zeros(*spec)) for spec in dense)

    @property
    def has_slot_state(self) -> bool:
        """Whether a slot remembers anything between steps, which ties it to one worker."""
        return isinstance(self.job.mode, LocalSGD) or self.has_residuals

    def boundary(self, step: int) -> int:
        """The first step from `step` on at which a run can pause."""
        return min(step + -step % self.job.mode.steps_per_update, self.steps)

    def next_validation(self, step: int) -> int | None:
        if self.job.validation is None:
            return None
        every = self.job.validate_every or self.batches.steps_per_epoch
        return self.boundary((step // every + 1) * every)

    def working_model(self) -> nn.Module:
        """A model of one's own to bind weights to. Frozen ones are set; no weight is copied."""
        model, seed = self.job.model, self.job.seed
        # Any other array is copied: `forward` may write to it, and an actor's arrives read-only.
        held = [vars(weight) for weight in model.named_weights().values()]
        model = _copy_sharing(model, _arrays_in(held, set()))
        for name, weight in model.named_weights().items():
            if not weight.is_trainable:
                weight.data = weight.initial(seed, name)
        return model


def _spec(weight: Weight) -> WeightSpec:
    return WeightSpec(weight.shape, weight.dtype)


def snapshot(model: nn.Module) -> nn.Module:
    """A copy that later changes to `model` do not reach, except writes into its large arrays."""
    parts = [*model.named_modules().values(), *model.named_weights().values()]
    arrays = _arrays_in([vars(part) for part in parts], set())
    return _copy_sharing(model, (each for each in arrays if each.nbytes >= _SHARED_BYTES))


def _copy_sharing(model: nn.Module, arrays: Iterator[Any]) -> nn.Module:
    try:
        return copy.deepcopy(model, {id(each): each for each in arrays})
    except TypeError as error:
        raise TypeError(
            f"The model cannot be pickled or copied, and each worker needs its own: {error}. "
            "Keep open files, locks and generators out of its attributes."
        ) from error


def _arrays_in(holder: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(holder, dict | list | tuple):
        if id(holder) not in seen:
            seen.add(id(holder))
            for each in holder.values() if isinstance(holder, dict) else holder:
                yield from _arrays_in(each, seen)
    elif hasattr(type(holder), "nbytes") and hasattr(holder, "strides"):
        yield holder
