"""All that the trainer knows of a user's model, loss and metrics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from parameter_server.protocol.config import TrainableWeight
from tapes import Collect, Mean
from tapes.autodiff.passes import MakeRng
from tapes.devices import Array, ArrayModule

Batch: TypeAlias = Mapping[str, Any]
Arrays: TypeAlias = dict[str, Array]
SlotMetrics: TypeAlias = Mapping[str, Mean | list[Collect]]
ReadRows: TypeAlias = Callable[[str, np.ndarray], Array]  # from a sparse table's name and ids
OnMissing: TypeAlias = Callable[[str], None]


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

    def trainable_weights(self) -> Mapping[str, TrainableWeight]:
        """Each one's spec and initial values, in the same order in every process."""

    def statistics_folder(self) -> Callable[[Arrays, Arrays], Arrays]:
        """The leader's function from the buffers and a step's statistics to the new buffers."""

    def prepare(self, device: ArrayModule, read_rows: ReadRows, idle: Callable[[], None]) -> None:
        """Get ready to train. Call `idle` whenever the device has work queued and the host none."""

    def bind_weights(self, weights: Mapping[str, Array]) -> None:
        """Use these arrays as the dense weights, without a copy."""

    def bind_buffers(self, buffers: Mapping[str, Array]) -> None: ...

    def gradients(self, batch: Batch, rows: int, rng: MakeRng, into: Arrays | None) -> Gradients:
        """One slot's loss and, unless `into` is None, its deltas and statistics.

        A dense delta may be written to its array in `into`, which is then returned as that delta.
        """

    def evaluate(self, batch: Batch, rows: int, rng: MakeRng, on_missing: OnMissing) -> SlotMetrics:
        """One slot's loss and metrics in evaluation mode, on the host.

        A loss that reads a column which the batch lacks is left out; `on_missing` gets the name.
        """
