"""A job with its defaults resolved: the slots, the steps and the shards of its weights."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from parameter_server.compression import Half
from parameter_server.modes import LocalSGD
from parameter_server.optim.combining import can_split
from parameter_server.protocol.config import ServerConfig
from parameter_server.storage.sharding import Layout, WeightSpec
from tapes.nn.keyed_tables import KeyedTable
from workers.data.collating import dataset_for
from workers.data.sampling import sampler_for
from workers.data.source import DataSource
from workers.job import Job
from workers.models import require_tapes, snapshot_of

_BYTES_PER_SHARD = 4 << 20  # below this, a second shard costs more in messages than it saves
_TABLE_BYTES_PER_SHARD = 1 << 30  # a step touches few rows, so tables are spread only for room
_MOST_DEFAULT_SHARDS = 8
_BYTES_PER_NODE = 128 << 10  # across a network, a shard pays for its messages much sooner
_SPAN_BYTES = 512 << 10  # a shard's share of a bucket: a smaller frame is mostly overhead


class Plan:
    """What the driver and the workers know of a run. Each worker gets a copy.

    It changes only before the actors start: the preflight sets `first_loss` to the loss of the
    first slot, and a backend that finds a network has the weights laid out for it.
    """

    def __init__(
        self, job: Job, slots: int, shards: int | None, workers: int, *, compile: bool = False
    ) -> None:
        """If `shards` is None, it follows the model's size, up to one for each worker."""
        if compile:
            require_tapes(job.model, "compile=True", "Leave it out.")
        self.job = job = copy.copy(job)
        self.model = job.model = snapshot_of(job.model)  # later changes do not reach the run
        self.job.train = dataset_for(job.train, job.collate)
        if job.validation is not None:
            self.job.validation = dataset_for(job.validation, job.collate)
        self.slots, self.compile = slots, compile
        self.first_loss: float | None = None
        self.batches: DataSource = sampler_for(self.job, slots)
        self.steps = int(job.steps or (job.epochs or 0) * self.batches.steps_per_epoch)
        self.validate_every = job.validate_every or self.batches.steps_per_epoch

        weights = {n: w for n, w in self.model.weights().items() if w.is_trainable}
        dense = {n: WeightSpec(w.shape, w.dtype) for n, w in weights.items() if not w.is_sparse}
        tables = {n: WeightSpec(w.shape, w.dtype) for n, w in weights.items() if w.is_sparse}
        keyed = ((n, w) for n, w in weights.items() if isinstance(w, KeyedTable))
        dynamic = {n: (w.retention, w.initial_rows(job.seed, n)) for n, w in keyed}
        optimizer = job.mode.outer if isinstance(job.mode, LocalSGD) else job.optimizer
        self._are_shards_given = shards is not None
        if shards is None:
            wanted = max(
                sum(spec.nbytes for spec in dense.values()) // _BYTES_PER_SHARD,
                sum(spec.nbytes for spec in tables.values()) // _TABLE_BYTES_PER_SHARD,
            )
            shards = max(1, min(wanted, workers, _MOST_DEFAULT_SHARDS))
        # Other compressors' payloads can only be decoded whole.
        is_by_element = job.compression is None or type(job.compression) is Half
        split = can_split(optimizer, dense) and is_by_element and job.pull_compression is None
        self.layout = Layout(dense, tables, shards, split=split, dynamic=dynamic)
        self.server_config = ServerConfig(
            layout=self.layout,
            weights=weights,
            seed=job.seed,
            optimizer=optimizer,
            mode=job.mode,
            slots=slots,
            compression=job.compression,
            pull_compression=job.pull_compression,
            ema=job.ema,
            skip_nonfinite=job.on_nonfinite == "skip",
            fold_statistics=self.model.statistics_folder(),
        )

    def lay_out_for_network(self, nodes: int, span_bytes: int = _SPAN_BYTES) -> None:
        """Cut the weights into buckets and, by default, into a shard for each of `nodes`.

        Every node then sends as much as it receives, at the same time.
        """
        layout, shards = self.layout, self.layout.shards
        if not self._are_shards_given:
            nbytes = layout.nbytes + sum(spec.nbytes for spec in layout.tables.values())
            shards = max(shards, min(nodes, nbytes // _BYTES_PER_NODE))
        # Local SGD copies all the weights first, and has no delta before its last step is over.
        is_local = isinstance(self.job.mode, LocalSGD)
        self.layout = layout.recut(shards, None if is_local else span_bytes * shards)
        self.server_config = replace(self.server_config, layout=self.layout)

    @cached_property
    def has_residuals(self) -> bool:
        compression, dense = self.job.compression, self.layout.dense.values()
        return compression is not None and any(compression.init(np.zeros(*spec)) for spec in dense)

    @property
    def dtypes(self) -> list[np.dtype[Any]]:
        """Those of the weights, frozen ones included."""
        return list({weight.dtype for weight in self.model.weights().values()})

    @property
    def has_slot_state(self) -> bool:
        """Whether a slot keeps state between steps, which ties it to one worker."""
        return isinstance(self.job.mode, LocalSGD) or self.has_residuals

    def boundary(self, step: int) -> int:
        """The first step from `step` on at which a run can pause."""
        return min(step + -step % self.job.mode.steps_per_update, self.steps)

    def next_validation(self, step: int) -> int | None:
        if self.job.validation is None:
            return None
        return self.boundary((step // self.validate_every + 1) * self.validate_every)

    def scheduled_validations(self, after: int, until: int) -> int:
        """How many a longer job would have in those steps. Each waits for the end of its round."""
        every, length = self.validate_every, self.job.mode.steps_per_update
        first, last = after // length, until // length
        return min(last - first, last * length // every - first * length // every)

    def is_scheduled(self, step: int) -> bool:
        """Whether a longer job would be validated at this step too."""
        return self.scheduled_validations(step - 1, step) == 1

    def working_model(self) -> Any:
        """What `model_for` takes in a worker."""
        return self.model.working_model(self.job.seed)
