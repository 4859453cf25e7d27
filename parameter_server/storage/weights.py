"""Weights with their optimizer state, as a server holds them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, NamedTuple, Self

import numpy as np

from parameter_server.optim.base import require_optimizer
from parameter_server.optim.combining import clip_rounds
from parameter_server.optim.stepping import Stepping, step_alone, step_together
from parameter_server.optim.update import Delta, OptimizerUpdate, has_kernel, start_stages
from parameter_server.storage.sharding import Piece, WeightSpec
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

    def _move_to(self, data: Array, state: Mapping[str, Array]) -> None:
        """Go on with these arrays, which have more rows, as the weight and those of its `state`."""
        self._declare(data.shape, data.dtype)
        self.data, self._layout = data, _layout(data)
        for stage in self._stages:
            stage.arrays = {k: state.get(stage.link.prefix + k, x) for k, x in stage.arrays.items()}

    def _restart_rows(self, places: np.ndarray) -> None:
        """Give these rows the optimizer state with which their present values would start."""
        for stage in self._stages:
            stage.restart(self.data, places)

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


class _Flat(NamedTuple):
    whole: Piece
    members: list[Piece]
    spans: list[slice]  # the members' elements; the padding between them has no delta
    weight: INDArrayWeight  # with a copy of each step counter for each member

    def counters_agree(self) -> bool:
        counters = (each for stage in self.weight._stages for each in stage.numbers.values())
        return all(len(set(each.tolist())) == 1 for each in counters)


class ShardWeights(INDArrayWeights):
    """A shard's weights. Neighbours with the same optimizer are updated as one flat array.

    Most weights are small, so a step would otherwise spend its time going from one to the next.
    That changes no bit: the rule is elementwise, and the norm is still summed weight by weight.
    Further state: the flat arrays, which own their members' optimizer state, and the names of
    those that took the last step whole.
    """

    def __init__(
        self, pieces: list[Piece], memory: Array, tables: Mapping[str, Array], optimizer: Any
    ) -> None:
        super().__init__({each.name: each.of(memory) for each in pieces} | dict(tables), optimizer)
        self._singles: list[Piece] = []
        self._flats: dict[str, _Flat] = {}
        self._in_step: set[str] = set()
        for kind, group in itertools.groupby(pieces, self._kind):
            members = list(group)
            if kind and len(members) > 1:
                flat = self._make_flat(members, memory)
                self._flats[flat.whole.name] = flat
            else:
                self._singles += members

    def pieces(self, apart: Set[str]) -> list[Piece]:
        """How to cut a step's dense deltas. A flat array with a weight in `apart` is split."""
        pieces = self._singles.copy()
        for name, flat in self._flats.items():
            is_whole = not apart or apart.isdisjoint(each.name for each in flat.members)
            if is_whole and (name in self._in_step or flat.counters_agree()):
                self._in_step.add(name)
                pieces.append(flat.whole)
            else:
                self._in_step.discard(name)
                pieces += flat.members
        return pieces

    def _begin(self, name: str, delta: Delta, count: float, step: int) -> OptimizerUpdate:
        if (flat := self._flats.get(name)) is None:
            return super()._begin(name, delta, count, step)
        update = flat.weight._begin(delta, count, step)
        update.spans = flat.spans
        return update

    def _kind(self, piece: Piece) -> object:
        """What neighbours must have in common; None unless one kernel does the whole update."""
        weight = self[piece.name]
        is_traced = len(self._agreements) == 1 and all(each.traceable for each in weight._stages)
        if not (is_traced and has_kernel(weight.data)):
            return None
        return piece.bucket, piece.spec.dtype, [stage.link.place for stage in weight._stages]

    def _make_flat(self, members: list[Piece], memory: Array) -> _Flat:
        first, dtype = members[0], members[0].spec.dtype
        starts = [(each.offset - first.offset) // dtype.itemsize for each in members]
        spans = [slice(at, at + each.spec.size) for at, each in zip(starts, members, strict=True)]
        name = f"{first.name} to {members[-1].name}"
        whole = Piece(name, 0, first.offset, WeightSpec((spans[-1].stop,), dtype), first.bucket)
        weight = INDArrayWeight._adopt(whole.of(memory), self.optimizer, first.name)
        for stage in weight._stages:
            stage.numbers = {key: np.full(len(members), n) for key, n in stage.numbers.items()}
        for index, (member, span) in enumerate(zip(members, spans, strict=True)):
            for own, shared in zip(self[member.name]._stages, weight._stages, strict=True):
                shape = member.spec.shape
                own.arrays = {key: x[span].reshape(shape) for key, x in shared.arrays.items()}
                own.numbers = {key: x[index, ...] for key, x in shared.numbers.items()}
        return _Flat(whole, members, spans, weight)


def state_copies(optimizer: Any, name: str) -> int:
    """How many arrays as large as the weight `name` its optimizer keeps, tried on a small one."""
    sample = np.ones((5, 7), np.float32)
    try:
        stages = start_stages(optimizer, name, sample)
    except Exception:  # a user's rule may need its real shapes; a real failure is raised later
        return 0
    return sum(array.size >= sample.size for stage in stages for array in stage.arrays.values())
