"""All that the trainer knows of a user's model, loss and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from parameter_server.protocol.config import TrainableWeight
from tapes import Collect, Mean
from tapes.devices import Array, ArrayModule

Batch: TypeAlias = Mapping[str, Any]
Arrays: TypeAlias = dict[str, Array]
SlotMetrics: TypeAlias = Mapping[str, Mean | list[Collect]]


class Gradients(NamedTuple):
    value: Mean  # the loss, on the host
    is_trainable: bool  # whether the loss depends on a trainable weight
    deltas: dict[str, Any]  # of the loss's total: an array or `SparseRows` for each weight used
    statistics: Arrays  # sums on the host, which update the buffers


class Model(ABC):
    """A user's module with the job's loss and metrics. Weights and buffers go by name.

    Results depend only on the bound weights and buffers, the batch and the generator that `rng`
    makes, so any worker gets the same bits. No method writes to a bound array.
    """

    @abstractmethod
    def trainable_weights(self) -> Mapping[str, TrainableWeight]:
        """Each one's spec and initial values, in the same order in every process."""

    @abstractmethod
    def statistics_folder(self) -> Callable[[Arrays, Arrays], Arrays]:
        """The leader's function from the buffers and a step's statistics to the new buffers."""

    @abstractmethod
    def prepare(self, device: ArrayModule, pull_rows: Callable[[str, np.ndarray], Array]) -> None:
        """Get ready to train on `device`. `pull_rows(table, ids)` reads a sparse table's rows."""

    @abstractmethod
    def bind_weights(self, weights: Mapping[str, Array]) -> None:
        """Use these arrays as the dense weights, without a copy."""

    @abstractmethod
    def bind_buffers(self, buffers: Mapping[str, Array]) -> None: ...

    @abstractmethod
    def gradients(
        self,
        batch: Batch,
        rows: int,
        rng: Callable[[], np.random.Generator],
        while_waiting: Callable[[], None],
        into: Mapping[str, Array] | None = None,
        backward: bool = True,
    ) -> Gradients:
        """One slot's loss and, unless `backward` is false, its deltas and statistics.

        A dense delta may be written to its array in `into`, which is then returned as that delta.
        `while_waiting` is called when a device has work queued and the host has none.
        """

    @abstractmethod
    def evaluate(
        self,
        batch: Batch,
        rows: int,
        rng: Callable[[], np.random.Generator],
        on_missing: Callable[[str], None] = lambda _: None,
    ) -> SlotMetrics:
        """One slot's loss and metrics in evaluation mode, on the host.

        A loss that reads a column which the batch lacks is left out; `on_missing` gets the name.
        """
