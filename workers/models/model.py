"""All that a worker knows of a user's model, loss and metrics."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

from tapes import Mean
from tapes.core.scope import MakeRng
from tapes.devices import Array, ArrayModule
from workers.measures import Batch, SlotMetrics

Arrays: TypeAlias = dict[str, Array]
ReadRows: TypeAlias = Callable[..., Array]  # from a table's name, and what its `source` takes
OnMissing: TypeAlias = Callable[[str], None]
OnDelta: TypeAlias = Callable[[str, Array, float], None]  # a weight's name and delta; the count


class Gradients(NamedTuple):
    value: Mean  # the loss, on the host
    is_trainable: bool  # whether the loss depends on a trainable weight
    deltas: dict[str, Any]  # of the loss's total: an array or `SparseRows` for each weight used
    statistics: Arrays  # sums on the host, which update the buffers
    terms: Mapping[str, Any]  # a Mean on the host for each other value that the loss names


class Model(Protocol):
    """A user's module with the job's loss and metrics. Weights and buffers go by name.

    Results depend only on the bound weights and buffers, the batch and the generator that `rng`
    makes, so any worker gets the same bits. No method writes to a bound array.
    """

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

    def predict(self, function: Callable[..., Any], batch: Batch, rng: MakeRng) -> Any:
        """What the job's `predict` returns for a batch on the host, in a form that NumPy takes."""
