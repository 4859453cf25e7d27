"""Weights with their optimizer state, as a server holds them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from parameter_server.optim.base import require_optimizer
from parameter_server.optim.combining import clip_rounds
from parameter_server.optim.state import start_stages
from parameter_server.optim.stepping import Stepping, step_alone, step_together
from parameter_server.optim.update import Delta, OptimizerUpdate
from tapes import Weight
from tapes.core.semigroups import SparseRows
from tapes.devices import Array


class INDArrayWeight(Weight):
    """A weight with an optimizer. It starts from a copy of `data`, which it updates in place.

    State: `data`; `state`, the optimizer's arrays by name, which a restore writes into; and the
    number of steps that `backward` has taken.
    """

    def __init__(self, data: Any, optimizer: Any) -> None:
        super().__init__(data)
        self._attach(optimizer, "")

    @classmethod
    def _adopt(cls, data: Array, optimizer: Any, name: str) -> Self:
        weight = cls.__new__(cls)
        weight._declare(data.shape, data.dtype)
        weight.data = data
        weight._attach(optimizer, name)
        return weight

    def _attach(self, optimizer: Any, name: str) -> None:
        require_optimizer(optimizer)
        self.optimizer = optimizer
        self.name = name
        self._steps = 0
        self._layout = _layout(self.data)
        self._stages = start_stages(optimizer, name, self.data)

    @property
    def state(self) -> dict[str, Array]:
        return {
            stage.link.prefix + key: array
            for stage in self._stages
            for key, array in stage.entries().items()
        }

    def backward(self, delta: Any | Callable[[], Any]) -> None:
        """Take one optimizer step with `delta`, or with what that function returns."""
        if not self.is_trainable:
            return
        try:
            delta = delta() if callable(delta) else delta
            parts = delta if isinstance(delta, SparseRows) else [delta]
            update = self._begin(parts, 1, self._steps)
            step_alone(step_together([update], clip_rounds(self.optimizer)))
            self._steps += 1
        except Exception as exception:
            self.handle_exception(exception)

    def handle_exception(self, exception: Exception) -> None:
        """Called when `backward` fails, with the weight and its state unchanged."""
        raise exception

    def _begin(self, delta: Delta, count: float, step: int) -> OptimizerUpdate:
        data = self.data
        if _layout(data) != self._layout:
            raise ValueError(
                f"the optimizer's state was made for an array of {self._layout}, but the weight "
                f"now holds one of {_layout(data)}: make a new INDArrayWeight"
            )
        return OptimizerUpdate(self.name, data, self._stages, delta, count, step)


def _layout(array: Array) -> tuple[object, ...]:
    return type(array), array.shape, array.dtype


class INDArrayWeights(Mapping[str, INDArrayWeight]):
    """Named weights that step together or not at all. The arrays are not copied, and are updated.

    An array may be a whole weight, a shard's rows of a table or, if the optimizer is elementwise,
    a flat slice of a weight that begins on a multiple of `BLOCK`. All state is in the weights.
    """

    def __init__(self, arrays: Mapping[str, Array], optimizer: Any) -> None:
        require_optimizer(optimizer)
        self.optimizer = optimizer
        self._agreements = clip_rounds(optimizer)
        self._weights = {
            name: INDArrayWeight._adopt(array, optimizer, name) for name, array in arrays.items()
        }

    def __getitem__(self, name: str) -> INDArrayWeight:
        return self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return f"INDArrayWeights({list(self)}, {self.optimizer!r})"

    def apply(self, deltas: Mapping[str, Delta], count: float, step: int) -> None:
        """Step the weights named in `deltas`, each by the sum of its parts over `count`."""
        step_alone(self.stepping(deltas, count, step))

    def stepping(self, deltas: Mapping[str, Delta], count: float, step: int) -> Stepping:
        """`apply` for one shard of several: yields a `DeltaStats` each round, then writes.

        Answer each one with the root of the `math.fsum` of every shard's squares. Until the
        last answer nothing is written, so dropping the generator abandons the step.
        """
        try:
            updates = [self._begin(name, delta, count, step) for name, delta in deltas.items()]
            yield from step_together(updates, self._agreements)
        except Exception as exception:
            self.handle_exception(exception)

    def handle_exception(self, exception: Exception) -> None:
        """Called when a step fails, with every weight and all state unchanged."""
        raise exception

    def _begin(self, name: str, delta: Delta, count: float, step: int) -> OptimizerUpdate:
        return self[name]._begin(delta, count, step)


def rounds(optimizer: Any) -> int:
    """How many times `stepping` yields: the same on every shard."""
    return len(clip_rounds(optimizer))


def state_copies(optimizer: Any, name: str) -> int:
    """How many arrays as large as the weight `name` its optimizer keeps, tried on a small one."""
    sample = np.ones((5, 7), np.float32)
    try:
        stages = start_stages(optimizer, name, sample)
    except Exception:  # a user's rule may need its real shapes; a real failure is raised later
        return 0
    return sum(array.size >= sample.size for stage in stages for array in stage.arrays.values())
