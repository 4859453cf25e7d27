"""A shard's weights. Neighbours with the same optimizer form a bucket, updated as one array.

Most weights are small, so a step would otherwise spend its time going from one to the next.
A bucket changes no bit: its rule is elementwise, and its norm is still summed weight by weight.
"""

import itertools
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from parameter_server.optim.update import Delta, OptimizerUpdate, has_kernel
from parameter_server.storage.sharding import Piece, WeightSpec
from parameter_server.storage.weights import INDArrayWeight, INDArrayWeights
from tapes.devices import Array


class _Bucket(NamedTuple):
    whole: Piece
    members: list[Piece]
    spans: list[slice]  # the members' elements; the padding between them has no delta
    weight: INDArrayWeight  # with a copy of each step counter for each member

    def counters_agree(self) -> bool:
        counters = (each for stage in self.weight._stages for each in stage.numbers.values())
        return all(len(set(each.tolist())) == 1 for each in counters)


class ShardWeights(INDArrayWeights):
    """Further state: the buckets, which own their members' optimizer state."""

    def __init__(
        self, pieces: list[Piece], memory: Array, tables: Mapping[str, Array], optimizer: Any
    ) -> None:
        super().__init__({each.name: each.of(memory) for each in pieces} | dict(tables), optimizer)
        self._unbucketed: list[Piece] = []
        self._buckets: dict[str, _Bucket] = {}
        for kind, group in itertools.groupby(pieces, self._kind):
            members = list(group)
            if kind and len(members) > 1:
                bucket = self._make_bucket(members, memory)
                self._buckets[bucket.whole.name] = bucket
            else:
                self._unbucketed += members

    def pieces(self, apart: Set[str]) -> list[Piece]:
        """How to cut a step's dense deltas. A bucket with a weight in `apart` is split up."""
        pieces = self._unbucketed.copy()
        for bucket in self._buckets.values():
            is_whole = not apart or apart.isdisjoint(each.name for each in bucket.members)
            pieces += [bucket.whole] if is_whole and bucket.counters_agree() else bucket.members
        return pieces

    def _begin(self, name: str, delta: Delta, count: float, step: int) -> OptimizerUpdate:
        if (bucket := self._buckets.get(name)) is None:
            return super()._begin(name, delta, count, step)
        update = bucket.weight._begin(delta, count, step)
        update.spans = bucket.spans
        return update

    def _kind(self, piece: Piece) -> object:
        """What neighbours must have in common; None unless one kernel does the whole update."""
        weight = self[piece.name]
        is_traced = len(self._agreements) == 1 and all(each.traceable for each in weight._stages)
        if not (is_traced and has_kernel(weight.data)):
            return None
        return piece.spec.dtype, [stage.link.place for stage in weight._stages]

    def _make_bucket(self, members: list[Piece], memory: Array) -> _Bucket:
        first, dtype = members[0], members[0].spec.dtype
        starts = [(each.offset - first.offset) // dtype.itemsize for each in members]
        spans = [slice(at, at + each.spec.size) for at, each in zip(starts, members, strict=True)]
        name = f"{first.name} to {members[-1].name}"
        whole = Piece(name, 0, first.offset, WeightSpec((spans[-1].stop,), dtype))
        weight = INDArrayWeight._adopt(whole.of(memory), self.optimizer, first.name)
        for stage in weight._stages:
            stage.numbers = {key: np.full(len(members), n) for key, n in stage.numbers.items()}
        for index, (member, span) in enumerate(zip(members, spans, strict=True)):
            for own, shared in zip(self[member.name]._stages, weight._stages, strict=True):
                shape = member.spec.shape
                own.arrays = {key: x[span].reshape(shape) for key, x in shared.arrays.items()}
                own.numbers = {key: x[index, ...] for key, x in shared.numbers.items()}
        return _Bucket(whole, members, spans, weight)
